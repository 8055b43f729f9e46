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
#[path = "build/search.rs"]
mod search;
#[path = "build/selection.rs"]
mod selection;
#[path = "build/sources.rs"]
mod sources;
#[path = "src/gpu/table/mod.rs"]
#[allow(dead_code, reason = "the library uses the rest")]
mod table;
#[path = "build/target.rs"]
mod target;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use compiler::Compiler;
use rayon::prelude::*;
use table::Unit;
use target::Target;

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T, E = Error> = std::result::Result<T, E>;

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
        search::compilers(setting("FLASH_ATTN_HIP_CLANG"), setting("ROCM_PATH"))?
    };
    let (mut skipped, mut first_failure) = (Vec::new(), None);
    for target in &targets {
        match compiler_for(target, &compilers, &out_dir) {
            Ok(compiler) => {
                jobs.extend(Unit::of(target.family).map(|unit| (target, compiler, unit)))
            }
            Err(failure) if target.requested => {
                return Err(no_compiler(&[target], &compilers, failure).into());
            }
            Err(failure) => {
                skipped.push(target);
                first_failure = first_failure.or(failure);
            }
        }
    }
    if !skipped.is_empty() {
        let advice = no_compiler(&skipped, &compilers, first_failure);
        let warning = format!("building without some GPU kernels; the CPU works. {advice}");
        warning.lines().for_each(|line| println!("cargo::warning={line}"));
        search::rerun_when_one_is_installed();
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

/// The first compiler that builds `target`, or else the error of the first that is new enough.
fn compiler_for<'a>(
    target: &Target,
    compilers: &'a [Compiler],
    scratch: &Path,
) -> Result<&'a Compiler, Option<Error>> {
    let mut first_failure = None;
    for compiler in compilers.iter().filter(|compiler| compiler.is_new_enough(target)) {
        match compiler.probe(target, scratch) {
            Ok(()) => return Ok(compiler),
            Err(failure) => first_failure = first_failure.or(Some(failure)),
        }
    }
    Err(first_failure)
}

fn no_compiler(targets: &[&Target], tried: &[Compiler], failure: Option<Error>) -> String {
    let archs: Vec<_> = targets.iter().map(|target| target.arch.as_str()).collect();
    let version = targets.iter().map(|target| target.oldest_clang()).max().unwrap_or_default();
    let tried: Vec<_> = tried.iter().map(Compiler::to_string).collect();
    format!(
        "No compiler here can build {} (found: {}). Install ROCm, or clang and lld {version} or \
         later (`apt install clang-22 lld-22`), or `pip install ziglang`; or name a clang in \
         FLASH_ATTN_HIP_CLANG. FLASH_ATTN_HIP_ARCHS=none builds for the CPU alone.{}",
        archs.join(", "),
        if tried.is_empty() { "none".into() } else { tried.join(", ") },
        failure.map(|failure| format!("\n{failure}")).unwrap_or_default(),
    )
}
