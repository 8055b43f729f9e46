//! Finding the HIP runtime's shared library.

use std::env;
use std::path::{Path, PathBuf};

use super::library::{Library, library_variable, named_library};
use crate::gpu::table::Vendor;
use crate::{Error, Result};

const LIBRARY: &str = "libamdhip64.so";
const OLDEST: &str = "ROCm 5.7";

pub fn load() -> Result<Library> {
    let variable = library_variable(Vendor::Amd);
    if let Some(path) = named_library(Vendor::Amd) {
        let fix = format!("set {variable} to the path of {LIBRARY}, or unset it");
        return Library::open(path, OLDEST).map_err(|reason| Error::unavailable(reason, fix));
    }
    let mut reason = format!("the HIP runtime ({LIBRARY}) was not found");
    // A second copy of the runtime would not know the first one's streams.
    for path in already_loaded().into_iter().chain(installed()) {
        let exists = path.is_file();
        match Library::open(path, OLDEST) {
            Ok(library) => return Ok(library),
            Err(failure) if exists => reason = failure,
            Err(_) => {}
        }
    }
    let fix = format!("install {OLDEST} or later, or set ROCM_PATH or {variable}");
    Err(Error::unavailable(reason, fix))
}

/// Candidates, best first: PyTorch's copy, `ROCM_PATH`, the loader's search, the usual folders.
fn installed() -> Vec<PathBuf> {
    let from_env = |names: &[&str]| -> Vec<_> {
        names.iter().filter_map(env::var_os).map(|root| Path::new(&root).join("lib")).collect()
    };
    let pytorch = from_env(&["VIRTUAL_ENV", "CONDA_PREFIX"])
        .into_iter()
        .flat_map(|lib| newest_first(&lib, "python3"))
        .flat_map(|python| {
            ["torch/lib", "_rocm_sdk_core/lib"].map(|lib| python.join("site-packages").join(lib))
        });
    let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let preferred = pytorch
        .chain(from_env(&["ROCM_PATH", "HIP_PATH"]))
        .chain(env::split_paths(&library_path).filter(|folder| folder.is_absolute()));

    // Versions after these are found by listing folders.
    let sonames = ["", ".7", ".6", ".5"].map(|version| format!("{LIBRARY}{version}").into());

    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let usual = ["/opt/rocm/lib", &multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib"]
        .map(PathBuf::from)
        .into_iter()
        .chain(newest_first(Path::new("/opt"), "rocm-").into_iter().map(|root| root.join("lib")));

    let libraries = |folder: PathBuf| newest_first(&folder, LIBRARY);
    preferred.flat_map(libraries).chain(sonames).chain(usual.flat_map(libraries)).collect()
}

/// The entries of `folder` whose names start with `prefix`, by the numbers that follow it.
fn newest_first(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let mut found: Vec<(Vec<u64>, PathBuf)> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| {
            let name = entry.file_name();
            let version = name.to_str()?.strip_prefix(prefix)?.split('.');
            Some((version.filter_map(|part| part.parse().ok()).collect(), entry.path()))
        })
        .collect();
    found.sort_unstable();
    found.into_iter().rev().map(|(_, path)| path).collect()
}

#[cfg(target_os = "linux")]
fn already_loaded() -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr, c_int, c_void};
    use std::os::unix::ffi::OsStrExt;

    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and `found` is the `Option` below.
        let (name, found) = unsafe { ((*info).dlpi_name, &mut *found.cast::<Option<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: a non-null name is a C string.
            let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()));
            // Wheel repair tools put a hash between the stem and `.so`.
            let is_hip = path.file_name().is_some_and(|f| f.as_bytes().starts_with(b"libamdhip64"));
            *found = is_hip.then(|| path.into());
        }
        found.is_some().into()
    }

    let mut found: Option<PathBuf> = None;
    // SAFETY: `visit` takes its last argument as this `Option`, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

#[cfg(not(target_os = "linux"))]
fn already_loaded() -> Option<PathBuf> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_version_comes_first_however_high() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["libamdhip64.so.7", "libamdhip64.so.12", "libamdhip64.so.6.4", "libhsa.so.99"]
        {
            std::fs::write(folder.path().join(name), "").unwrap();
        }
        let expected = ["libamdhip64.so.12", "libamdhip64.so.7", "libamdhip64.so.6.4"];
        assert_eq!(newest_first(folder.path(), LIBRARY), expected.map(|n| folder.path().join(n)));
    }
}
