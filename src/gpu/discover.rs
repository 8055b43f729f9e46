//! Which GPUs there are, which one is the default, and why there is none.

use std::cmp::Reverse;
use std::io::ErrorKind;
use std::path::Path;

use super::catalog;
use super::hip::{Hip, RUNTIME_VARIABLE, kfd};
use crate::{DeviceId, DeviceInfo, Error, Result};

const DRIVER: &str = "/dev/kfd";

/// Every GPU. It is an error if the machine has one that the runtime cannot reach.
pub(crate) fn list() -> Result<Vec<DeviceInfo>> {
    let has_gpu = || Path::new(DRIVER).exists() && !kfd::gpu_archs().is_empty();
    let runtime_named = std::env::var_os(RUNTIME_VARIABLE).is_some_and(|path| !path.is_empty());
    match Hip::get() {
        Ok(hip) if hip.device_count == 0 && has_gpu() => {
            // With a usable driver, the user has hidden the GPUs on purpose.
            check_driver(Path::new(DRIVER)).map(|()| Vec::new())
        }
        Ok(hip) => (0..hip.device_count).map(|index| hip.describe(index)).collect(),
        Err(error) if runtime_named || has_gpu() => Err(error),
        Err(_) => Ok(Vec::new()),
    }
}

/// The largest GPU with kernels, so that an integrated GPU never stands in a card's way.
pub(crate) fn best() -> Result<Option<DeviceId>> {
    let mut gpus = list()?;
    gpus.sort_by_key(|gpu| Reverse(gpu.processors));
    match gpus.iter().find(|gpu| catalog::for_gpu(gpu).is_ok()).or(gpus.first()) {
        Some(gpu) => catalog::for_gpu(gpu).map(|_| Some(gpu.id)),
        None => Ok(None),
    }
}

/// The runtime, if it has the GPU `index`.
pub(super) fn runtime_with(index: u32) -> Result<&'static Hip> {
    let hip = Hip::get()?;
    match hip.device_count {
        0 => {
            check_driver(Path::new(DRIVER))?;
            let fix = "check HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and access to /dev/dri";
            Err(Error::unavailable("the HIP runtime sees no device", fix))
        }
        count if index >= count => Err(Error::invalid(
            "device",
            format!("there is no {}", DeviceId::Hip(index)),
            format!("the last GPU is {}", DeviceId::Hip(count - 1)),
        )),
        _ => Ok(hip),
    }
}

fn check_driver(driver: &Path) -> Result<()> {
    let opened = std::fs::File::options().read(true).write(true).open(driver);
    opened.map(drop).map_err(|error| driver_error(error.kind()))
}

fn driver_error(kind: ErrorKind) -> Error {
    match kind {
        ErrorKind::NotFound => Error::unavailable(
            format!("{DRIVER} is missing"),
            "load the amdgpu driver, or start the container with --device /dev/kfd --device /dev/dri",
        ),
        ErrorKind::PermissionDenied => Error::unavailable(
            format!("this user may not open {DRIVER}"),
            "run `sudo usermod -aG render,video $USER` and log in again",
        ),
        other => Error::unavailable(
            format!("{DRIVER} does not open ({other})"),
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
