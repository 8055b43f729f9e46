//! Reads the kernels' records out of an AMD code object.

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};
use rmpv::Value;

use super::{CodeObject, Kernel, Registers, Result};

/// The note type `NT_AMDGPU_METADATA`, whose body is MessagePack.
const METADATA_NOTE: u32 = 32;

pub fn parse(bytes: &[u8]) -> Result<CodeObject> {
    let elf = ElfFile64::<LittleEndian>::parse(bytes)?;
    let metadata = metadata(&elf)?;
    let target = metadata["amdhsa.target"].as_str().ok_or("the metadata names no target")?;
    let arch = target.trim_start_matches("amdgcn-amd-amdhsa--").split(':').next().unwrap_or("");
    let records = metadata["amdhsa.kernels"].as_array().ok_or("the metadata lists no kernels")?;
    let kernels = records.iter().map(|record| kernel(&elf, record)).collect::<Result<_>>()?;
    Ok(CodeObject { arch: arch.into(), kernels })
}

fn metadata(elf: &ElfFile64<LittleEndian>) -> Result<Value> {
    for segment in elf.elf_program_headers() {
        for note in segment.notes(LittleEndian, elf.data())?.into_iter().flatten() {
            let note = note?;
            if note.name() == b"AMDGPU" && note.n_type(LittleEndian).0 == METADATA_NOTE {
                return Ok(rmpv::decode::read_value(&mut note.desc())?);
            }
        }
    }
    Err("there is no AMDGPU metadata note".into())
}

fn kernel(elf: &ElfFile64<LittleEndian>, record: &Value) -> Result<Kernel> {
    let symbol = record[".name"].as_str().ok_or("a kernel has no name")?;
    let number = |key: &str| -> Result<u32> {
        Ok(record[key].as_u64().ok_or_else(|| format!("{symbol} has no {key}"))?.try_into()?)
    };
    let explicit = |argument: &&Value| argument[".value_kind"].as_str() == Some("by_value");
    let arguments = record[".args"].as_array().into_iter().flatten().filter(explicit);
    let [rows_per_block, slices] =
        geometry(elf, symbol).ok_or_else(|| format!("{symbol} has no geometry"))?;
    Ok(Kernel {
        symbol: symbol.into(),
        threads: number(".max_flat_workgroup_size")?,
        wave_size: number(".wavefront_size")?,
        argument_bytes: arguments.filter_map(|argument| argument[".size"].as_u64()).sum::<u64>()
            as u32,
        registers: Some(Registers {
            vector: number(".vgpr_count")?,
            scalar: number(".sgpr_count")?,
            scratch_bytes: number(".private_segment_fixed_size")?,
        }),
        lds_bytes: number(".group_segment_fixed_size")?,
        rows_per_block,
        slices,
    })
}

fn geometry(elf: &ElfFile64<LittleEndian>, kernel: &str) -> Option<[u32; 2]> {
    let symbol = elf.symbol_by_name(&format!("{kernel}_geometry"))?;
    let section = elf.section_by_index(symbol.section_index()?).ok()?;
    match section.data_range(symbol.address(), symbol.size()).ok()??.as_chunks() {
        ([rows, slices, _lds_bytes], []) => Some([*rows, *slices].map(u32::from_le_bytes)),
        _ => None,
    }
}
