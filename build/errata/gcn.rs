//! The rules of gfx8 and gfx9, apart from their matrix instructions.
//!
//! These chips do not hold an instruction back for every result that it needs. Software must put
//! enough other instructions, or `s_nop`, in between.

use super::instruction::{Instruction, Registers, Unit};
use super::kernel::Kernel;
use super::rule::{Breach, Rule, forbid, keep_apart, when};

const ALL: &[&str] = &["gfx8", "gfx9"];
const CDNA_3_AND_4: &[&str] = &["gfx942", "gfx950"];

pub const RULES: &[Rule] = &[
    Rule { name: "scalar-to-memory", chips: ALL, check: scalar_to_memory },
    Rule { name: "scalar-to-lane-select", chips: ALL, check: scalar_to_lane_select },
    Rule { name: "vcc-to-division", chips: ALL, check: vcc_to_division },
    Rule { name: "vector-to-dpp", chips: ALL, check: vector_to_dpp },
    Rule { name: "mode-to-mode", chips: ALL, check: mode_to_mode },
    Rule { name: "wide-store-data", chips: ALL, check: wide_store_data },
    Rule { name: "m0-to-lds-load", chips: &["gfx9"], check: m0_to_lds_load },
    Rule { name: "replayed-clause", chips: &["gfx9", "gfx101", "gfx10-1"], check: replayed_clause },
    Rule { name: "last-register-shift", chips: &["gfx90a"], check: last_register_shift },
    Rule { name: "scalar-to-vector", chips: CDNA_3_AND_4, check: scalar_to_vector },
    Rule { name: "vector-to-lane-read", chips: CDNA_3_AND_4, check: vector_to_lane_read },
    Rule { name: "exec-to-lane", chips: CDNA_3_AND_4, check: exec_to_lane },
    Rule { name: "transcendental-result", chips: CDNA_3_AND_4, check: transcendental_result },
    Rule { name: "partial-result", chips: CDNA_3_AND_4, check: partial_result },
    Rule { name: "vector-to-lane-swap", chips: &["gfx950"], check: vector_to_lane_swap },
    Rule { name: "packed-fp32-select", chips: &["gfx950"], check: packed_fp32_select },
];

/// The scalar registers that a vector instruction writes.
fn scalar_results(instruction: &Instruction) -> impl Iterator<Item = Registers> {
    let results = if instruction.is_vector() { &instruction.writes[..] } else { &[] };
    results.iter().copied().filter(|result| result.is_scalar())
}

/// Keeps a vector instruction's scalar results away from those that `would_read` them.
fn after_scalar_result(
    kernel: &Kernel,
    wait_states: u32,
    would_read: fn(&Instruction, Registers) -> bool,
) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| when(scalar_results(first).next().is_some(), wait_states),
        |first, second| scalar_results(first).any(|result| would_read(second, result)),
    )
}

fn scalar_to_memory(kernel: &Kernel) -> Vec<Breach> {
    after_scalar_result(kernel, 5, |second, result| {
        second.unit == Unit::VectorMemory && second.reads(result)
    })
}

fn scalar_to_lane_select(kernel: &Kernel) -> Vec<Breach> {
    after_scalar_result(kernel, 4, |second, result| {
        second.is_any(&["v_readlane", "v_writelane"]) && second.operand(2).overlaps(result)
    })
}

fn vcc_to_division(kernel: &Kernel) -> Vec<Breach> {
    after_scalar_result(kernel, 4, |second, result| {
        second.is("v_div_fmas") && result.overlaps(Registers::VCC)
    })
}

fn scalar_to_vector(kernel: &Kernel) -> Vec<Breach> {
    after_scalar_result(kernel, 2, |second, result| second.is_vector() && second.reads(result))
}

fn exec_to_lane(kernel: &Kernel) -> Vec<Breach> {
    after_scalar_result(kernel, 4, |second, result| {
        second.is_any(&["v_readlane", "v_readfirstlane", "v_writelane"])
            && result.overlaps(Registers::EXEC)
    })
}

/// An instruction that moves data between lanes takes its registers and the execution mask early.
fn before_crossing_lanes(
    kernel: &Kernel,
    after_exec: u32,
    crosses_lanes: fn(&Instruction) -> bool,
) -> Vec<Breach> {
    if !kernel.instructions.iter().any(crosses_lanes) {
        return Vec::new();
    }
    let distance = |first: &Instruction| match first.writes(Registers::EXEC) {
        true => when(first.is_vector(), after_exec),
        false => when(first.is_vector(), 2),
    };
    keep_apart(kernel, distance, |first, second| {
        let is_input = |result: &Registers| !result.is_scalar() && second.touches(*result);
        crosses_lanes(second)
            && (first.writes(Registers::EXEC) || first.writes.iter().any(is_input))
    })
}

