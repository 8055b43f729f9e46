//! What the estimate says of a few calls. `docs/performance.md` quotes the long one.

use super::*;
use crate::gpu::table::{Family, FiveProductRole, Role};
use crate::problem::Band;
use crate::{BackwardAlgorithm, Workload, code_objects};

/// A chip, its name, its processors, the MiB of its workspace, and the least gain of five products.
const CHIPS: [(&str, &str, usize, usize, f64); 5] = [
    ("gfx90a", "MI250X, one die", 110, 1024, 1.4),
    ("gfx942", "MI300X", 304, 1024, 1.4),
    ("gfx950", "MI355X", 256, 1024, 1.3),
    ("gfx1100", "RX 7900 XTX", 48, 384, 1.5),
    ("gfx1201", "RX 9070 XT", 32, 256, 1.3),
];

fn long_call(causal: bool) -> Outline {
    let right = if causal { 0 } else { Band::UNLIMITED };
    Outline {
        workload: Workload::new(DType::BF16, 128),
        batch: 1,
        queries: 8192,
        keys: 8192,
        heads: 32,
        kv_heads: 32,
        packed: None,
        has_used_queries: false,
        band: Band { left: Band::UNLIMITED, right, bottom_right: true },
        is_general: false,
        algorithm: BackwardAlgorithm::Fastest,
        is_batch_invariant: false,
        workspace_limit: usize::MAX,
        splits: None,
        surveys_masks: true,
    }
}

#[test]
#[ignore = "needs FLASH_ATTN_HIP_ARCHS=all"]
fn five_products_keep_their_modelled_gain() {
    println!("| Chip | Mask | Two phases, ms | Five products, ms | Bands | Gain |");
    println!("|---|---|---|---|---|---|");
    for (arch, name, processors, mebibytes, least_gain) in CHIPS {
        let family = Family::of(arch).unwrap();
        let [phases, five] = ["bf16_d128", "bf16_d128_five_products"].map(|unit| {
            let mut objects = code_objects().iter();
            let object = objects.find(|x| x.arch.starts_with(family.name) && x.name == unit);
            object.expect("build with FLASH_ATTN_HIP_ARCHS=all").kernels
        });
        for (mask, outline) in [("none", long_call(false)), ("causal", long_call(true))] {
            let estimate =
                Estimate::new(&outline, family.speeds.unwrap(), processors, mebibytes << 20);
            let [dq, dkv] = [Role::QueryPhase, Role::KeyValuePhase].map(|x| &phases[x as usize]);
            let two_phases = estimate.two_phases(dq, dkv);
            let [dkv, dq] =
                [FiveProductRole::BandDkv, FiveProductRole::BandDq].map(|x| &five[x as usize]);
            let (Timed { seconds: five_products, .. }, bands) =
                estimate.best_bands(dkv, dq).unwrap();
            let (gain, count) = (two_phases / five_products, bands.count(0) * bands.count(1));
            let [two_phases, five_products] = [two_phases, five_products].map(|x| x * 1e3);
            println!(
                "| {name} | {mask} | {two_phases:.1} | {five_products:.1} | {count} | {gain:.2} |"
            );
            assert!(gain >= least_gain);
        }
    }
}

/// Each split would write its share of dQ and of the reference key, as those of two phases do.
#[test]
#[ignore = "needs FLASH_ATTN_HIP_ARCHS=all"]
fn splitting_the_dq_kernel_of_five_products_would_not_pay_on_an_mi300x() {
    for (tokens, dim) in [1024, 2048, 3072].into_iter().flat_map(|x| [(x, 64), (x, 128)]) {
        let unit = format!("bf16_d{dim}_five_products");
        let object = code_objects().iter().find(|x| x.arch == "gfx942" && x.name == unit);
        let dq = &object.expect("build with FLASH_ATTN_HIP_ARCHS=all").kernels
            [FiveProductRole::BandDq as usize];
        let workload = Workload::new(DType::BF16, dim);
        let outline = Outline {
            workload,
            queries: tokens,
            keys: tokens,
            heads: 8,
            kv_heads: 8,
            ..long_call(false)
        };
        let estimate = Estimate::new(&outline, &speeds::GFX942, 304, MOST_BYTES);
        let launch = estimate.owning_queries(dq, estimate.busy.band_dq, 1.0, 8.0, estimate.whole());
        let best = estimate.split(launch, estimate.part_bytes(2.0, 0.0), 1, MOST_BYTES);
        assert_eq!(best.splits, Splits::NONE, "{tokens} tokens, head dim {dim}");
    }
}
