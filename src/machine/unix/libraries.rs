//! Where the vendors' shared libraries are, and how they load.

use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::machine::versions::newest_first;

/// For messages.
pub const HIP: &str = "libamdhip64.so";
/// The driver's own name. `libcuda.so` may be the toolkit's stub.
pub const CUDA: &str = "libcuda.so.1";
/// Whether another copy of HIP may be tried once one has started and seen no GPU. Here they would
/// share the first one's ROCr, which the loader knows by its name alone.
pub const MAY_START_SEVERAL: bool = false;

/// A bare name is left to the system's search.
///
/// # Safety
///
/// The library's initialisers run.
pub unsafe fn open(path: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: the caller's promise.
    unsafe { Library::new(path) }
}

/// Copies of HIP, best first: PyTorch's, that of `ROCM_PATH`, the loader's, those in the usual
/// folders.
pub fn installed_hip() -> Vec<PathBuf> {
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
    let sonames = ["", ".7", ".6", ".5"].map(|version| format!("{HIP}{version}").into());

    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let usual = ["/opt/rocm/lib", &multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib"]
        .map(PathBuf::from)
        .into_iter()
        .chain(newest_first(Path::new("/opt"), "rocm-").into_iter().map(|root| root.join("lib")));

    let libraries = |folder: PathBuf| newest_first(&folder, HIP);
    preferred.flat_map(libraries).chain(sonames).chain(usual.flat_map(libraries)).collect()
}

/// The copies of HIP that are in this process, in the order in which they were loaded.
#[cfg(target_os = "linux")]
pub fn loaded_hip() -> Vec<PathBuf> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> i32 {
        // SAFETY: the loader passes a valid record, and `found` is the list below.
        let (name, found) = unsafe { ((*info).dlpi_name, &mut *found.cast::<Vec<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: a non-null name is a C string.
            let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()));
            // Wheel repair tools put a hash between the stem and `.so`.
            let is_hip = path.file_name().is_some_and(|f| f.as_bytes().starts_with(b"libamdhip64"));
            found.extend(is_hip.then(|| path.into()));
        }
        0
    }

    let mut found = Vec::<PathBuf>::new();
    // SAFETY: `visit` takes its last argument as this list, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

#[cfg(not(target_os = "linux"))]
pub fn loaded_hip() -> Vec<PathBuf> {
    Vec::new()
}

/// The file that the code at `address` was loaded from.
pub fn holding(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: the record is all pointers, which may be null, and `dladdr` takes any address. A name
    // that it gives is a C string, which lives as long as its library.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| CStr::from_ptr(info.dli_fname))?
    };
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    // Behind its links, a library's name has its version.
    Some(path.canonicalize().unwrap_or_else(|_| path.into()))
}
