//! A kernel source file, built for the host and loaded.

use std::ffi::c_void;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use libloading::Library;

use crate::fault::{Result, fault};
use crate::lane::{HOOKS, Hooks};
use crate::{Chip, Launch, sources};

pub(crate) type Entry = unsafe extern "C" fn(*const c_void);

/// Kernels that can run on the host. They stay loaded as long as the process.
#[derive(Clone)]
pub struct HostCode {
    library: &'static Library,
    chip: Chip,
}

impl HostCode {
    /// The folder of the kernels: `FLASH_SIM_SOURCE`, or the project's `hip/`.
    pub fn source_folder() -> PathBuf {
        let project = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../hip");
        env::var_os("FLASH_SIM_SOURCE").map_or_else(project, PathBuf::from)
    }

    /// Builds `source` with the host's C++ compiler, unless the cache has it.
    ///
    /// # Safety
    ///
    /// The source must touch memory only through the headers in `include/arch`.
    pub unsafe fn build(source: &Path, defines: &[String], chip: &Chip) -> Result<Self> {
        let loaded = compile_cached(source, defines, chip).and_then(|path| {
            // SAFETY: the library has no initialisers, and `hooks.h` gives this signature.
            unsafe {
                let library = Library::new(&path)?;
                library.get::<unsafe extern "C" fn(&Hooks)>("sim_connect")?(&HOOKS);
                Ok(library)
            }
        });
        let library = loaded.map_err(|error| fault!(HostBuild, "{}: {error}", source.display()))?;
        Ok(Self { library: Box::leak(Box::new(library)), chip: chip.clone() })
    }

    /// A launch of `symbol`.
    ///
    /// # Safety
    ///
    /// `argument` must have the size of the kernel's.
    pub unsafe fn launch(
        &self,
        symbol: &str,
        grid: [u32; 3],
        threads: u32,
        lds_bytes: u32,
        argument: &[u8],
    ) -> Result<Launch> {
        // SAFETY: `FLASH_KERNEL` gives every kernel this signature.
        let entry = unsafe { self.library.get::<Entry>(symbol) };
        let entry = *entry.map_err(|error| fault!(MissingSymbol, "{error}"))?;
        let (symbol, chip, argument) = (symbol.into(), self.chip.clone(), argument.into());
        Ok(Launch { symbol, entry: Some(entry), chip, grid, threads, lds_bytes, argument })
    }
}

type AnyResult<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn compile_cached(source: &Path, defines: &[String], chip: &Chip) -> AnyResult<PathBuf> {
    // The stand-ins come first.
    let includes =
        [Path::new(env!("CARGO_MANIFEST_DIR")).join("include"), HostCode::source_folder()];
    let mut command = compiler(chip)?;
    command.args(defines);
    let recipe = (
        (command.get_program(), command.get_args().collect::<Vec<_>>()),
        sources::fingerprint(source, defines, &includes.each_ref().map(PathBuf::as_path))?,
    );
    let key = BuildHasherDefault::<DefaultHasher>::default().hash_one(recipe);

    let cache = env::var_os("FLASH_ATTN_HIP_CACHE").filter(|folder| !folder.is_empty());
    let cache = cache.map_or(PathBuf::from(env!("OUT_DIR")), PathBuf::from);
    let library = cache.join(format!("host-{key:016x}.so"));
    if library.exists() {
        return Ok(library);
    }
    fs::create_dir_all(&cache)?;
    // Renamed into place, because other processes and threads share the cache.
    let writer = format!("{}-{:?}", std::process::id(), std::thread::current().id());
    let partial = library.with_extension(writer);
    for folder in includes {
        command.arg("-I").arg(folder);
    }
    let output = command.args(["-x", "c++"]).arg(source).arg("-o").arg(&partial).output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    fs::rename(partial, &library)?;
    Ok(library)
}

fn compiler(chip: &Chip) -> AnyResult<Command> {
    let mut build = cc::Build::new();
    build.cpp(true).std("c++20").opt_level(2).debug(false).warnings(false).cargo_metadata(false);
    let mut command =
        build.target(env!("TARGET")).host(env!("TARGET")).try_get_compiler()?.to_command();
    command.args(["-shared", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi"]);
    command.arg(format!("-DSIM_FLUSHES_SUBNORMALS={}", chip.flushes_subnormals));
    command.arg(format!("-DSIM_FP8_IS_FNUZ={}", chip.fp8_is_fnuz));
    command.arg(format!("-DSIM_WAVE_SIZE={}", chip.wave_size));
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") && is_x86_feature_detected!("fma") {
        command.args(["-mf16c", "-mfma"]);
    }
    Ok(command)
}
