//! The rules of the matrix and dot-product instructions of gfx90a, gfx942 and gfx950.
//!
//! An MFMA `D = A·B + C` runs for many passes beside the instructions that follow it, and nothing
//! holds those back if they need its registers.

use super::instruction::{Instruction, Registers, Unit};
use super::kernel::Kernel;
use super::rule::{Breach, Rule, forbid, keep_apart, when};

const CDNA: &[&str] = &["gfx90a", "gfx942", "gfx950"];

pub const RULES: &[Rule] = &[
    Rule { name: "vector-to-mfma", chips: CDNA, check: vector_to_mfma },
    Rule { name: "exec-to-mfma", chips: CDNA, check: exec_to_mfma },
    Rule { name: "mfma-result", chips: CDNA, check: mfma_result },
    Rule { name: "mfma-to-accumulator", chips: CDNA, check: mfma_to_accumulator },
    Rule { name: "mfma-accumulator-input", chips: CDNA, check: mfma_accumulator_input },
    Rule { name: "dot-result", chips: CDNA, check: dot_result },
    Rule { name: "mfma-scale", chips: &["gfx950"], check: mfma_scale },
    Rule { name: "unknown-mfma", chips: CDNA, check: unknown_mfma },
];

/// The operands of an MFMA.
pub const D: usize = 0;
pub const A: usize = 1;
pub const B: usize = 2;
pub const C: usize = 3;

/// The wait states after an MFMA before another instruction may do each of these.
#[derive(Default)]
struct Waits {
    /// Read or overwrite D, other than as an MFMA's C or D.
    use_result: u32,
    /// Take D as C, unless it is the same instruction on exactly the same registers.
    accumulate: u32,
    /// Overwrite C, other than as an MFMA's D.
    overwrite_input: u32,
}

fn waits(arch: &str, instruction: &Instruction) -> Option<Waits> {
    let shape = instruction.mnemonic.strip_prefix("v_mfma_f32_")?;
    let [use_result, accumulate, overwrite_input] = match (arch, shape) {
        ("gfx90a", "32x32x8f16" | "32x32x8bf16_1k") => [19, 16, 15],
        ("gfx90a", "16x16x4f32") => [11, 8, 7],
        ("gfx942", "32x32x8_f16" | "32x32x8_bf16" | "32x32x16_fp8_fp8") => [11, 9, 7],
        ("gfx950", "32x32x16_f16" | "32x32x16_bf16") => [12, 10, 7],
        ("gfx950", "32x32x64_f8f6f4") => [20, 18, 15],
        ("gfx942" | "gfx950", "16x16x4_f32") => [10, 8, 0],
        _ => return None,
    };
    Some(Waits { use_result, accumulate, overwrite_input })
}

pub fn is_mfma(instruction: &Instruction) -> bool {
    instruction.is("v_mfma")
}

/// Those that the table above lacks would otherwise pass unchecked.
fn unknown_mfma(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |any| is_mfma(any) && !is_scaled(any) && waits(kernel.arch, any).is_none())
}

fn is_scaled(instruction: &Instruction) -> bool {
    instruction.is_any(&["v_mfma_scale", "v_mfma_ld_scale"])
}

/// The chip takes a scale in a scalar register or a constant from bits 30 to 23, not from the byte
/// that is asked for. We never mean to scale, so any scaled MFMA is wrong.
fn mfma_scale(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, is_scaled)
}

fn vector_to_mfma(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| when(first.is_vector() && !is_mfma(first), 2),
        |first, second| is_mfma(second) && first.writes.iter().any(|&result| second.reads(result)),
    )
}

fn exec_to_mfma(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| when(first.is_vector() && first.writes(Registers::EXEC), 4),
        |_, second| is_mfma(second),
    )
}

fn mfma_result(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| waits(kernel.arch, first).unwrap_or_default().use_result,
        |first, second| match is_mfma(second) {
            true => [A, B].iter().any(|&input| second.operand(input).overlaps(first.operand(D))),
            false => second.touches(first.operand(D)),
        },
    )
}

fn mfma_to_accumulator(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| waits(kernel.arch, first).unwrap_or_default().accumulate,
        |first, second| {
            let (result, input) = (first.operand(D), second.operand(C));
            let is_forwarded = result == input && first.mnemonic == second.mnemonic;
            is_mfma(second) && result.overlaps(input) && !is_forwarded
        },
    )
}

fn mfma_accumulator_input(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| waits(kernel.arch, first).unwrap_or_default().overwrite_input,
        |first, second| !is_mfma(second) && second.writes(first.operand(C)),
    )
}

/// Only the same dot product may go on adding to a dot product's result at once.
fn dot_result(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| when(first.is("v_dot"), 3),
        |first, second| match first.mnemonic == second.mnemonic {
            true => [A, B].iter().any(|&input| second.operand(input).overlaps(first.operand(D))),
            false if is_mfma(second) => second.reads(first.operand(D)),
            false => second.unit != Unit::Scalar && second.touches(first.operand(D)),
        },
    )
}
