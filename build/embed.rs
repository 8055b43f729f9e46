//! Writes a code object's entry in the catalog that `src/gpu/catalog.rs` includes.

use std::fs;
use std::path::Path;

use crate::Result;
use crate::code_object::{self, Kernel};
use crate::table::Unit;

pub fn entry(arch: &str, unit: Unit, bytes: &[u8], out_dir: &Path) -> Result<String> {
    let name = unit.name();
    let file = format!("{arch}-{name}.co");
    let damaged = |problem| format!("{file} is damaged ({problem}); clear FLASH_ATTN_HIP_CACHE");
    let object = code_object::parse(bytes).map_err(|error| damaged(error.to_string()))?;
    let mut kernels = String::new();
    for symbol in unit.symbols() {
        let kernel = object.kernels.iter().find(|kernel| kernel.symbol == symbol);
        kernels += &kernel_info(kernel.ok_or_else(|| damaged(format!("no {symbol}")))?);
    }
    fs::write(out_dir.join(&file), bytes)?;
    Ok(format!(
        "CodeObject {{ arch: {arch:?}, name: {name:?}, kernels: &[{kernels}], \
         bytes: &Aligned(*include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{file}\"))).0 }},\n"
    ))
}

fn kernel_info(kernel: &Kernel) -> String {
    let Kernel { symbol, threads, vector_registers, scalar_registers, .. } = kernel;
    let Kernel { lds_bytes, scratch_bytes, geometry: [rows_per_block, slices], .. } = kernel;
    format!(
        "KernelInfo {{ symbol: {symbol:?}, threads: {threads}, \
         vector_registers: {vector_registers}, scalar_registers: {scalar_registers}, \
         lds_bytes: {lds_bytes}, scratch_bytes: {scratch_bytes}, \
         rows_per_block: {rows_per_block}, slices: {slices} }},"
    )
}
