//! AMD machine code, as a graph of instructions.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

pub struct Instruction {
    pub mnemonic: String,
    pub operands: String,
    pub bytes: usize,
    successors: Vec<u64>,
}

impl Instruction {
    pub fn is_barrier(&self) -> bool {
        ["s_barrier", "s_barrier_signal"].contains(&self.mnemonic.as_str())
    }

    pub fn is_matrix(&self) -> bool {
        self.mnemonic.starts_with("v_mfma") || self.mnemonic.starts_with("v_wmma")
    }

    /// Of 16 bytes a lane, from global memory.
    pub fn is_wide_load(&self) -> bool {
        ["_load_dwordx4", "_load_b128"].iter().any(|end| self.mnemonic.ends_with(end))
            && !self.mnemonic.starts_with(['s', 'd'])
    }
}

/// A kernel's instructions by address.
pub struct Code(BTreeMap<u64, Instruction>);

/// The newest `llvm-objdump` that knows every chip.
pub fn objdump() -> Option<String> {
    let mut names = (20..30).rev().map(|version| format!("llvm-objdump-{version}"));
    names.find(|name| Command::new(name).arg("--version").output().is_ok())
}

/// The kernels in a code object, by symbol.
pub fn kernels(objdump: &str, code_object: &[u8]) -> BTreeMap<String, Code> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, code_object).unwrap();
    let output = Command::new(objdump).arg("--disassemble").arg(file.path()).output().unwrap();
    let kernel = |text: &str| {
        let (label, lines) = text.split_once(">:\n")?;
        Some((label.split_once('<')?.1.into(), Code(lines.lines().filter_map(parse).collect())))
    };
    String::from_utf8(output.stdout).unwrap().split("\n\n").filter_map(kernel).collect()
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
    let bytes = 4 * words.len();
    let next = address + bytes as u64;
    let target = next.wrapping_add_signed(4 * i64::from(words[0] as i16));
    let successors = match mnemonic.as_str() {
        "s_endpgm" => vec![],
        "s_branch" => vec![target],
        name if name.starts_with("s_cbranch") => vec![next, target],
        _ => vec![next],
    };
    Some((address, Instruction { mnemonic, operands, bytes, successors }))
}

impl Code {
    /// The addresses of the instructions that are `wanted`.
    pub fn find(&self, wanted: impl Fn(&Instruction) -> bool) -> BTreeSet<u64> {
        self.0.iter().filter(|(_, instruction)| wanted(instruction)).map(|(&at, _)| at).collect()
    }

    /// What can run after any of `from`, up to and including instructions that `stop`.
    pub fn reachable(
        &self,
        from: &BTreeSet<u64>,
        stop: impl Fn(&Instruction) -> bool,
    ) -> BTreeSet<u64> {
        let mut pending: Vec<_> = from.iter().flat_map(|at| &self.0[at].successors).collect();
        let mut seen = BTreeSet::new();
        while let Some(address) = pending.pop() {
            if seen.insert(*address) && !stop(&self.0[address]) {
                pending.extend(&self.0[address].successors);
            }
        }
        seen
    }

    /// The instructions that share a cycle of the control flow with the one at `start`.
    pub fn loop_around(&self, start: u64) -> Vec<&Instruction> {
        let mut leads_back = BTreeSet::from([start]);
        let onward = self.reachable(&leads_back, |_| false);
        loop {
            let known = leads_back.len();
            for &address in onward.iter().rev() {
                if self.0[&address].successors.iter().any(|next| leads_back.contains(next)) {
                    leads_back.insert(address);
                }
            }
            if leads_back.len() == known {
                return leads_back.intersection(&onward).map(|at| &self.0[at]).collect();
            }
        }
    }
}