fn vector_to_dpp(kernel: &Kernel) -> Vec<Breach> {
    before_crossing_lanes(kernel, 5, |any| any.mnemonic.ends_with("_dpp"))
}

fn vector_to_lane_swap(kernel: &Kernel) -> Vec<Breach> {
    before_crossing_lanes(kernel, 4, |any| any.is("v_permlane"))
}

/// Our code sets only one hardware register, the mode.
fn mode_to_mode(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(kernel, |first| when(first.is("s_setreg"), 2), |_, second| second.is("s_setreg"))
}

/// A store of more than 8 bytes is still reading its data when the next instruction runs.
fn wide_store_data(kernel: &Kernel) -> Vec<Breach> {
    let wait_states = if CDNA_3_AND_4.contains(&kernel.arch) { 2 } else { 1 };
    let data = |store: &Instruction| store.operand(usize::from(!store.is("buffer_")));
    let is_wide_store = |first: &Instruction| {
        first.unit == Unit::VectorMemory
            && first.mnemonic.contains("_store")
            && data(first).count > 2
    };
    keep_apart(
        kernel,
        |first| when(is_wide_store(first), wait_states),
        |store, second| second.is_vector() && second.writes(data(store)),
    )
}

fn m0_to_lds_load(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| when(first.unit == Unit::Scalar && first.writes(Registers::M0), 1),
        |_, second| second.loads_into_lds(),
    )
}

/// After a page fault the chip runs a whole sequence of memory instructions again. So none of them
/// may overwrite what any of them reads, and no store may follow a load. On RDNA 1 that holds
/// for scalar loads alone.
fn replayed_clause(kernel: &Kernel) -> Vec<Breach> {
    let is_rdna = kernel.arch.starts_with("gfx1");
    let (mut breaches, mut clause) = (Vec::new(), Vec::<&Instruction>::new());
    for next in &kernel.instructions {
        if clause.last().is_some_and(|last| last.unit != next.unit) {
            clause.clear();
        }
        if next.unit != Unit::ScalarMemory && (next.unit != Unit::VectorMemory || is_rdna) {
            continue;
        }
        let has_load = clause.iter().any(|member| !member.writes.is_empty());
        clause.push(next);
        let mut results = clause.iter().flat_map(|member| &member.writes);
        let loses_input = results.any(|&result| clause.iter().any(|member| member.reads(result)));
        if has_load && (loses_input || next.writes.is_empty()) {
            breaches.push(Breach { line: next.line, missing_wait_states: 1 });
            clause = vec![next];
        }
    }
    breaches
}

/// A 64-bit shift misreads its amount from the last register that the wave owns. Waves get their
/// registers in eights.
fn last_register_shift(kernel: &Kernel) -> Vec<Breach> {
    let is_last = |amount: u16| {
        let mut written = kernel.instructions.iter().flat_map(|any| &any.writes);
        amount % 8 == 7 && written.all(|registers| registers.last_vector() <= Some(amount))
    };
    forbid(kernel, |shift| {
        shift.is_any(&["v_lshlrev_b64", "v_lshrrev_b64", "v_ashrrev_i64"])
            && shift.operand(1).last_vector().is_some_and(is_last)
    })
}

fn vector_to_lane_read(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| when(first.is_vector(), 1),
        |first, second| {
            second.is_any(&["v_readlane", "v_readfirstlane"]) && first.writes(second.operand(1))
        },
    )
}

fn transcendental_result(kernel: &Kernel) -> Vec<Breach> {
    keep_apart(
        kernel,
        |first| when(first.is_transcendental(), 1),
        |first, second| {
            second.is_vector() && !second.is_transcendental() && second.reads(first.operand(0))
        },
    )
}

/// A result that fills only a part of its register takes a cycle longer to get there.
fn partial_result(kernel: &Kernel) -> Vec<Breach> {
    let is_partial = |first: &Instruction| {
        if first.is_any(&["v_fma_mixlo", "v_fma_mixhi"]) {
            return true;
        }
        if !first.is_vector() || !first.text.contains("_sel:") {
            return false;
        }
        // The last bit of `op_sel` is the result's, except where all of them are for packed inputs.
        let has_packed_inputs = first.is_any(&["v_pk_", "v_fma_mix", "v_dot", "v_mfma"]);
        first.modifier("dst_sel").is_some_and(|part| part != "DWORD")
            || !has_packed_inputs
                && first.modifier("op_sel").is_some_and(|bits| bits.ends_with("1]"))
    };
    keep_apart(
        kernel,
        |first| when(is_partial(first), 1),
        |first, second| second.is_vector() && second.touches(first.operand(0)),
    )
}

/// Packed fp32 arithmetic now and then drops a term when a low half reads a high one.
fn packed_fp32_select(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |packed| {
        packed.is_any(&["v_pk_fma_f32", "v_pk_mul_f32", "v_pk_add_f32"])
            && packed.modifier("op_sel").is_some_and(|bits| bits.contains('1'))
    })
}
