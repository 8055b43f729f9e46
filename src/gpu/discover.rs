//! Which GPUs there are, which one is the default, and why there is none.

use std::cmp::Reverse;
use std::io::ErrorKind;
use std::path::Path;

use super::runtime::{Runtime, named_library};
use super::table::Vendor;
use super::{catalog, chip, installed, visibility};
use crate::{DeviceId, DeviceInfo, Error, Result};

pub(super) const AMD_DRIVER: &str = "/dev/kfd";

/// Every GPU. It is an error if the machine has some and the runtimes reach none.
pub(crate) fn list() -> Result<Vec<DeviceInfo>> {
    let (mut gpus, mut unreachable) = (Vec::new(), None);
    for vendor in [Vendor::Amd, Vendor::Nvidia] {
        match list_of(vendor) {
            Ok(found) => gpus.extend(found),
            Err(error) if named_library(vendor).is_some() => return Err(error),
            // One maker's integrated GPU without a runtime must not hide the other's card.
            Err(error) => unreachable = Some(error),
        }
    }
    unreachable.filter(|_| gpus.is_empty()).map_or(Ok(gpus), Err)
}

fn list_of(vendor: Vendor) -> Result<Vec<DeviceInfo>> {
    let has_gpu = match vendor {
        Vendor::Amd => Path::new(AMD_DRIVER).exists() && !installed::amd_archs().is_empty(),
        Vendor::Nvidia => installed::has_nvidia_gpu(),
    };
    let expects_one = has_gpu && !visibility::hides_all(vendor);
    match Runtime::get(vendor) {
        Ok(runtime) if runtime.device_count == 0 && expects_one => Err(sees_no_device(vendor)),
        Ok(runtime) => runtime.gpus(),
        Err(error) if expects_one || named_library(vendor).is_some() => Err(error),
        Err(_) => Ok(Vec::new()),
    }
}

/// The first in [`chip::rank`] of the GPUs with kernels.
pub(crate) fn best() -> Result<Option<DeviceId>> {
    let mut gpus = list()?;
    gpus.sort_by_key(|gpu| Reverse(chip::rank(&gpu.arch, chip::compute_units(gpu))));
    match gpus.iter().find(|gpu| catalog::for_gpu(gpu).is_ok()).or(gpus.first()) {
        Some(gpu) => catalog::for_gpu(gpu).map(|_| Some(gpu.id)),
        None => Ok(None),
    }
}

/// The vendor's runtime, if it has the GPU `index`.
pub(super) fn runtime_with(vendor: Vendor, index: u32) -> Result<&'static Runtime> {
    let runtime = Runtime::get(vendor)?;
    match runtime.device_count {
        0 => Err(sees_no_device(vendor)),
        count if index >= count => Err(Error::invalid(
            "device",
            format!("there is no {}", DeviceId::of(vendor, index)),
            format!("the last GPU is {}", DeviceId::of(vendor, count - 1)),
        )),
        _ => Ok(runtime),
    }
}

fn sees_no_device(vendor: Vendor) -> Error {
    match vendor {
        Vendor::Amd => check_amd_driver().err().unwrap_or_else(|| {
            let fix = "check HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and access to /dev/dri";
            Error::unavailable("the HIP runtime sees no device", fix)
        }),
        Vendor::Nvidia => {
            let fix = "check CUDA_VISIBLE_DEVICES and `nvidia-smi`";
            Error::unavailable("the CUDA driver sees no device", fix)
        }
    }
}

/// Why this machine's driver gives no GPU, for a runtime that sees none.
pub(super) fn check_amd_driver() -> Result<()> {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    if kernel.to_lowercase().contains("microsoft") {
        return Err(wsl_error("ROCm reaches no GPU"));
    }
    check_driver(Path::new(AMD_DRIVER))
}

/// WSL has neither the amdgpu module nor its files. Windows' own driver runs the GPU.
pub(super) fn wsl_error(what: &str) -> Error {
    Error::unavailable(
        format!("{what} under WSL, where GPUs come from Windows' driver through /dev/dxg"),
        "check that AMD lists the GPU for WSL; update AMD's driver in Windows; in WSL 2 install \
         ROCm by AMD's instructions for WSL, which from ROCm 7.2 on add librocdxg and \
         HSA_ENABLE_DXG_DETECTION=1; and give a container --device /dev/dxg",
    )
}

fn check_driver(driver: &Path) -> Result<()> {
    let opened = std::fs::File::options().read(true).write(true).open(driver);
    opened.map(drop).map_err(|error| driver_error(error.kind()))
}

pub(super) fn driver_error(kind: ErrorKind) -> Error {
    match kind {
        ErrorKind::NotFound => Error::unavailable(
            format!("{AMD_DRIVER} is missing"),
            "load the driver with `sudo modprobe amdgpu`, or start the container with \
             --device /dev/kfd --device /dev/dri",
        ),
        ErrorKind::PermissionDenied => Error::unavailable(
            format!("this user may not open {AMD_DRIVER}"),
            "run `sudo usermod -aG render,video $USER` and log in again; in a container, \
             pass --group-add with the group of /dev/kfd; on a cluster, ask the scheduler for a GPU",
        ),
        other => Error::unavailable(
            format!("{AMD_DRIVER} does not open ({other})"),
            "look for amdgpu errors in `dmesg`",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_and_a_forbidden_driver_have_their_own_fixes() {
        let folder = tempfile::tempdir().unwrap();
        let missing = check_driver(&folder.path().join("kfd")).unwrap_err().to_string();
        assert!(
            missing.contains("is missing") && missing.contains("--device /dev/kfd"),
            "{missing}"
        );
        let forbidden = driver_error(ErrorKind::PermissionDenied).to_string();
        assert!(forbidden.contains("may not open") && forbidden.contains("usermod"), "{forbidden}");
    }
}
