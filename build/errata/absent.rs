//! Instructions that have errata or hazards of their own, for which there is no rule because our
//! kernels do without them. Whoever needs one must add its rules first.

use super::instruction::Unit;
use super::kernel::Kernel;
use super::rule::{Breach, Rule, forbid, forbid_kernel};

pub const RULES: &[Rule] = &[
    Rule { name: "unreviewed-instruction", chips: &["gfx"], check: unreviewed_instruction },
    Rule { name: "wave-of-64", chips: &["gfx1"], check: wave_of_64 },
    Rule { name: "dot-select", chips: &["gfx942", "gfx950", "gfx11", "gfx12"], check: dot_select },
];

#[rustfmt::skip]
const UNREVIEWED: &[&str] = &[
    // The checks cannot follow a jump to an address in a register.
    "s_setpc", "s_swappc", "s_call",
    "s_getreg", "s_rfe", "s_trap", "s_denorm_mode",
    "s_movrel", "v_movrel", "s_set_gpr_idx",
    "v_cvt_scale", "v_cvt_sr", "v_cvt_f32_fp8", "v_cvt_f32_bf8",
    "v_cvt_pk_f32_bf8",
    "v_smfmac", "v_swmmac", "v_perm_pk16", "ds_atomic_async", "s_barrier_join",
    "image_", "exp", "v_interp", "lds_", "ds_param", "ds_direct", "ds_gws",
];

/// The hazards of conversions that scale are for those that write part of a register. These write all.
const REVIEWED: &[&str] = &["v_cvt_scalef32_pk_f16_fp8", "v_cvt_scalef32_pk_bf16_fp8"];

fn unreviewed_instruction(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |any| {
        let has = |part| any.mnemonic.contains(part);
        any.is_any(UNREVIEWED) && !any.is_any(REVIEWED)
            || match any.unit {
                Unit::Vector => any.is_transcendental() && has("f16"),
                Unit::VectorMemory => has("_atomic"),
                Unit::Lds => has("_addtid"),
                Unit::Scalar | Unit::ScalarMemory => false,
            }
    })
}

/// These chips' dot products cannot choose the halves of their inputs.
fn dot_select(kernel: &Kernel) -> Vec<Breach> {
    forbid(kernel, |dot| dot.is("v_dot") && dot.text.contains(" op_sel"))
}

/// RDNA has further errata in waves of 64.
fn wave_of_64(kernel: &Kernel) -> Vec<Breach> {
    forbid_kernel(kernel, kernel.descriptor.get("wavefront_size32") != Some(&1))
}
