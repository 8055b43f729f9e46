//! Where the vendors' DLLs are, and how they load.

use std::env;
use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::{self, Path, PathBuf};
use std::ptr::null_mut;

use libloading::os::windows::{
    LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, Library,
};
use windows_sys::Win32::Foundation::HMODULE;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
    GetModuleFileNameW, GetModuleHandleExW,
};
use windows_sys::Win32::System::ProcessStatus::K32EnumProcessModules;
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::machine::versions::newest_first;

pub const HIP: &str = "amdhip64_7.dll, amdhip64_6.dll or amdhip64.dll";
pub const CUDA: &str = "nvcuda.dll";
/// A machine often has several, and any of them may be the one that does not know its GPU.
pub const MAY_START_SEVERAL: bool = true;

const HIP_STEM: &str = "amdhip64";

/// What a DLL needs is looked for beside it, and never in the current folder or on the `PATH`.
///
/// # Safety
///
/// The library's initialisers run.
pub unsafe fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // The loader takes a bare name or a full path, and the latter only with backslashes.
    let full = path::absolute(path).ok().filter(|_| path.components().count() > 1);
    let beside = if full.is_some() { LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    let flags = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside;
    // SAFETY: the caller's promise.
    unsafe { Library::load_with_flags(full.as_deref().unwrap_or(path), flags) }.map(Into::into)
}

pub fn installed_hip() -> Vec<PathBuf> {
    let folders = hip_folders().into_iter().chain(below("SystemRoot", "System32"));
    folders.flat_map(|folder| newest_first(&folder, HIP_STEM)).filter(|x| is_hip(x)).collect()
}

/// The folders of PyTorch's copy of HIP, and of AMD's SDKs. Beside its DLL, an SDK has `hipInfo`
/// and clang.
pub(super) fn hip_folders() -> Vec<PathBuf> {
    let beside = own_site_packages();
    let environments =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].map(|name| below(name, r"Lib\site-packages"));
    let packages = beside.into_iter().chain(environments.into_iter().flatten());
    let pytorch = packages.map(|packages| packages.join(r"_rocm_sdk_core\bin"));
    let named = ["HIP_PATH", "ROCM_PATH"].into_iter().filter_map(|name| below(name, "bin"));
    let sdks = below("ProgramFiles", r"AMD\ROCm").into_iter().flat_map(|x| newest_first(&x, ""));
    pytorch.chain(named).chain(sdks.map(|sdk| sdk.join("bin"))).collect()
}

/// If this code is Python's module, it lies in a folder of `site-packages`. What lies two folders
/// above a program is not to be trusted: it may be the root of a drive, where any user can write.
fn own_site_packages() -> Option<PathBuf> {
    let module = holding(own_site_packages as *const c_void)?;
    let packages = module.parent()?.parent()?;
    packages.file_name()?.eq_ignore_ascii_case("site-packages").then(|| packages.to_owned())
}

pub fn loaded_hip() -> Vec<PathBuf> {
    let mut modules: Vec<HMODULE> = Vec::new();
    // The first call only counts them, and another thread may load more before the next.
    loop {
        let (room, mut needed) = (size_of_val(&*modules) as u32, 0);
        // SAFETY: the call is told the size of the list.
        unsafe {
            K32EnumProcessModules(GetCurrentProcess(), modules.as_mut_ptr(), room, &mut needed)
        };
        modules.resize(needed as usize / size_of::<HMODULE>(), null_mut());
        if needed <= room {
            return modules.into_iter().filter_map(file_of).filter(|path| is_hip(path)).collect();
        }
    }
}

pub fn holding(address: *const c_void) -> Option<PathBuf> {
    let flags =
        GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    let mut module = null_mut();
    // SAFETY: with the first flag the call takes any address, and does not read from it.
    let is_found = unsafe { GetModuleHandleExW(flags, address.cast(), &mut module) } != 0;
    is_found.then(|| file_of(module))?
}

fn file_of(module: HMODULE) -> Option<PathBuf> {
    const LONGEST_PATH: u32 = 1 << 15;
    let mut name = vec![0; LONGEST_PATH as usize];
    // SAFETY: the call is told the size of `name`, and refuses a module that is gone.
    let length = unsafe { GetModuleFileNameW(module, name.as_mut_ptr(), LONGEST_PATH) };
    (length > 0).then(|| OsString::from_wide(&name[..length as usize]).into())
}

fn is_hip(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.starts_with(HIP_STEM) && name.ends_with(".dll")
}

/// A folder in the one that a variable names.
fn below(variable: &str, folder: &str) -> Option<PathBuf> {
    let root = env::var_os(variable).filter(|root| !root.is_empty())?;
    Some(Path::new(&root).join(folder))
}
