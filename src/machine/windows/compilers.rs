//! Where Windows keeps the programs that compile the kernels.

use std::env;
use std::path::{Path, PathBuf};

use super::libraries::hip_folders;

/// `python3` is often only a link to Microsoft's store.
pub const PYTHONS: &[&str] = &["python", "py"];

pub const INSTALL: &str = "winget install LLVM.LLVM";

pub const VARIABLES: &[&str] = &["HIP_PATH", "ROCM_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];

/// Those of AMD's SDKs, of AMD's Python packages, and of LLVM's installer.
pub fn clangs() -> Vec<PathBuf> {
    let of_amd = hip_folders().into_iter().flat_map(|x| [x.with_file_name(r"lib\llvm\bin"), x]);
    let of_llvm = env::var_os("ProgramFiles").map(|root| Path::new(&root).join(r"LLVM\bin"));
    of_amd.chain(of_llvm).map(|folder| folder.join("clang.exe")).collect()
}

pub fn takes_programs(folder: &Path) -> bool {
    folder.ends_with("bin") || folder.ends_with("Scripts")
}
