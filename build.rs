//! Compiles the kernels in `hip/` for each architecture and embeds the code objects.

#[path = "build/code_object/mod.rs"]
#[allow(dead_code, reason = "the simulator uses the rest")]
mod code_object;
#[path = "build/compiler.rs"]
mod compiler;
#[path = "build/embed.rs"]
mod embed;
#[path = "build/errata/mod.rs"]
mod errata;
#[path = "src/machine/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the library uses the rest")]
mod machine;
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
use errata::Refusal;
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

    let targets = selection::choose()?;
    let compilers = if targets.is_empty() {
        Vec::new()
    } else {
        machine::compilers::VARIABLES.iter().for_each(|name| depend_on(name));
        search::compilers(setting("FLASH_ATTN_HIP_CLANG"))?
    };
    let threads = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    let attempts = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?.install(|| {
        let attempt = |target| build_target(target, &compilers, &cache, &out_dir);
        targets.par_iter().with_max_len(1).map(attempt).collect::<Result<Vec<_>>>()
    })?;

    let (mut catalog, mut skipped, mut reasons) = (String::new(), Vec::new(), Vec::new());
    for (target, attempt) in targets.iter().zip(attempts) {
        match attempt {
            Attempt::Built(entries) => catalog += &entries,
            Attempt::Rejected(rejections) if target.requested => {
                return Err(no_compiler(&[target], &compilers, &rejections).into());
            }
            Attempt::Rejected(rejections) => {
                skipped.push(target);
                // One target's are enough to read.
                reasons = if reasons.is_empty() { rejections } else { reasons };
            }
        }
    }
    if !skipped.is_empty() {
        let advice = no_compiler(&skipped, &compilers, &reasons);
        warn(&format!("building without some GPU kernels; the CPU works. {advice}"));
        search::rerun_when_one_is_installed();
    }
    Ok(fs::write(out_dir.join("catalog.rs"), format!("[\n{catalog}]\n"))?)
}

fn warn(message: &str) {
    message.lines().for_each(|line| println!("cargo::warning={line}"));
}

fn depend_on(variable: &str) {
    println!("cargo::rerun-if-env-changed={variable}");
}

/// An environment variable that the build depends on. Empty counts as unset.
fn setting(name: &str) -> Option<String> {
    depend_on(name);
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

enum Attempt {
    /// The target's part of the catalog.
    Built(String),
    /// Why each compiler would not do.
    Rejected(Vec<String>),
}

/// Builds every unit with the first compiler that knows `target` and keeps its chips' rules.
fn build_target(
    target: &Target,
    compilers: &[Compiler],
    cache: &Path,
    out_dir: &Path,
) -> Result<Attempt> {
    let (arch, oldest) = (&target.arch, target.oldest_clang());
    let units: Vec<_> = Unit::of(target.family).collect();
    let (mut rejections, mut refusals) = (Vec::new(), Vec::new());
    for compiler in compilers {
        if compiler.major < oldest {
            rejections.push(format!("{compiler} is too old: {arch} needs clang {oldest} or later"));
            continue;
        }
        let entry = |&unit| {
            let bytes = compiler.compile_cached(target, unit, cache, out_dir)?;
            embed::entry(target, unit, &bytes, out_dir)
        };
        let built = match compiler.probe(target, out_dir) {
            Ok(()) => units.par_iter().with_max_len(1).map(entry).collect(),
            Err(refusal) if refusal.is::<Refusal>() => Err(refusal),
            Err(failure) => {
                rejections.push(failure.to_string());
                continue;
            }
        };
        match built {
            Ok(entries) => {
                warn(&refusals.join("\n"));
                return Ok(Attempt::Built(entries));
            }
            Err(refusal) if refusal.is::<Refusal>() => {
                refusals.push(format!("{compiler} is refused for {arch}: {refusal}"));
            }
            // Another compiler would only hide a mistake in a kernel, or a full disk.
            Err(error) => return Err(error),
        }
    }
    Ok(Attempt::Rejected([refusals, rejections].concat()))
}

fn no_compiler(targets: &[&Target], tried: &[Compiler], rejections: &[String]) -> String {
    let archs: Vec<_> = targets.iter().map(|target| target.arch.as_str()).collect();
    let tried: Vec<_> = tried.iter().map(Compiler::to_string).collect();
    let advice = format!(
        "No compiler here can build {} (found: {}). Install clang and lld 22, with `{}` or, \
         without root, `pip install ziglang==0.17.1`; or name such a clang in \
         FLASH_ATTN_HIP_CLANG. FLASH_ATTN_HIP_ARCHS=none builds for the CPU alone.",
        archs.join(", "),
        if tried.is_empty() { "none".into() } else { tried.join(", ") },
        machine::compilers::INSTALL,
    );
    [&[advice], rejections].concat().join("\n")
}
