//! The support matrix in `docs/support.md`.

use std::collections::BTreeSet;
use std::{env, fs};

use flash_attn_hip::conformance::{FLOAT_DTYPES, FP8_DTYPES};
use flash_attn_hip::{DType, Device, DeviceId, Workload, code_objects};

use crate::common::{self, rerun};
use flash_attn_hip::table::{FAMILIES, Family, MAX_LATENT_DIM, PTX_TARGET, Unit};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/support.md");
const UPDATE: &str = "FLASH_ATTN_HIP_UPDATE_DOCS";
/// Well past any head dim that is accepted.
const WIDEST_ASKED: usize = 640;

#[test]
fn the_page_is_current() {
    let is_built = |target| code_objects().iter().any(|object| object.arch == target);
    if !FAMILIES.iter().map(Family::widest_target).all(is_built) {
        return common::skip("for want of kernels: build with FLASH_ATTN_HIP_ARCHS=all");
    }
    let chips: Vec<_> = FAMILIES.iter().flat_map(|family| family.chips).copied().collect();
    rerun::simulating(&chips.join(","), |_| {
        let page = fs::read_to_string(PAGE).unwrap();
        let current =
            with_table(&with_table(&page, "| Family |", &devices()), "| Kernels |", &kernels());
        if env::var_os(UPDATE).is_some() {
            return fs::write(PAGE, current).unwrap();
        }
        assert!(page == current, "docs/support.md is stale; run this test with {UPDATE}=1");
    });
}

/// `page` with `table` in place of the one that begins with `start`.
fn with_table(page: &str, start: &str, table: &[Vec<String>]) -> String {
    let (before, rest) = page.split_at(page.find(start).expect("the page has the table"));
    let after = &rest[rest.find("\n\n").expect("text follows the table")..];
    let mut lines: Vec<_> = table.iter().map(|row| format!("| {} |", row.join(" | "))).collect();
    lines.insert(1, "|---".repeat(table[0].len()) + "|");
    format!("{before}{}{after}", lines.join("\n"))
}

fn row(first: [&str; 2], per_dtype: impl FnMut(DType) -> String) -> Vec<String> {
    let dtypes = FLOAT_DTYPES.into_iter().chain(FP8_DTYPES);
    first.map(String::from).into_iter().chain(dtypes.map(per_dtype)).collect()
}

fn devices() -> Vec<Vec<String>> {
    let gpus = Device::list().unwrap().into_iter().filter(|info| info.id != DeviceId::Cpu);
    let gpus: Vec<_> = gpus.map(|info| Device::open(info.id).unwrap()).collect();
    let mut rows = vec![
        row(["Family", "Chips"], |dtype| dtype.to_string()),
        row(["CPU", "any"], |dtype| head_dims(&Device::cpu(), dtype)),
    ];
    for family in FAMILIES {
        let chips = family.chips.join(", ").replace(PTX_TARGET, &format!("{PTX_TARGET} and later"));
        rows.push(row([family.name, &chips], |dtype| {
            let members = gpus.iter().filter(|gpu| Family::of(&gpu.info().arch) == Some(family));
            let mut answers: Vec<_> = members.map(|gpu| head_dims(gpu, dtype)).collect();
            answers.dedup();
            assert_eq!(answers.len(), 1, "the chips of {} differ: {answers:?}", family.name);
            answers.remove(0)
        }));
    }
    rows
}

/// The head dims that a device accepts, which must be a range, and the same for `k` and `v`.
fn head_dims(device: &Device, dtype: DType) -> String {
    let accepted = |workload: &dyn Fn(usize) -> Workload| -> Vec<_> {
        (0..=WIDEST_ASKED).filter(|&dim| device.supports(workload(dim)).is_ok()).collect()
    };
    let dims = accepted(&|dim| Workload::new(dtype, dim));
    let Some((&least, &most)) = dims.first().zip(dims.last()) else { return "no".into() };
    assert!(dims.iter().copied().eq(least..=most), "{device:?} has gaps in {dims:?}");
    for other in [least, most] {
        assert_eq!(accepted(&|dim| Workload::new(dtype, dim).value_dim(other)), dims);
        assert_eq!(accepted(&|dim| Workload::new(dtype, other).value_dim(dim)), dims);
    }
    format!("{least} to {most}")
}

fn kernels() -> Vec<Vec<String>> {
    let of_kind = |title: [&str; 2], bucket: &dyn Fn(&Family, Unit, &str) -> Option<usize>| {
        row(title, |dtype| {
            let of_family = |family| {
                Unit::of(family).filter_map(move |unit| bucket(family, unit, dtype.name()))
            };
            let buckets: BTreeSet<_> = FAMILIES.iter().flat_map(of_family).collect();
            buckets
                .iter()
                .map(usize::to_string)
                .reduce(|list, next| format!("{list}, {next}"))
                .unwrap_or("none".into())
        })
    };
    let training = |is_general| {
        move |_: &Family, unit, wanted: &str| match unit {
            Unit::Attention { dtype, head_dim, general } => {
                (dtype == wanted && general == is_general).then_some(head_dim)
            }
            _ => None,
        }
    };
    vec![
        row(["Kernels", "Options"], |dtype| dtype.to_string()),
        of_kind(
            ["Plain", "Causal, windows, packed and padded sequences, sinks, `dlse`"],
            &training(false),
        ),
        of_kind(
            ["Five products", "The plain ones, on chips with matrix instructions"],
            &|_, unit, wanted| match unit {
                Unit::FiveProducts { dtype, head_dim } => (dtype == wanted).then_some(head_dim),
                _ => None,
            },
        ),
        of_kind(
            ["Sparse", "The plain ones and block lists, on chips with matrix instructions"],
            &|_, unit, wanted| match unit {
                Unit::Sparse { dtype, head_dim } => (dtype == wanted).then_some(head_dim),
                _ => None,
            },
        ),
        of_kind(["General", "Those, and softcap, ALiBi, bias, mask, dropout"], &training(true)),
        of_kind(
            ["Decode", "Forward over a cache: the plain ones, softcap and ALiBi"],
            &|_, unit, wanted| match unit {
                Unit::Decode { dtype, head_dim, .. } => (dtype == wanted).then_some(head_dim),
                _ => None,
            },
        ),
        of_kind(["Latent", "The same over a latent cache, and top-k lists"], &|_, unit, wanted| {
            matches!(unit, Unit::Latent { dtype } if dtype == wanted).then_some(MAX_LATENT_DIM)
        }),
        of_kind(["fp8", "Forward: the plain ones"], &|family, unit, wanted| match (
            unit,
            &family.fp8,
        ) {
            (Unit::Fp8 { head_dim }, Some(fp8)) => (fp8.dtype == wanted).then_some(head_dim),
            _ => None,
        }),
    ]
}
