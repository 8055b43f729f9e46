//! `kernels`: the GPU kernels in this build.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::cli::console::{Console, cell};
use crate::cli::failure::{Failure, Result};
use crate::cli::files;
use crate::{CodeObject, KernelInfo, code_objects};

const EXAMPLES: &str = "\
Examples:
  flash-attn-hip kernels
  flash-attn-hip kernels --dump objects && llvm-objdump -d objects/gfx90a-bf16_d128.co";

const NO_KERNELS: &str = "this build has no GPU kernels; install ROCm's clang, clang and lld, or \
    `pip install ziglang`, and build again with FLASH_ATTN_HIP_ARCHS set to your GPU (such as \
    gfx90a) or to `all`";

/// List the GPU kernels in this build, with their registers, LDS and spills
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Also write each code object to DIR/ARCH-NAME.co, or .ptx for NVIDIA
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
}

pub fn main(args: &Args, console: &Console) -> Result<()> {
    let objects = code_objects();
    match (&args.dump, objects) {
        (Some(_), []) => return Err(Failure::System(NO_KERNELS.into())),
        (None, []) => console.note(NO_KERNELS),
        (Some(folder), _) => {
            dump(objects, folder)?;
            print_table(objects, console)?;
            console.text(format!("\nWrote {} files to {}.", objects.len(), folder.display()))?;
        }
        (None, _) => print_table(objects, console)?,
    }
    console.json(&json!({ "kernels": kernels(objects).map(to_json).collect::<Vec<_>>() }))
}

fn kernels(objects: &[CodeObject]) -> impl Iterator<Item = (&CodeObject, &KernelInfo)> {
    objects.iter().flat_map(|object| object.kernels.iter().map(move |kernel| (object, kernel)))
}

fn dump(objects: &[CodeObject], folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| Failure::cannot_write(folder, error))?;
    objects
        .iter()
        .try_for_each(|object| files::replace(&folder.join(object.file_name), &[object.bytes]))
}

fn print_table(objects: &[CodeObject], console: &Console) -> Result<()> {
    let row = |arch: &str, symbol: &str, numbers: [String; 5]| {
        let [threads, vector, scalar, lds, spilled] = numbers;
        console.text(format_args!(
            "{arch:15} {symbol:26} {threads:>7} {vector:>6} {scalar:>6} {lds:>10} {spilled:>12}"
        ))
    };
    row(
        "arch",
        "kernel",
        ["threads", "VGPRs", "SGPRs", "LDS bytes", "spill bytes"].map(Into::into),
    )?;
    kernels(objects).try_for_each(|(object, kernel)| {
        let numbers = [
            Some(kernel.threads),
            kernel.vector_registers,
            kernel.scalar_registers,
            Some(kernel.lds_bytes),
            kernel.scratch_bytes,
        ];
        row(
            object.arch,
            kernel.symbol,
            numbers.map(|number| cell(number, |number| number.to_string())),
        )
    })
}

fn to_json((object, kernel): (&CodeObject, &KernelInfo)) -> Value {
    json!({
        "arch": object.arch,
        "symbol": kernel.symbol,
        "file": object.file_name,
        "threads": kernel.threads,
        "vector_registers": kernel.vector_registers,
        "scalar_registers": kernel.scalar_registers,
        "lds_bytes": kernel.lds_bytes,
        "scratch_bytes": kernel.scratch_bytes,
    })
}
