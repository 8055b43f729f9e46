//! The errata of RDNA 3 and 4 in waves of 32, one of which RDNA 1 has too. LLVM knows none for
//! RDNA 2 that our code can meet.

use super::depctr::VA_VDST;
use super::instruction::Unit;
use super::kernel::Kernel;
use super::rule::{Breach, Rule, after, forbid, forbid_kernel};
use super::scalar_forwarding;

const RDNA_3: &[&str] = &["gfx11"];
const RDNA_3_AND_4: &[&str] = &["gfx11", "gfx12"];
const ALL_BUT_RDNA_2: &[&str] = &["gfx101", "gfx10-1", "gfx11", "gfx12"];
/// The generic target has to keep the rules of every chip that it runs on.
const BEFORE_RDNA_3_5: &[&str] = &["gfx110", "gfx11-generic"];
const NAVI_31_AND_33: &[&str] = &["gfx1100", "gfx1102", "gfx11-generic"];

pub const RULES: &[Rule] = &[
    Rule { name: "dual-issue-parity", chips: RDNA_3, check: dual_issue_parity },
    Rule { name: "transcendental-use", chips: BEFORE_RDNA_3_5, check: transcendental_use },
    Rule { name: "wide-multiply-overlap", chips: BEFORE_RDNA_3_5, check: wide_multiply_overlap },
    Rule { name: "sixteen-initial-scalars", chips: NAVI_31_AND_33, check: initial_scalars },
    Rule { name: "release-without-nop", chips: RDNA_3_AND_4, check: release_without_nop },
    Rule { name: "exec-to-permlane", chips: ALL_BUT_RDNA_2, check: exec_to_permlane },
    Rule { name: "wmma-result", chips: RDNA_3_AND_4, check: wmma_result },
    Rule { name: "long-clause", chips: RDNA_3_AND_4, check: long_clause },
    Rule { name: "scalar-forwarding", chips: &["gfx12"], check: scalar_forwarding::check },
];

/// If both halves of a pair take the same source from even registers, or both from odd ones, the
/// chip may not wait for one of those to be written.
fn dual_issue_parity(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |pair| {
        let Some(partner) = &pair.partner else { return false };
        [1, 2].into_iter().any(|source| {
            let registers = pair.operand(source).last_vector();
            registers
                .zip(partner.operand(source).last_vector())
                .is_some_and(|(x, y)| x % 2 == y % 2)
        })
    })
}

/// A transcendental's result is unsafe until six more vector instructions have been issued, or two
/// more transcendentals, or something has waited for all vector results.
fn transcendental_use(kernel: &Kernel) -> Vec<Breach> {
    after(
        kernel,
        |first| first.is_transcendental(),
        |first, later| later.is_vector() && later.reads(first.operand(0)),
        |later, (vector, transcendental): (u32, u32)| {
            let vector = vector + u32::from(later.is_vector());
            let transcendental = transcendental + u32::from(later.is_transcendental());
            let waits = matches!(later.unit, Unit::VectorMemory | Unit::Lds)
                || VA_VDST.is_drained_by(later);
            (vector < 6 && transcendental < 2 && !waits).then_some((vector, transcendental))
        },
    )
}

fn exec_to_permlane(kernel: &Kernel) -> Vec<Breach> {
    after(
        kernel,
        |first| first.is("v_cmpx"),
        |_, later| later.is("v_permlane"),
        // The chip drops a `v_nop` too early for it to count here.
        |later, ()| (!later.is_vector() || later.is("v_nop")).then_some(()),
    )
}

/// The very next vector instruction must not be a WMMA that takes the result as A or B.
fn wmma_result(kernel: &Kernel) -> Vec<Breach> {
    after(
        kernel,
        |first| first.is("v_wmma"),
        |first, later| {
            later.is("v_wmma") && (first.writes(later.operand(1)) || first.writes(later.operand(2)))
        },
        |later, ()| (!later.is_vector()).then_some(()),
    )
}

/// The instruction writes the low half of its result before it has read all its inputs.
///
/// The addend's high half is exempt. It reaches only the high half of the result, and compilers
/// take any register for it when they want only the low half.
fn wide_multiply_overlap(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |mad| {
        let inputs = [mad.operand(2), mad.operand(3), mad.operand(4).low_half()];
        mad.is_any(&["v_mad_u64_u32", "v_mad_i64_i32"])
            && inputs.iter().any(|input| input.overlaps(mad.operand(0).low_half()))
    })
}

/// The message that frees a wave's vector registers needs an `s_nop` right before it.
fn release_without_nop(kernel: &Kernel) -> Vec<Breach> {
    let steps = kernel.instructions.iter().zip(&kernel.successors);
    let without_nop = steps.filter(|(before, _)| !before.is("s_nop")).flat_map(|(_, next)| next);
    let instructions = without_nop.map(|&index| &kernel.instructions[index]);
    instructions.filter(|any| any.text.ends_with("(MSG_DEALLOC_VGPRS)")).map(Breach::at).collect()
}

/// A clause of more than 32 instructions can set off a bug. The operand is its length less 1.
fn long_clause(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |clause| {
        clause.is("s_clause") && clause.immediate().is_none_or(|last| last >= 32)
    })
}

/// The chip sets up a wave's first scalar registers wrongly unless at least 16 are asked for.
fn initial_scalars(kernel: &Kernel) -> Vec<Breach> {
    let is_counted =
        |key: &str| key == "user_sgpr_count" || key.starts_with("system_sgpr_workgroup");
    let counts = kernel.descriptor.iter().filter(|(key, _)| is_counted(key));
    forbid_kernel(kernel, counts.map(|(_, count)| count).sum::<u32>() < 16)
}
