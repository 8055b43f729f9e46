//! Finding the clangs on this machine.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::Result;
use crate::compiler::Compiler;
use crate::machine::compilers;

/// The `named` compiler, or those on this machine, best first.
pub fn compilers(named: Option<String>) -> Result<Vec<Compiler>> {
    if let Some(path) = named {
        let is_zig =
            Path::new(&path).file_stem().is_some_and(|name| name == "zig" || name == "python-zig");
        let wrong = || format!("FLASH_ATTN_HIP_CLANG is {path:?}, which is no clang and no zig");
        return Ok(vec![Compiler::identify(&[&path], is_zig).ok_or_else(wrong)?]);
    }
    let installed = compilers::clangs().into_iter().map(|path| path.display().to_string());
    let clangs = installed.chain(system_clangs()).filter_map(|x| Compiler::identify(&[&x], false));
    let in_python = compilers::PYTHONS.iter().map(|python| vec![python, "-m", "ziglang"]);
    let mut zigs = in_python.chain([vec!["python-zig"], vec!["zig"]]);
    let zig = zigs.find_map(|zig| Compiler::identify(&zig, true));
    let mut found: Vec<_> = clangs.chain(zig).collect();
    // An old ROCm loads a new clang's code, which can have half the instructions of its own clang's.
    found.sort_by_key(|compiler| Reverse(compiler.major));
    Ok(found)
}

/// Has Cargo run this script again once a program appears on the `PATH`.
pub fn rerun_when_one_is_installed() {
    println!("cargo::rerun-if-env-changed=PATH");
    for folder in
        search_path().filter(|folder| compilers::takes_programs(folder) && folder.is_dir())
    {
        println!("cargo::rerun-if-changed={}", folder.display());
    }
}

/// `clang` and every `clang-N` on the `PATH`.
fn system_clangs() -> Vec<String> {
    let versions: BTreeSet<u32> = search_path()
        .flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten())
        .filter_map(|entry| {
            let name = entry.file_name();
            let name = name.to_str()?.strip_suffix(env::consts::EXE_SUFFIX)?;
            name.strip_prefix("clang-")?.parse().ok()
        })
        .collect();
    versions.iter().map(|version| format!("clang-{version}")).chain(["clang".into()]).collect()
}

fn search_path() -> impl Iterator<Item = PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>().into_iter()
}
