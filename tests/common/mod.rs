//! The devices that tests run on.

#![allow(dead_code, reason = "each test crate uses its own part of this module")]

pub mod calls;
pub mod mapping;
pub mod rerun;
pub mod simulator;
#[cfg(unix)]
pub mod ulimit;

use std::io::{self, Write};
use std::ops::{Range, RangeInclusive};
use std::{env, thread};

use flash_attn_hip::{Device, DeviceId, Error, Stream};

/// The CPU and the GPUs that get every test.
pub fn devices() -> Vec<Device> {
    [Device::cpu()].into_iter().chain(gpus()).collect()
}

/// A stream on each of the [`devices`].
pub fn streams() -> Vec<Stream> {
    devices().iter().map(|device| Stream::new(device).unwrap()).collect()
}

/// The CPU and every usable GPU.
pub fn usable_devices() -> Vec<Device> {
    [Device::cpu()].into_iter().chain(usable_gpus()).collect()
}

/// The GPUs that get every test.
pub fn gpus() -> Vec<Device> {
    usable_gpus().into_iter().filter(|gpu| !is_sampled(gpu)).collect()
}

/// Whether `FLASH_ATTN_HIP_TEST_SAMPLED` lists this simulated GPU, which then gets only
/// `tests/families.rs` and [one bucket](runs_bucket) of a few other tests. The full run samples none.
pub fn is_sampled(device: &Device) -> bool {
    let archs = env::var("FLASH_ATTN_HIP_TEST_SAMPLED").unwrap_or_default();
    is_simulated(device)
        && !is_full_run()
        && archs.split(',').any(|arch| arch == device.info().arch)
}

/// The head dims that each of the kernel table's `buckets` runs.
pub fn head_dims_of(buckets: &[usize]) -> impl Iterator<Item = RangeInclusive<usize>> {
    [0].iter().chain(buckets).zip(buckets).map(|(below, &bucket)| below + 1..=bucket)
}

/// Whether tests run this bucket of head dims. The simulator builds each kernel at its first launch,
/// so a sampled GPU keeps to one.
pub fn runs_bucket(device: &Device, bucket: usize) -> bool {
    !is_sampled(device) || bucket == 128
}

/// Every GPU that this build has kernels for. If there is none, that counts as a [`skip`].
pub fn usable_gpus() -> Vec<Device> {
    let listed = match Device::list() {
        Err(error @ Error::DeviceUnavailable { .. }) => {
            skip(&format!("on GPUs: {error}"));
            return Vec::new();
        }
        listed => listed.expect("the devices can be listed"),
    };
    let open = |id| match Device::open(id) {
        Err(Error::Unsupported { .. }) => None,
        opened => Some(opened.expect("a GPU with kernels opens")),
    };
    let ids = listed.into_iter().map(|info| info.id).filter(|&id| id != DeviceId::Cpu);
    let gpus: Vec<_> = ids.filter_map(open).collect();
    if gpus.is_empty() {
        skip("on GPUs: none is usable; `scripts/test` simulates some");
    }
    gpus
}

/// Says that the current test leaves something out. In CI, where nothing may be missing, it fails.
pub fn skip(what: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(env::var_os("CI").is_none(), "CI is set, but {test} would be skipped {what}");
    // The test harness would swallow `eprintln!`.
    writeln!(io::stderr(), "skipped {test} {what}").expect("standard error is open");
}

/// Whether `FLASH_ATTN_HIP_TEST_FULL` asks for the long form of the tests.
pub fn is_full_run() -> bool {
    env::var_os("FLASH_ATTN_HIP_TEST_FULL").is_some_and(|value| !value.is_empty() && value != "0")
}

/// So many seeds, ten times as many in the full run, or `FLASH_ATTN_HIP_TEST_SEEDS=FIRST..END`.
pub fn fuzz_seeds(count: u64) -> Range<u64> {
    let Ok(seeds) = env::var("FLASH_ATTN_HIP_TEST_SEEDS") else {
        return 0..if is_full_run() { 10 * count } else { count };
    };
    let (first, end) = seeds.split_once("..").expect("the seeds are FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// A device's name for messages, such as `hip:0 (gfx90a)`.
pub fn label(device: &Device) -> String {
    format!("{} ({})", device.id(), device.info().arch)
}

/// Whether the simulator stands in for this device.
pub fn is_simulated(device: &Device) -> bool {
    device.info().name.contains("simulated")
}

/// The simulated GPU of this architecture. If there is none, that counts as a skip.
pub fn simulated(arch: &str) -> Option<Device> {
    let found =
        usable_gpus().into_iter().find(|gpu| gpu.info().name == format!("simulated {arch}"));
    if found.is_none() {
        skip(&format!("on simulated {arch}: run it with `scripts/sim {arch}`"));
    }
    found
}
