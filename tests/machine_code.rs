//! What the compiler made of the kernels for AMD.

mod common;

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use flash_attn_hip::{CodeObject, code_objects};

struct Instruction {
    mnemonic: String,
    operands: String,
    successors: Vec<u64>,
}

/// A kernel's instructions by address.
type Code = BTreeMap<u64, Instruction>;

fn amd_objects() -> Vec<&'static CodeObject> {
    let objects: Vec<_> = code_objects()
        .iter()
        .filter(|object| object.name != "copy" && object.arch.starts_with("gfx"))
        .collect();
    if objects.is_empty() {
        common::skip("on machine code: this build has no AMD kernels");
    }
    objects
}

fn objdump() -> Option<String> {
    let mut names = (20..30).rev().map(|version| format!("llvm-objdump-{version}"));
    let found = names.find(|name| Command::new(name).arg("--version").output().is_ok());
    if found.is_none() {
        common::skip("on disassembly: install llvm-22");
    }
    found
}

fn disassemble(objdump: &str, object: &CodeObject, symbol: &str) -> Code {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, object.bytes).unwrap();
    let only = format!("--disassemble-symbols={symbol}");
    let output = Command::new(objdump).arg(only).arg(file.path()).output().unwrap();
    String::from_utf8(output.stdout).unwrap().lines().filter_map(parse).collect()
}

/// A line such as `s_branch 12    // 000000001A00: BF82000C <kernel+0x34>`.
fn parse(line: &str) -> Option<(u64, Instruction)> {
    let (text, comment) = line.split_once("// ")?;
    let (address, encoding) = comment.split_once(": ")?;
    let address = u64::from_str_radix(address, 16).ok()?;
    let words: Vec<_> =
        encoding.split(' ').map_while(|w| u32::from_str_radix(w, 16).ok()).collect();
    let (mnemonic, operands) = text.trim_start().split_once(' ')?;
    let (mnemonic, operands) = (mnemonic.to_owned(), operands.trim().to_owned());
    let next = address + 4 * words.len() as u64;
    let target = next.wrapping_add_signed(4 * i64::from(words[0] as i16));
    let successors = match mnemonic.as_str() {
        "s_endpgm" => vec![],
        "s_branch" => vec![target],
        name if name.starts_with("s_cbranch") => vec![next, target],
        _ => vec![next],
    };
    Some((address, Instruction { mnemonic, operands, successors }))
}

/// What can run after `from`, up to and including instructions that `stop`.
fn reachable(code: &Code, from: u64, stop: impl Fn(&Instruction) -> bool) -> BTreeSet<u64> {
    let (mut seen, mut pending) = (BTreeSet::new(), code[&from].successors.clone());
    while let Some(address) = pending.pop() {
        if seen.insert(address) && !stop(&code[&address]) {
            pending.extend(&code[&address].successors);
        }
    }
    seen
}

/// The wait that a write to LDS needs.
fn wait_for(instruction: &Instruction) -> Option<&'static str> {
    let Instruction { mnemonic, operands, .. } = instruction;
    if mnemonic.starts_with("buffer_load") && operands.ends_with(" lds") {
        return Some("vmcnt(0)");
    }
    (mnemonic.starts_with("ds_write") || mnemonic.starts_with("ds_store")).then_some("lgkmcnt(0)")
}

/// The mnemonics that share a cycle of the control flow with the first `mnemonic`.
fn loop_around<'a>(code: &'a Code, mnemonic: &str) -> BTreeSet<&'a str> {
    let Some((&start, _)) = code.iter().find(|(_, i)| i.mnemonic == mnemonic) else {
        return BTreeSet::new();
    };
    let mut leads_back = BTreeSet::from([start]);
    let onward = reachable(code, start, |_| false);
    loop {
        let known = leads_back.len();
        for &address in onward.iter().rev() {
            if code[&address].successors.iter().any(|next| leads_back.contains(next)) {
                leads_back.insert(address);
            }
        }
        if leads_back.len() == known {
            return leads_back.intersection(&onward).map(|a| code[a].mnemonic.as_str()).collect();
        }
    }
}

/// The family's matrix instruction and its 16-byte load.
fn expected(object: &CodeObject) -> [&'static str; 2] {
    match (object.arch, object.name.starts_with("fp16")) {
        ("gfx90a", true) => ["v_mfma_f32_32x32x8f16", "buffer_load_dwordx4"],
        ("gfx90a", false) => ["v_mfma_f32_32x32x8bf16_1k", "buffer_load_dwordx4"],
        ("gfx950", true) => ["v_mfma_f32_32x32x16_f16", "buffer_load_dwordx4"],
        ("gfx950", false) => ["v_mfma_f32_32x32x16_bf16", "buffer_load_dwordx4"],
        (_, true) => ["v_wmma_f32_16x16x16_f16", "buffer_load_b128"],
        (_, false) => ["v_wmma_f32_16x16x16_bf16", "buffer_load_b128"],
    }
}

#[test]
fn no_kernel_spills() {
    for object in amd_objects() {
        for kernel in object.kernels {
            assert_eq!(kernel.scratch_bytes, Some(0), "{} on {}", kernel.symbol, object.arch);
        }
    }
}

#[test]
fn every_main_loop_has_its_matrix_instruction_and_wide_loads() {
    let Some(objdump) = objdump() else { return };
    for object in amd_objects() {
        let [product, load] = expected(object);
        for kernel in object.kernels {
            let code = disassemble(&objdump, object, kernel.symbol);
            let body = loop_around(&code, product);
            for mnemonic in [product, load, "s_barrier"] {
                let (symbol, arch) = (kernel.symbol, object.arch);
                assert!(body.contains(mnemonic), "no {mnemonic} in the loop of {symbol} on {arch}");
            }
            assert!(!body.contains("s_endpgm"));
        }
    }
}

/// The simulator cannot see this, and the compiler has got it wrong.
#[test]
fn no_write_to_lds_is_in_flight_at_a_barrier() {
    let Some(objdump) = objdump() else { return };
    for object in amd_objects() {
        for kernel in object.kernels {
            let code = disassemble(&objdump, object, kernel.symbol);
            let writes: Vec<_> =
                code.iter().filter_map(|(&at, i)| Some((at, wait_for(i)?))).collect();
            assert!(!writes.is_empty());
            for (write, wait) in writes {
                let waits =
                    |i: &Instruction| i.mnemonic == "s_waitcnt" && i.operands.contains(wait);
                let racing = reachable(&code, write, waits)
                    .into_iter()
                    .find(|at| code[at].mnemonic == "s_barrier");
                assert_eq!(racing, None, "from {write:#x} in {} on {}", kernel.symbol, object.arch);
            }
        }
    }
}
