//! The instructions that a whole wave executes together, as the makers' manuals define them.

use crate::arithmetic::{
    AMPERE, CDNA1_BF16, CDNA1_F16, Cdna2, Cdna3, Cdna3Fp8, FusedMultiplyAdd, HOPPER, RDNA4,
    RDNA4_FP8, Rdna3,
};
use crate::fault::{Result, fault};
use crate::format::{Bf16, F16, F32, Fp8};
use crate::matrix::{
    Mfma16x16x4, Mfma32x32x4, Mfma32x32x8, Mfma32x32x16, Mfma32x32x64, Wmma16x16x16, WmmaGfx12,
    WmmaGfx12Fp8, multiply,
};
use crate::{Chip, mma};

/// Mirrors `include/hooks.h`.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(dead_code, reason = "kernels construct these")]
pub(crate) enum Instruction {
    Uniform,
    Ballot,
    PermuteAcrossRows,
    Transpose,
    Mfma32x32x4Bf16,
    Mfma32x32x8F16,
    Mfma32x32x8Bf16,
    Mfma32x32x16F16,
    Mfma32x32x16Bf16,
    Wmma16x16x16F16,
    Wmma16x16x16Bf16,
    WmmaGfx12F16,
    WmmaGfx12Bf16,
    Mfma16x16x4F32,
    FromQuad,
    ShuffleXor,
    TransposeMatrices,
    Mma16x8x16F16,
    Mma16x8x16Bf16,
    Mfma32x32x16Fp8,
    Mfma32x32x64Fp8,
    WmmaGfx12Fp8,
    /// Only its descriptors, on which a whole warpgroup must agree. `Mma16x8x16` does its sums.
    Wgmma,
}

/// One lane's operands. The result replaces `c`.
#[repr(C)]
pub(crate) struct Registers {
    pub a: [u32; 8],
    pub b: [u32; 8],
    pub c: [u32; 16],
}

pub(crate) type Wave<'a, 'b> = &'a mut [&'b mut Registers];

pub(crate) fn execute(instruction: Instruction, chip: &Chip, wave: Wave) -> Result<()> {
    let (is_cdna2, is_ampere_or_ada) = (chip.flushes_subnormals, chip.capability < 90);
    match instruction {
        Instruction::Uniform | Instruction::Wgmma => uniform(wave)?,
        Instruction::Ballot => ballot(wave),
        Instruction::PermuteAcrossRows => permute_across_rows(wave),
        Instruction::Transpose => transpose(wave),
        Instruction::FromQuad => from_quad(wave)?,
        Instruction::ShuffleXor => shuffle_xor(wave),
        Instruction::TransposeMatrices => mma::transpose_matrices(wave),

        Instruction::Mfma16x16x4F32 => multiply(Mfma16x16x4, F32, FusedMultiplyAdd, wave)?,
        Instruction::Mfma32x32x4Bf16 => multiply(Mfma32x32x4, Bf16, CDNA1_BF16, wave)?,
        Instruction::Mfma32x32x8F16 if chip.arch == "gfx908" => {
            multiply(Mfma32x32x8, F16, CDNA1_F16, wave)?
        }
        Instruction::Mfma32x32x8F16 if is_cdna2 => multiply(Mfma32x32x8, F16, Cdna2, wave)?,
        Instruction::Mfma32x32x8Bf16 if is_cdna2 => multiply(Mfma32x32x8, Bf16, Cdna2, wave)?,
        Instruction::Mfma32x32x8F16 => multiply(Mfma32x32x8, F16, Cdna3, wave)?,
        Instruction::Mfma32x32x8Bf16 => multiply(Mfma32x32x8, Bf16, Cdna3, wave)?,
        Instruction::Mfma32x32x16Fp8 if chip.fp8_is_fnuz => {
            multiply(Mfma32x32x16, Fp8::<true>, Cdna3Fp8, wave)?
        }

        // No measurement of gfx950 is published, so it takes the steps of gfx942.
        Instruction::Mfma32x32x16F16 => multiply(Mfma32x32x16, F16, Cdna3, wave)?,
        Instruction::Mfma32x32x16Bf16 => multiply(Mfma32x32x16, Bf16, Cdna3, wave)?,
        Instruction::Mfma32x32x16Fp8 => multiply(Mfma32x32x16, Fp8::<false>, Cdna3Fp8, wave)?,
        Instruction::Mfma32x32x64Fp8 => multiply(Mfma32x32x64, Fp8::<false>, Cdna3Fp8, wave)?,

        Instruction::Wmma16x16x16F16 => multiply(Wmma16x16x16, F16, Rdna3, wave)?,
        Instruction::Wmma16x16x16Bf16 => multiply(Wmma16x16x16, Bf16, Rdna3, wave)?,
        Instruction::WmmaGfx12F16 => multiply(WmmaGfx12, F16, RDNA4, wave)?,
        Instruction::WmmaGfx12Bf16 => multiply(WmmaGfx12, Bf16, RDNA4, wave)?,
        Instruction::WmmaGfx12Fp8 => multiply(WmmaGfx12Fp8, Fp8::<false>, RDNA4_FP8, wave)?,

        Instruction::Mma16x8x16F16 if is_ampere_or_ada => mma::multiply(F16, AMPERE, wave),
        Instruction::Mma16x8x16Bf16 if is_ampere_or_ada => mma::multiply(Bf16, AMPERE, wave),
        Instruction::Mma16x8x16F16 => mma::multiply(F16, HOPPER, wave),
        Instruction::Mma16x8x16Bf16 => mma::multiply(Bf16, HOPPER, wave),
    }
    Ok(())
}

