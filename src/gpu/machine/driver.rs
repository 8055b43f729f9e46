//! Why a driver gives no GPU, and the fix.

use std::io::ErrorKind;
use std::path::Path;

use super::installed;
use crate::gpu::table::Vendor;
use crate::{Error, Result};

pub const AMD_DRIVER: &str = "/dev/kfd";

/// Whether a vendor's driver has a GPU for this process, whatever its runtime says.
pub fn has_gpu(vendor: Vendor) -> bool {
    match vendor {
        Vendor::Amd => Path::new(AMD_DRIVER).exists() && !installed::amd_archs().is_empty(),
        Vendor::Nvidia => installed::has_nvidia_gpu(),
    }
}

/// Why this machine's driver gives no GPU, for a runtime that sees none.
pub fn check_amd_driver() -> Result<()> {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    if kernel.to_lowercase().contains("microsoft") {
        return Err(wsl_error("ROCm reaches no GPU"));
    }
    check_driver(Path::new(AMD_DRIVER))
}

/// WSL has neither the amdgpu module nor its files. Windows' own driver runs the GPU.
pub fn wsl_error(what: &str) -> Error {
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

pub fn driver_error(kind: ErrorKind) -> Error {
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
