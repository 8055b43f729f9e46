//! Compiles the kernels in `hip/` for each architecture and embeds the code objects.

#[path = "build/code_object/mod.rs"]
#[allow(dead_code, reason = "the simulator uses the rest")]
mod code_object;
#[path = "build/compiler.rs"]
mod compiler;
#[path = "build/embed.rs"]
mod embed;
#[path = "src/gpu/installed.rs"]
mod installed;
#[path = "build/selection.rs"]
mod selection;
#[path = "build/sources.rs"]
mod sources;
#[path = "src/gpu/table/mod.rs"]
#[allow(dead_code, reason = "the library uses the rest")]
mod table;
#[path = "build/target.rs"]
mod target;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use compiler::Compiler;
use rayon::prelude::*;
use table::Unit;
use target::Target;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
            ExitCode::FAILURE
        }
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=hip");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let cache = setting("FLASH_ATTN_HIP_CACHE").map_or(out_dir.join("cache"), PathBuf::from);
    let unusable = |error| format!("FLASH_ATTN_HIP_CACHE is {cache:?}, which is unusable: {error}");
    fs::create_dir_all(&cache).map_err(unusable)?;

    let mut jobs = Vec::new();
    let targets = selection::choose()?;
    let compilers = if targets.is_empty() {
        Vec::new()
    } else {
        Compiler::find_all(setting("FLASH_ATTN_HIP_CLANG"), setting("ROCM_PATH"))?
    };
    let mut skipped = Vec::new();
    for target in &targets {
        match compilers.iter().find(|compiler| compiler.can_build(target, &out_dir)) {
            Some(compiler) => {
                jobs.extend(Unit::of(target.family).map(|unit| (target, compiler, unit)))
            }
            None if target.requested => return Err(no_compiler(&[target], &compilers).into()),
            None => skipped.push(target),
        }
    }
    if !skipped.is_empty() {
        let advice = no_compiler(&skipped, &compilers);
        println!("cargo::warning=building without some GPU kernels; the CPU works. {advice}");
        compiler::rerun_when_one_is_installed();
    }

    let threads = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    let built = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?.install(|| {
        jobs.par_iter()
            .with_max_len(1)
            .map(|&(target, compiler, unit)| {
                let bytes = compiler.compile_cached(target, unit, &cache, &out_dir)?;
                embed::entry(target, unit, &bytes, &out_dir)
            })
            .collect::<Result<Vec<_>>>()
    })?;
    Ok(fs::write(out_dir.join("catalog.rs"), format!("[\n{}]\n", built.concat()))?)
}

/// An environment variable that the build depends on. Empty counts as unset.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn no_compiler(targets: &[&Target], tried: &[Compiler]) -> String {
    let archs: Vec<_> = targets.iter().map(|target| target.arch.as_str()).collect();
    let version = targets.iter().map(|target| target.oldest_clang()).max().unwrap_or_default();
    let tried: Vec<_> = tried.iter().map(Compiler::to_string).collect();
    format!(
        "No compiler here can build {} (found: {}). Install ROCm, or clang and lld {version} or \
         later (`apt install clang-22 lld-22`), or `pip install ziglang`; or name a clang in \
         FLASH_ATTN_HIP_CLANG. FLASH_ATTN_HIP_ARCHS=none builds for the CPU alone.",
        archs.join(", "),
        if tried.is_empty() { "none".into() } else { tried.join(", ") },
    )
}
