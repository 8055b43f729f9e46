//! The environment variables that hide GPUs from a runtime.

use std::env;

use crate::gpu::table::Vendor;
use crate::machine::{System, gpus};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ORDINAL: &str = "GPU_DEVICE_ORDINAL";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

/// Those that can hide a vendor's GPUs.
pub fn filters(vendor: Vendor, system: System) -> &'static [&'static str] {
    match vendor {
        Vendor::Amd if system.has_rocr() => &[CUDA, HIP, ROCR, ORDINAL],
        Vendor::Amd => &[CUDA, HIP, ORDINAL],
        Vendor::Nvidia => &[CUDA],
    }
}

/// Whether the user wants none of a vendor's GPUs. It is not enough that a filter is set, since
/// schedulers set one for every job.
pub fn hides_all(vendor: Vendor) -> bool {
    let filters = filters(vendor, gpus::system());
    hides_all_in(vendor, |name| env::var(name).ok().filter(|_| filters.contains(&name)))
}

fn hides_all_in(vendor: Vendor, read: impl Fn(&str) -> Option<String>) -> bool {
    let names_none = |list: String| {
        let first = list.trim_start();
        let is_index = first.starts_with(|c: char| c.is_ascii_digit());
        !is_index && !first.starts_with("GPU-") && !first.starts_with("MIG-")
    };
    match vendor {
        // HIP chooses among what ROCr leaves, and reads CUDA's list only in place of its own.
        Vendor::Amd => [read(ROCR), read(HIP).or(read(CUDA))].into_iter().flatten().any(names_none),
        Vendor::Nvidia => read(CUDA).is_some_and(names_none),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_without_a_gpu_hides_them_all() {
        let hidden = |set: &[(&str, &str)]| {
            let read = |name: &str| Some(set.iter().find(|pair| pair.0 == name)?.1.into());
            [Vendor::Amd, Vendor::Nvidia].map(|vendor| hides_all_in(vendor, read))
        };
        assert_eq!(hidden(&[]), [false, false]);
        for none in ["-1", "", "NoDevFiles"] {
            assert_eq!(hidden(&[(CUDA, none)]), [true, true], "{none}");
            assert_eq!(hidden(&[(ROCR, none), (HIP, "0")]), [true, false], "{none}");
            assert_eq!(hidden(&[(ROCR, "0"), (HIP, none)]), [true, false], "{none}");
        }
        for some in ["0", "7,1", "GPU-8f3a", "MIG-8f3a"] {
            assert_eq!(hidden(&[(ROCR, some), (CUDA, some)]), [false, false], "{some}");
            assert_eq!(hidden(&[(HIP, some), (CUDA, "-1")]), [false, true], "{some}");
        }
    }
}
