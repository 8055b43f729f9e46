//! The rules of gfx908 about its accumulation registers (AGPRs). There only an MFMA, `v_accvgpr_read`
//! and `v_accvgpr_write` can reach those, and an MFMA's C and D must be in them.

use super::instruction::{Instruction, Registers, Unit};
use super::kernel::Kernel;
use super::mfma::{A, B, C, D, is_mfma};
use super::rule::{Breach, Rule, forbid, keep_apart, when};

const CDNA_1: &[&str] = &["gfx908"];

pub const RULES: &[Rule] = &[
    Rule { name: "vector-to-agpr", chips: CDNA_1, check: vector_to_agpr },
    Rule { name: "mfma-to-agpr-move", chips: CDNA_1, check: mfma_to_agpr_move },
    Rule { name: "mfma-to-mfma", chips: CDNA_1, check: mfma_to_mfma },
    Rule { name: "agpr-write-result", chips: CDNA_1, check: agpr_write_result },
    Rule { name: "agpr-move-to-memory", chips: CDNA_1, check: agpr_move_to_memory },
    Rule { name: "unknown-mfma", chips: CDNA_1, check: unknown_mfma },
];

const READ: &str = "v_accvgpr_read";
const WRITE: &str = "v_accvgpr_write";

/// In steps of four cycles.
fn passes(instruction: &Instruction) -> Option<u32> {
    match instruction.mnemonic.strip_prefix("v_mfma_f32_")? {
        "32x32x8f16" | "32x32x4bf16" => Some(16),
        "16x16x4f32" => Some(8),
        _ => None,
    }
}

fn unknown_mfma(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |any| is_mfma(any) && passes(any).is_none())
}

/// Whatever writes an AGPR takes its vector registers and the execution mask early.
fn vector_to_agpr(kernel: &Kernel) -> Vec<Breach> {
    let distance = |first: &Instruction| {
        when(first.is_vector(), if first.writes(Registers::EXEC) { 4 } else { 2 })
    };
    keep_apart(kernel, distance, |first, second| {
        let is_input = |&result: &Registers| result.last_vector().is_some() && second.reads(result);
        (is_mfma(second) || second.is(WRITE))
            && (first.writes(Registers::EXEC) || first.writes.iter().any(is_input))
    })
}

fn mfma_to_agpr_move(kernel: &Kernel) -> Vec<Breach> {
    let after_mfma = |beyond_passes: i32, mnemonic: &str, operand: usize| {
        keep_apart(
            kernel,
            |first| passes(first).map_or(0, |passes| passes.saturating_add_signed(beyond_passes)),
            |first, second| second.is(mnemonic) && second.touches(first.operand(operand)),
        )
    };
    let breaches = [after_mfma(2, READ, D), after_mfma(-1, WRITE, D), after_mfma(-3, WRITE, C)];
    breaches.into_iter().flatten().collect()
}

/// An MFMA may take the last one's D as its C at once, if those are exactly the same registers.
fn mfma_to_mfma(kernel: &Kernel) -> Vec<Breach> {
    let after_mfma = |wait_states, input| {
        keep_apart(
            kernel,
            |first| when(is_mfma(first), wait_states),
            |first, second| {
                let (result, taken) = (first.operand(D), second.operand(input));
                is_mfma(second) && result.overlaps(taken) && result != taken
            },
        )
    };
    [after_mfma(4, A), after_mfma(4, B), after_mfma(2, C)].into_iter().flatten().collect()
}

fn agpr_write_result(kernel: &Kernel) -> Vec<Breach> {
    // The source of a read is at the place of an MFMA's A.
    let after_write = |wait_states, input| {
        keep_apart(
            kernel,
            |first| when(first.is(WRITE), wait_states),
            |first, second| second.operand(input).overlaps(first.operand(0)),
        )
    };
    [after_write(3, A), after_write(3, B), after_write(1, C)].into_iter().flatten().collect()
}

/// A move's result is late for a load or a store, and so is that of the instruction before a move.
fn agpr_move_to_memory(kernel: &Kernel) -> Vec<Breach> {
    let takes = |first: &Instruction, second: &Instruction| {
        matches!(second.unit, Unit::VectorMemory | Unit::Lds)
            && first.writes.iter().any(|&result| !result.is_scalar() && second.reads(result))
    };
    let mut breaches = keep_apart(kernel, |first| when(first.is(READ), 2), takes);
    let is_plain = |any: &Instruction| any.is_vector() && !is_mfma(any) && !any.is("v_accvgpr");
    for (index, first) in kernel.instructions.iter().enumerate().filter(|(_, any)| is_plain(any)) {
        kernel.follow(index, false, |later, follows_move| {
            if follows_move && takes(first, later) {
                breaches.push(Breach { line: later.line, missing_wait_states: 1 });
            }
            (!follows_move && later.is("v_accvgpr")).then_some(true)
        });
    }
    breaches
}
