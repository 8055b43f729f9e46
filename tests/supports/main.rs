//! `Device::supports` never lies: what it accepts runs and is right, and what it refuses is refused
//! by the call in the same words.

#[path = "../common/mod.rs"]
mod common;
mod matrix;
mod walk;

use std::collections::BTreeSet;
use std::fs;

use flash_attn_hip::table::{FAMILIES, Family, HEAD_DIM_BUCKETS};
use flash_attn_hip::{DType, Device, DeviceId, Error, Workload, code_objects};

#[test]
fn on_the_cpu_and_real_gpus() {
    for device in common::devices().iter().filter(|device| !common::is_simulated(device)) {
        let accepted = walk::walk(device);
        assert_eq!(accepted, walk::valid_workloads(), "{}", common::label(device));
    }
}

#[test]
fn on_simulated_gpus_through_every_embedded_kernel() {
    let archs: Vec<_> = common::usable_gpus()
        .iter()
        .filter(|gpu| common::is_simulated(gpu))
        .map(|gpu| gpu.info().arch)
        .collect();
    common::rerun::simulating(&archs.join(","), |launch_log| {
        for gpu in common::usable_gpus() {
            let accepted = walk::walk(&gpu);
            assert_eq!(accepted, walk::valid_workloads(), "{}", common::label(&gpu));

            let (arch, log) = (gpu.info().arch, fs::read_to_string(launch_log).unwrap());
            let launched =
                log.lines().filter_map(|line| Some(line.split_once(&format!(" on {arch},"))?.0));
            let mut embedded = embedded_symbols(&arch);
            for bucket in
                HEAD_DIM_BUCKETS.iter().copied().filter(|&x| !common::runs_bucket(&gpu, x))
            {
                embedded.retain(|symbol| !symbol.contains(&format!("_d{bucket}")));
            }
            let missed = &embedded - &launched.collect();
            assert!(!embedded.is_empty() && missed.is_empty(), "{arch} never ran {missed:?}");
        }
    });
}

fn embedded_symbols(chip: &str) -> BTreeSet<&'static str> {
    let objects =
        code_objects().iter().filter(|object| Family::of(object.arch) == Family::of(chip));
    objects.flat_map(|object| object.kernels).map(|kernel| kernel.symbol).collect()
}

fn is_built(family: &Family) -> bool {
    code_objects().iter().any(|object| Family::of(object.arch) == Some(family))
}

#[test]
fn on_gpus_without_kernels() {
    let unbuilt = FAMILIES.iter().filter(|family| !is_built(family)).map(|family| family.chips[0]);
    let archs: Vec<_> =
        ["gfx701", "gfx802", "gfx1250", "sm_75"].into_iter().chain(unbuilt).collect();
    common::rerun::simulating(&archs.join(","), |_| {
        let gpus: Vec<_> =
            Device::list().unwrap().into_iter().filter(|gpu| gpu.id != DeviceId::Cpu).collect();
        assert_eq!(gpus.len(), archs.len());
        for info in gpus {
            let gpu = Device::open(info.id).unwrap();
            assert_eq!(walk::walk(&gpu), 0, "{}", info.arch);
            let refusal = gpu.supports(Workload::new(DType::F16, 64)).unwrap_err();
            let names_chip = refusal.to_string().contains(&info.arch);
            assert!(matches!(refusal, Error::Unsupported { .. }) && names_chip, "{refusal}");
        }
    });
}
