//! Writes a code object's entry in the catalog that `src/gpu/catalog.rs` includes.

use std::fs;
use std::path::Path;

use crate::Result;
use crate::code_object::{self, Kernel};
use crate::table::Unit;
use crate::target::Target;

pub fn entry(target: &Target, unit: Unit, bytes: &[u8], out_dir: &Path) -> Result<String> {
    let (arch, name) = (&target.arch, unit.name());
    let file = format!("{arch}-{name}.{}", target.family.vendor.extension());
    let damaged = |problem| format!("{file} is damaged ({problem}); clear FLASH_ATTN_HIP_CACHE");
    let object = code_object::parse(bytes).map_err(|error| damaged(error.to_string()))?;
    let mut kernels = String::new();
    for symbol in unit.symbols() {
        let kernel = object.kernels.iter().find(|kernel| kernel.symbol == symbol);
        kernels += &kernel_info(kernel.ok_or_else(|| damaged(format!("no {symbol}")))?);
    }
    fs::write(out_dir.join(&file), bytes)?;
    Ok(format!(
        "CodeObject {{ arch: {arch:?}, name: {name:?}, file_name: {file:?}, kernels: &[{kernels}], \
         bytes: include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{file}\")) }},\n"
    ))
}

fn kernel_info(kernel: &Kernel) -> String {
    let Kernel { symbol, threads, registers, lds_bytes, rows_per_block, slices, .. } = kernel;
    let vector = registers.map(|registers| registers.vector);
    let scalar = registers.map(|registers| registers.scalar);
    let scratch = registers.map(|registers| registers.scratch_bytes);
    format!(
        "KernelInfo {{ symbol: {symbol:?}, threads: {threads}, \
         vector_registers: {vector:?}, scalar_registers: {scalar:?}, \
         lds_bytes: {lds_bytes}, scratch_bytes: {scratch:?}, \
         rows_per_block: {rows_per_block}, slices: {slices} }},"
    )
}
