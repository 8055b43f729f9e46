//! For each rule, code that only just breaks it.

/// A rule, a chip, and code as a diff: with the `-` lines it breaks that rule alone, and with the
/// `+` lines instead it breaks none.
#[rustfmt::skip]
pub const EXAMPLES: &[(&str, &str, &[&str])] = &[
    ("scalar-to-memory", "gfx803", &[
        "v_readfirstlane_b32 s5, v0", "s_nop 3", "+s_nop 0", "buffer_load_dword v1, off, s[4:7], 0",
    ]),
    ("scalar-to-lane-select", "gfx900", &[
        "v_readfirstlane_b32 s5, v0", "s_nop 2", "+s_nop 0", "v_readlane_b32 s6, v1, s5",
    ]),
    ("vcc-to-division", "gfx906", &[
        "v_div_scale_f32 v0, vcc, v1, v2, v1", "s_nop 2", "+s_nop 0",
        "v_div_fmas_f32 v0, v1, v2, v3",
    ]),
    ("vcc-to-division", "gfx803", &[
        "v_add_u32 v0, vcc, v1, v2", "s_nop 2", "+s_nop 0", "v_div_fmas_f32 v0, v1, v2, v3",
    ]),
    ("vector-to-dpp", "gfx90a", &[
        "v_mov_b32 v1, 0", "s_nop 0", "+s_nop 0", "v_mov_b32_dpp v0, v1 row_shr:1",
    ]),
    ("vector-to-dpp", "gfx803", &[
        "v_cmpx_eq_u32 vcc, v2, v3", "s_nop 3", "+s_nop 0", "v_mov_b32_dpp v0, v1 row_shr:1",
    ]),
    ("mode-to-mode", "gfx803", &[
        "s_setreg_b32 hwreg(HW_REG_MODE), s0", "s_nop 0", "+s_nop 0",
        "s_setreg_b32 hwreg(HW_REG_MODE), s1",
    ]),
    ("wide-store-data", "gfx90a", &[
        "buffer_store_dwordx4 v[0:3], off, s[4:7], 0", "+s_nop 0", "v_mov_b32 v3, 0",
    ]),
    ("wide-store-data", "gfx942", &[
        "global_store_dwordx4 v[4:5], v[0:3], off", "s_nop 0", "+s_nop 0", "v_mov_b32 v3, 0",
    ]),
    ("m0-to-lds-load", "gfx950", &[
        "s_mov_b32 m0, s0", "+s_nop 0", "buffer_load_dwordx4 v0, s[4:7], 0 offen lds",
    ]),
    ("replayed-clause", "gfx9-generic", &[
        "s_load_dword s4, s[0:1], 0", "+s_nop 0", "s_load_dword s0, s[2:3], 0",
    ]),
    ("replayed-clause", "gfx90a", &[
        "global_load_dword v2, v[0:1], off", "+s_nop 0", "global_store_dword v[4:5], v3, off",
    ]),
    ("last-register-shift", "gfx90a", &[
        "v_mov_b32 v7, 1", "+v_mov_b32 v8, 1", "v_lshlrev_b64 v[0:1], v7, v[2:3]",
    ]),
    ("scalar-to-vector", "gfx942", &[
        "v_cmp_lt_f32 vcc, v0, v1", "s_nop 0", "+s_nop 0", "v_cndmask_b32 v0, v1, v2, vcc",
    ]),
    ("vector-to-lane-read", "gfx942", &[
        "v_mov_b32 v0, 0", "+s_nop 0", "v_readfirstlane_b32 s0, v0",
    ]),
    ("exec-to-lane", "gfx950", &[
        "v_cmpx_eq_u32 vcc, v2, v3", "s_nop 2", "+s_nop 0", "v_readfirstlane_b32 s0, v0",
    ]),
    ("transcendental-result", "gfx950", &[
        "v_exp_f32 v0, v1", "+s_nop 0", "v_add_f32 v2, -|v0|, v3",
    ]),
    ("partial-result", "gfx942", &[
        "v_fma_mixlo_f16 v0, v1, v2, 0", "+s_nop 0", "v_fma_mixhi_f16 v0, v1, v3, 0",
    ]),
    ("partial-result", "gfx950", &[
        "v_cvt_pk_fp8_f32 v0, v1, v2 op_sel:[0,0,1]", "+s_nop 0", "v_mov_b32 v3, v0",
    ]),
    ("partial-result", "gfx942", &[
        "v_cvt_f16_f32_sdwa v0, v1 dst_sel:WORD_1", "+s_nop 0", "v_mov_b32 v3, v0",
    ]),
    ("vector-to-lane-swap", "gfx950", &[
        "v_mov_b32 v0, 0", "s_nop 0", "+s_nop 0", "v_permlane32_swap_b32 v0, v1",
    ]),
    ("packed-fp32-select", "gfx950", &[
        "-v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[0:1] op_sel:[0,1,0]",
        "+v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[0:1] op_sel_hi:[1,0,1]",
    ]),
    ("vector-to-mfma", "gfx90a", &[
        "v_accvgpr_write_b32 a3, 0", "s_nop 0", "+s_nop 0",
        "v_mfma_f32_16x16x4f32 a[0:3], v0, v1, a[0:3]",
    ]),
    ("exec-to-mfma", "gfx90a", &[
        "v_cmpx_eq_u32 vcc, v2, v3", "s_nop 2", "+s_nop 0",
        "v_mfma_f32_16x16x4f32 a[0:3], v0, v1, 0",
    ]),
    ("mfma-result", "gfx950", &[
        "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[16:23], v[24:31], 0", "s_nop 15", "s_nop 2",
        "+s_nop 0", "v_mov_b32 v32, v15",
    ]),
    // Only the shorter of two paths is too short, as in the code of real compilers.
    ("mfma-result", "gfx950", &[
        "v_mfma_f32_32x32x16_f16 v[0:15], v[16:19], v[20:23], 0", "s_cbranch_vccz .Ljoin",
        "s_nop 15",
        ".Ljoin:", "s_nop 7", "s_nop 1", "+s_nop 0", "v_mov_b32 v32, v15",
    ]),
    ("mfma-result", "gfx90a", &[
        ".Lloop:", "s_nop 15", "s_nop 0", "+s_nop 0", "ds_write_b32 v32, v0",
        "v_mfma_f32_32x32x8f16 v[0:15], v[16:17], v[18:19], 0", "s_cbranch_scc1 .Lloop",
    ]),
    ("mfma-result", "gfx942", &[
        "v_mfma_f32_16x16x4_f32 v[0:3], v8, v9, 0", "s_nop 8", "+s_nop 0",
        "v_mfma_f32_16x16x4_f32 v[4:7], v8, v3, 0",
    ]),
    ("mfma-to-accumulator", "gfx942", &[
        "v_mfma_f32_32x32x8_f16 a[0:15], v[0:1], v[2:3], 0", "s_nop 7", "+s_nop 0",
        "v_mfma_f32_32x32x8_bf16 a[0:15], v[0:1], v[2:3], a[0:15]",
    ]),
    ("mfma-accumulator-input", "gfx942", &[
        "v_mfma_f32_32x32x8_f16 v[0:15], v[32:33], v[34:35], v[16:31]", "s_nop 5", "+s_nop 0",
        "v_mov_b32 v31, 0",
    ]),
    ("dot-result", "gfx90a", &[
        "v_dot2c_f32_f16 v0, v1, v2", "v_dot2c_f32_f16 v0, v3, v4", "s_nop 1", "+s_nop 0",
        "v_mov_b32 v5, v0",
    ]),
    ("mfma-scale", "gfx950", &[
        "-v_mfma_scale_f32_32x32x64_f8f6f4 v[0:15], v[16:23], v[24:31], 0, v32, v32",
        "+v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[16:23], v[24:31], 0",
    ]),
    ("unknown-mfma", "gfx942", &["-v_mfma_f64_4x4x4_4b_f64 v[0:1], v[2:3], v[4:5], 0"]),
    ("dual-issue-parity", "gfx1150", &[
        "-v_dual_mov_b32 v0, v4 :: v_dual_mov_b32 v1, v6",
        "+v_dual_mov_b32 v0, v4 :: v_dual_mov_b32 v1, v5",
    ]),
    ("dual-issue-parity", "gfx11-generic", &[
        "-v_dual_add_f32 v0, v4, v9 :: v_dual_mul_f32 v1, v5, v11",
        "+v_dual_add_f32 v0, v4, v9 :: v_dual_mul_f32 v1, v5, v10",
    ]),
    ("transcendental-use", "gfx1101", &[
        "v_exp_f32 v0, v1", "s_nop 7", "+s_waitcnt_depctr 0xfff", "v_mov_b32 v2, v0",
    ]),
    ("transcendental-use", "gfx11-generic", &[
        "v_exp_f32 v0, v1", "v_nop", "v_nop", "v_nop", "v_nop", "v_nop", "+v_nop",
        "v_mov_b32 v2, v0",
    ]),
    ("wide-multiply-overlap", "gfx1100", &[
        "-v_mad_u64_u32 v[0:1], null, v0, v2, 0", "+v_mad_u64_u32 v[4:5], null, v0, v2, 0",
    ]),
    ("sixteen-initial-scalars", "gfx1102", &[
        "-.amdhsa_user_sgpr_count 14", "+.amdhsa_user_sgpr_count 15",
    ]),
    ("release-without-nop", "gfx1100", &[
        "s_waitcnt 0", "+s_nop 0", "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)",
    ]),
    ("exec-to-permlane", "gfx1201", &[
        "v_cmpx_eq_u32 v2, v3", "v_nop", "+v_mov_b32 v1, v1", "v_permlanex16_b32 v0, v1, s0, s1",
    ]),
    ("wmma-result", "gfx1101", &[
        "v_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]", "s_nop 7", "+v_nop",
        "v_wmma_f32_16x16x16_f16 v[24:31], v[8:15], v[0:7], v[24:31]",
    ]),
    ("vector-to-agpr", "gfx908", &[
        "v_mov_b32 v0, 0", "s_nop 0", "+s_nop 0", "v_accvgpr_write_b32 a0, v0",
    ]),
    ("vector-to-agpr", "gfx908", &[
        "v_cmpx_eq_u32 vcc, v4, v5", "s_nop 2", "+s_nop 0",
        "v_mfma_f32_32x32x8f16 a[0:15], v[0:1], v[2:3], a[0:15]",
    ]),
    ("mfma-to-agpr-move", "gfx908", &[
        "v_mfma_f32_32x32x8f16 a[0:15], v[0:1], v[2:3], a[0:15]", "s_nop 7", "s_nop 7", "s_nop 0",
        "+s_nop 0", "v_accvgpr_read_b32 v4, a15",
    ]),
    ("mfma-to-agpr-move", "gfx908", &[
        "v_mfma_f32_16x16x4f32 a[0:3], v0, v1, a[4:7]", "s_nop 5", "+s_nop 0",
        "v_accvgpr_write_b32 a3, v2",
    ]),
    ("mfma-to-agpr-move", "gfx908", &[
        "v_mfma_f32_16x16x4f32 a[0:3], v0, v1, a[4:7]", "s_nop 3", "+s_nop 0",
        "v_accvgpr_write_b32 a4, v2",
    ]),
    ("mfma-to-mfma", "gfx908", &[
        "v_mfma_f32_32x32x8f16 a[0:15], v[0:1], v[2:3], a[0:15]", "s_nop 2", "+s_nop 0",
        "v_mfma_f32_32x32x4bf16 a[16:31], v0, a1, a[16:31]",
    ]),
    ("agpr-write-result", "gfx908", &[
        "v_accvgpr_write_b32 a0, v0", "s_nop 1", "+s_nop 0", "v_accvgpr_read_b32 v1, a0",
    ]),
    ("agpr-write-result", "gfx908", &[
        "v_accvgpr_write_b32 a0, v4", "+s_nop 0",
        "v_mfma_f32_32x32x8f16 a[0:15], v[0:1], v[2:3], a[0:15]",
    ]),
    ("agpr-move-to-memory", "gfx908", &[
        "v_accvgpr_read_b32 v1, a0", "s_nop 0", "+s_nop 0", "ds_write_b32 v0, v1",
    ]),
    ("agpr-move-to-memory", "gfx908", &[
        "v_mov_b32 v0, 0", "v_accvgpr_read_b32 v2, a0", "+s_nop 0", "ds_write_b32 v0, v1",
    ]),
    ("unknown-mfma", "gfx908", &["-v_mfma_f32_4x4x1f32 a[0:3], v0, v1, a[0:3]"]),
    ("memory-input-overwritten", "gfx1010", &[
        "buffer_store_dword v0, off, s[4:7], 0", "+s_waitcnt_depctr 0xffe3", "s_mov_b32 s5, 0",
    ]),
    ("memory-input-overwritten", "gfx10-1-generic", &[
        "ds_write_b32 v0, v1", "+v_mov_b32 v2, 0", "s_or_b32 exec_lo, exec_lo, s0",
    ]),
    ("scalar-load-input-overwritten", "gfx1012", &[
        "s_load_dword s4, s[0:1], 0", "s_nop 0", "+s_mov_b32 null, 0", "v_readfirstlane_b32 s1, v0",
    ]),
    ("exec-overwritten", "gfx1010", &[
        "s_mov_b32 s0, exec_lo", "+s_waitcnt_depctr 0xfffe", "v_cmpx_eq_u32 v2, v3",
    ]),
    ("lds-branch-memory", "gfx1011", &[
        "ds_write_b32 v0, v1", "s_cbranch_scc1 .Ljoin", ".Ljoin:", "+s_waitcnt_vscnt null, 0",
        "global_store_dword v[2:3], v1, off",
    ]),
    ("flat-offset", "gfx1010", &[
        "-flat_store_dword v[0:1], v2 offset:4", "+flat_store_dword v[0:1], v2",
    ]),
    ("instruction-prefetch", "gfx1010", &["-s_inst_prefetch 1"]),
    ("long-clause", "gfx1201", &["-s_clause 32", "+s_clause 31"]),
    ("scalar-forwarding", "gfx1201", &[
        "v_mov_b32 v0, s4", "s_mov_b32 s5, 0", "+s_wait_alu 0xfffe", "s_mov_b32 s6, s5",
    ]),
    // The vector instruction that exposes the register runs only on the trip before.
    ("scalar-forwarding", "gfx12-generic", &[
        ".Lloop:", "v_cmp_lt_f32 vcc_lo, v0, v1", "s_wait_alu 0xfffe", "+s_wait_alu 0xfffd",
        "v_cndmask_b32 v0, v1, v2, vcc_lo", "s_cbranch_scc1 .Lloop",
    ]),
    ("unfinished-load", "gfx1030", &[
        "global_load_dword v2, v[0:1], off", "global_load_dword v3, v[0:1], off",
        "global_store_dword v[0:1], v4, off", "-s_waitcnt vmcnt(2)", "+s_waitcnt vmcnt(1)",
        "v_mov_b32 v5, v2",
    ]),
    ("unfinished-load", "gfx942", &[
        "ds_read_b128 v[0:3], v4", "s_cbranch_scc1 .Ljoin", "ds_read_b32 v5, v4", ".Ljoin:",
        "-s_waitcnt lgkmcnt(1)", "+s_waitcnt lgkmcnt(0)", "v_mov_b32 v6, v3",
    ]),
    ("unfinished-load", "gfx803", &[
        "s_load_dword s4, s[0:1], 0", "s_load_dword s5, s[0:1], 4", "-s_waitcnt lgkmcnt(1)",
        "+s_waitcnt lgkmcnt(0)", "s_mov_b32 s6, s4",
    ]),
    ("unfinished-load", "gfx1101", &[
        "global_load_d16_hi_b16 v2, v[0:1], off", "+s_waitcnt vmcnt(0)", "v_mov_b16 v2.l, 0",
    ]),
    ("unfinished-load", "gfx1201", &[
        "global_load_b32 v2, v[0:1], off", "+s_wait_loadcnt_dscnt 0x3f",
        "global_load_b32 v2, v[4:5], off",
    ]),
    ("unreviewed-instruction", "gfx90a", &["-s_setpc_b64 s[0:1]"]),
    ("unreviewed-instruction", "gfx942", &["-v_cvt_f32_fp8 v0, v1", "+v_cvt_pk_f32_fp8 v[0:1], v2"]),
    ("unreviewed-instruction", "gfx950", &[
        "-v_cvt_scalef32_pk_fp8_f16 v0, v1, 1.0", "+v_cvt_scalef32_pk_f16_fp8 v0, v1, 1.0",
    ]),
    ("unreviewed-instruction", "gfx1201", &["-v_exp_f16 v0, v1", "+v_exp_f32 v0, v1"]),
    ("wave-of-64", "gfx1030", &["-.amdhsa_wavefront_size32 0"]),
    ("dot-select", "gfx1100", &[
        "-v_dot2_f32_f16 v0, v1, v2, v0 op_sel:[1,0,0]", "+v_dot2_f32_f16 v0, v1, v2, v0",
    ]),
];
