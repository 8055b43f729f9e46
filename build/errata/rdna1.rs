//! The errata of RDNA 1 alone. In most of them, one unit overwrites a register that another has yet
//! to read.

use super::depctr::{SA_SDST, VM_VSRC};
use super::instruction::{Instruction, Registers, Unit};
use super::kernel::Kernel;
use super::rule::{Breach, Rule, after, forbid};

const RDNA_1: &[&str] = &["gfx101", "gfx10-1"];

pub const RULES: &[Rule] = &[
    Rule { name: "memory-input-overwritten", chips: RDNA_1, check: memory_input_overwritten },
    Rule { name: "scalar-load-input-overwritten", chips: RDNA_1, check: load_input_overwritten },
    Rule { name: "exec-overwritten", chips: RDNA_1, check: exec_overwritten },
    Rule { name: "lds-branch-memory", chips: RDNA_1, check: lds_branch_memory },
    Rule { name: "flat-offset", chips: RDNA_1, check: flat_offset },
    Rule { name: "instruction-prefetch", chips: RDNA_1, check: instruction_prefetch },
];

/// Whether it is a load or a store of each lane, which also reads the execution mask.
fn is_access(instruction: &Instruction) -> bool {
    matches!(instruction.unit, Unit::VectorMemory | Unit::Lds)
}

fn is_scalar(instruction: &Instruction) -> bool {
    matches!(instruction.unit, Unit::Scalar | Unit::ScalarMemory)
}

/// Branches, waits and their like, which the scalar unit does not see.
#[rustfmt::skip]
fn is_control(instruction: &Instruction) -> bool {
    instruction.is_any(&[
        "s_nop", "s_wait", "s_branch", "s_cbranch", "s_barrier", "s_clause", "s_sleep", "s_setprio",
        "s_sendmsg", "s_round_mode", "s_version",
    ])
}

/// An access is done with its scalar registers only once a vector instruction has been issued.
fn memory_input_overwritten(kernel: &Kernel) -> Vec<Breach> {
    after(
        kernel,
        is_access,
        |access, later| {
            let is_input =
                |&result: &Registers| access.reads(result) || result.overlaps(Registers::EXEC);
            is_scalar(later) && later.writes.iter().any(is_input)
        },
        |later, ()| {
            let waits_for_all = later.text.ends_with("vmcnt(0) expcnt(0) lgkmcnt(0)");
            (!later.is_vector() && !waits_for_all && !VM_VSRC.is_drained_by(later)).then_some(())
        },
    )
}

/// A scalar load is done with its address once it has ended, or the scalar unit has gone on.
fn load_input_overwritten(kernel: &Kernel) -> Vec<Breach> {
    after(
        kernel,
        |first| first.unit == Unit::ScalarMemory,
        |load, later| later.is_vector() && later.writes.iter().any(|&result| load.reads(result)),
        |later, ()| {
            let goes_on = later.unit == Unit::Scalar && !is_control(later);
            (!goes_on && !later.text.contains("lgkmcnt(0)")).then_some(())
        },
    )
}

/// `v_cmpx` does not wait for the other units to read the execution mask. A vector instruction with
/// a scalar result does.
fn exec_overwritten(kernel: &Kernel) -> Vec<Breach> {
    // Following every access is slow, and compilers form this instruction only from RDNA 2 on.
    if !kernel.instructions.iter().any(|any| any.is_vector() && any.writes(Registers::EXEC)) {
        return Vec::new();
    }
    let reads_exec =
        |any: &Instruction| any.reads(Registers::EXEC) || any.mnemonic.contains("exec");
    after(
        kernel,
        |first| is_access(first) || is_scalar(first) && reads_exec(first),
        |_, later| later.is_vector() && later.writes(Registers::EXEC),
        |later, ()| {
            let has_scalar_result = later.is_vector() && later.writes.iter().any(|x| x.is_scalar());
            (!has_scalar_result && !SA_SDST.is_drained_by(later)).then_some(())
        },
    )
}

/// With a branch between them, an access to LDS and one to global memory can pass each other.
fn lds_branch_memory(kernel: &Kernel) -> Vec<Breach> {
    let mut breaches = Vec::new();
    for (index, first) in kernel.instructions.iter().enumerate().filter(|(_, any)| is_access(any)) {
        kernel.follow(index, false, |later, has_branched| {
            if is_access(later) && later.unit != first.unit && has_branched {
                breaches.push(Breach::at(later));
            }
            let is_over =
                is_access(later) || later.is("s_waitcnt_vscnt") && later.text.ends_with("0x0");
            (!is_over).then(|| has_branched || later.is_any(&["s_branch", "s_cbranch"]))
        });
    }
    breaches
}

/// A flat access to global memory ignores its offset.
fn flat_offset(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |access| access.is("flat_") && access.modifier("offset").is_some())
}

/// It can hang the wave.
fn instruction_prefetch(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |any| any.is("s_inst_prefetch"))
}