/// `v_readfirstlane_b32`, for four dwords on which the lanes claim to agree.
fn uniform(wave: Wave) -> Result<()> {
    if let Some(lane) = wave.iter().position(|lane| lane.a[..4] != wave[0].a[..4]) {
        return Err(fault!(DivergentWave, "lanes 0 and {lane} differ in a scalar value"));
    }
    wave.iter_mut().for_each(|lane| lane.c[0] = lane.a[0]);
    Ok(())
}

fn ballot(wave: Wave) {
    let votes = wave.iter().rev().fold(0, |votes, lane| votes << 1 | u64::from(lane.a[0] != 0));
    for lane in wave {
        [lane.c[0], lane.c[1]] = [votes as u32, (votes >> 32) as u32];
    }
}

/// `shfl.sync.bfly`, or `ds_bpermute_b32` to the same end: `b` is the mask.
fn shuffle_xor(wave: Wave) {
    for lane in 0..wave.len() {
        wave[lane].c[0] = wave[(lane ^ wave[lane].b[0] as usize) % wave.len()].a[0];
    }
}

/// Four dwords from lane number `b` of each four. On RDNA that number is a scalar.
fn from_quad(wave: Wave) -> Result<()> {
    let source = wave[0].b[0] as usize;
    if let Some(lane) = wave.iter().position(|lane| lane.b[0] as usize != source) {
        return Err(fault!(DivergentWave, "lanes 0 and {lane} name different lanes of a quad"));
    }
    for quad in wave.chunks_exact_mut(4) {
        let words = quad[source].a;
        quad.iter_mut().for_each(|lane| lane.c[..4].copy_from_slice(&words[..4]));
    }
    Ok(())
}

/// `v_permlanex16_b32`: `b` holds 16 selectors of four bits, into the other row of 16 lanes.
fn permute_across_rows(wave: Wave) {
    for lane in 0..wave.len() {
        let selector = wave[lane].b[lane % 16 / 8] >> (lane % 8 * 4) & 15;
        wave[lane].c[0] = wave[((lane / 16) ^ 1) * 16 + selector as usize].a[0];
    }
}

/// The exchange in `ds_read_b64_tr_b16`, given what each lane addressed.
fn transpose(wave: Wave) {
    for lane in 0..wave.len() {
        let elements: [u16; 4] = std::array::from_fn(|element| {
            let source = &wave[16 * (lane / 16) + 4 * element + lane % 16 / 4];
            bytemuck::cast_slice::<u32, u16>(&source.a)[lane % 4]
        });
        wave[lane].c[..2].copy_from_slice(&bytemuck::cast::<_, [u32; 2]>(elements));
    }
}
