//! Running a clang that targets GPUs. `tests/machine_code.rs` includes this file too.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;
use std::{fmt, fs};

use crate::table::{HOPPER_TARGET, Unit, Utility, Vendor};
use crate::target::Target;
use crate::{errata, sources};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// No vendor's headers or libraries, and no fusing: the kernels say `fma` where they mean it.
const FLAGS: &[&str] = &[
    // Device code follows the host's ABI, and Microsoft's evaluates arguments from right to left.
    "--target=x86_64-unknown-linux-gnu",
    "-std=c++20",
    "-O3",
    "-ffp-contract=off",
    "-fno-slp-vectorize",
    "--cuda-device-only",
    "-nogpulib",
    "-nogpuinc",
    "-nostdinc",
    "-Ihip",
];

const AMD_FLAGS: &[&str] = &["-x", "hip", "--no-gpu-bundle-output"];
/// On RDNA 3 a dual-issue pair can read a register before its value has arrived, and no released
/// clang keeps clear of the pairs that do.
const NO_DUAL_ISSUE: &[&str] = &["-mllvm", "-amdgpu-enable-vopd=0"];
/// The empty toolkit path keeps an installed toolkit from raising the version of PTX.
const NVIDIA_FLAGS: &[&str] = &["-x", "cuda", "--cuda-path=/dev/null"];

pub struct Compiler {
    /// The program and its first arguments.
    launcher: Vec<String>,
    /// Zig holds clang and lld as subcommands, and its clang cannot start the linker.
    is_zig: bool,
    /// The first line of `--version`.
    version: String,
    pub major: u32,
}

impl Compiler {
    /// Tries the smallest unit, since a clang may lack the backend, the chip, lld, or something
    /// that the family's header uses.
    pub fn probe(&self, target: &Target, scratch: &Path) -> Result<()> {
        let output = scratch.join(format!("{}-probe.co", target.arch));
        self.compile(target, Unit::Utility(Utility::Copy), &output)
    }

    /// The code object of `unit`, compiled unless `cache` has it for these sources and flags.
    pub fn compile_cached(
        &self,
        target: &Target,
        unit: Unit,
        cache: &Path,
        scratch: &Path,
    ) -> Result<Vec<u8>> {
        let (folder, defines) = (Path::new("hip"), unit.defines(target.family));
        let sources = sources::fingerprint(&folder.join(unit.source()), &defines, &[folder])?;
        // This file holds the flags.
        let recipe =
            (sources, errata::SOURCES, &self.version, defines, include_str!("compiler.rs"));
        let key = BuildHasherDefault::<DefaultHasher>::default().hash_one(recipe);
        let name = format!("{}-{}", target.arch, unit.name());
        let cached = cache.join(format!("{name}-{key:016x}.co"));
        if let Ok(bytes) = fs::read(&cached) {
            return Ok(bytes);
        }
        let object = scratch.join(format!("{name}.co"));
        self.compile(target, unit, &object)?;
        // Renamed into place, because other builds may share the cache.
        let partial = cached.with_extension(std::process::id().to_string());
        fs::copy(&object, &partial).and_then(|_| fs::rename(&partial, &cached)).map_err(
            |error| format!("cannot write to the kernel cache {}: {error}", cache.display()),
        )?;
        Ok(fs::read(object)?)
    }

    /// The compiler that `launcher` starts, if it is one.
    pub fn identify(launcher: &[&str], is_zig: bool) -> Option<Self> {
        let launcher = launcher.iter().map(|&word| word.into()).collect();
        let compiler = Self { launcher, is_zig, version: String::new(), major: 0 };
        let version = run(compiler.tool("clang").arg("--version")).ok()?.lines().next()?.to_owned();
        let major = version.split_once("clang version ")?.1.split('.').next()?.parse().ok()?;
        Some(Self { version, major, ..compiler })
    }

    /// The error is an [`errata::Refusal`] if the code would break a rule of the chip.
    fn compile(&self, target: &Target, unit: Unit, output: &Path) -> Result<()> {
        let assembly = self.assembly(target, unit)?;
        match target.family.vendor {
            Vendor::Nvidia => Ok(fs::write(output, assembly)?),
            Vendor::Amd => self.assemble(target, &errata::mend(&target.arch, &assembly)?, output),
        }
    }

    /// PTX, or AMD assembly that has not been checked yet.
    pub fn assembly(&self, target: &Target, unit: Unit) -> Result<String> {
        let mut clang = self.tool("clang");
        clang.args(FLAGS).args(unit.defines(target.family));
        match target.family.vendor {
            Vendor::Nvidia => clang.args(NVIDIA_FLAGS).arg(ptx_version(target)),
            Vendor::Amd => clang.args(AMD_FLAGS).arg(code_object_version(target)),
        };
        if target.family.name == "gfx11" {
            clang.args(NO_DUAL_ISSUE);
        }
        clang.arg(format!("--offload-arch={}", target.arch));
        run(clang.arg(Path::new("hip").join(unit.source())).args(["-S", "-o", "-"]))
    }

    fn assemble(&self, target: &Target, assembly: &str, output: &Path) -> Result<()> {
        let (source, object) = (output.with_extension("s"), output.with_extension("o"));
        fs::write(&source, assembly)?;
        let mut clang = self.tool("clang");
        clang.args(["-target", "amdgcn-amd-amdhsa", &format!("-mcpu={}", target.arch)]);
        clang.arg(code_object_version(target)).arg(&source);
        if self.is_zig {
            run(clang.arg("-c").arg("-o").arg(&object))?;
            run(self.tool("ld.lld").arg("-shared").arg(&object).arg("-o").arg(output))?;
        } else {
            run(clang.arg("-o").arg(output))?;
        }
        // It is ten times the size of the code object.
        Ok(fs::remove_file(source)?)
    }

    fn tool(&self, zig_subcommand: &str) -> Command {
        let mut command = Command::new(&self.launcher[0]);
        command.args(&self.launcher[1..]).args(self.is_zig.then_some(zig_subcommand));
        command
    }
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` (clang {})", self.launcher.join(" "), self.major)
    }
}

/// The first that has the target, so that the oldest drivers take it.
fn ptx_version(target: &Target) -> String {
    format!("--cuda-feature=+ptx{}", if target.arch == HOPPER_TARGET { 80 } else { 70 })
}

/// Version 6 needs ROCm 6.3, but generic targets exist in no other.
fn code_object_version(target: &Target) -> String {
    format!("-mcode-object-version={}", if target.is_generic() { 6 } else { 5 })
}

/// The standard output of a command that succeeds.
fn run(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("{command:?} did not start: {error}"))?;
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{command:?} failed ({}):\n{log}", output.status).into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
