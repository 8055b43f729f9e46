//! Reads the kernels' records out of PTX, as clang writes it.

use super::{CodeObject, Kernel, Result};

pub fn parse(text: &str) -> Result<CodeObject> {
    let arch = between(text, "\n.target ", "\n").ok_or("the PTX names no target")?;
    let record = |entry| kernel(text, entry).ok_or("a PTX entry lacks its size or its geometry");
    let kernels = text.split(".visible .entry ").skip(1).map(record);
    Ok(CodeObject {
        arch: arch.trim().into(),
        kernels: kernels.collect::<std::result::Result<_, _>>()?,
    })
}

fn kernel(text: &str, entry: &str) -> Option<Kernel> {
    let (header, _body) = entry.split_once('{')?;
    let symbol = header.split_once('(')?.0;
    let [rows_per_block, slices, lds_bytes] = geometry(text, symbol)?;
    Some(Kernel {
        symbol: symbol.into(),
        threads: between(header, ".maxntid ", "\n")?.split(',').next()?.trim().parse().ok()?,
        wave_size: 32,
        argument_bytes: between(header, "_param_0[", "]")?.parse().ok()?,
        registers: None,
        lds_bytes,
        rows_per_block,
        slices,
    })
}

/// From `….b8 name_geometry[12] = {128, 0, 0, 0, 1};`, where trailing zeros are left out.
fn geometry(text: &str, symbol: &str) -> Option<[u32; 3]> {
    let mut words = [0; 3];
    let bytes = between(text, &format!(" {symbol}_geometry[12] = {{"), "}")?.split(',');
    for (i, byte) in bytes.enumerate() {
        *words.get_mut(i / 4)? |= u32::from(byte.trim().parse::<u8>().ok()?) << (i % 4 * 8);
    }
    Some(words)
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}
