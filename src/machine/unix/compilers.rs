//! Where the system keeps the programs that compile the kernels.

use std::env;
use std::path::{Path, PathBuf};

/// The names of Python, whose package `ziglang` holds a clang.
pub const PYTHONS: &[&str] = &["python3"];

/// The system's own way to get clang 22, for messages.
pub const INSTALL: &str = "apt install clang-22 lld-22";

/// The environment variables that [`clangs`] reads.
pub const VARIABLES: &[&str] = &["ROCM_PATH"];

/// The places of clangs that need not be on the `PATH`. They need not exist either.
pub fn clangs() -> Vec<PathBuf> {
    let roots = env::var_os("ROCM_PATH").map(PathBuf::from).into_iter().chain(["/opt/rocm".into()]);
    roots.flat_map(|root| ["llvm/bin/clang", "lib/llvm/bin/clang"].map(|x| root.join(x))).collect()
}

/// Whether a folder on the `PATH` is one in which a compiler would be installed.
pub fn takes_programs(folder: &Path) -> bool {
    folder.ends_with("bin")
}
