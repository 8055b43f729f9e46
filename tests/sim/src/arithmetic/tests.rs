//! Sums that tell each chip's arithmetic from IEEE's and from the other chips'. Every expected value
//! follows by hand from the rule that its test names.

use half::f16;

use super::*;
use crate::Chip;
use crate::format::{Bf16, F16, F32, Format, Fp8};
use crate::instructions::{Instruction, Registers, execute};

const INFINITY: f32 = f32::INFINITY;

fn two_to(exponent: i32) -> f32 {
    fixed_point::two_to(exponent) as f32
}

/// The bits of `sum` plus these products, which zeros fill up to 16.
fn dot<F: Format, const STEP: usize>(
    arithmetic: impl Arithmetic<STEP>,
    _: F,
    products: &[(f32, f32)],
    sum: f32,
) -> u32 {
    let (mut a, mut b) = ([[0.0]; 16], [[0.0; 16]]);
    for (k, &factors) in products.iter().enumerate() {
        (a[k][0], b[0][k]) = factors;
    }
    multiply_add(arithmetic, F::LEAST_NORMAL, &a, &b, &[[sum]])[0][0].to_bits()
}

/// Asserts the bits of a sum of products, or of terms that are each multiplied by 1.
macro_rules! assert_sum {
    ($arithmetic:expr, $format:expr, terms $terms:expr, $sum:expr => $expected:expr) => {
        assert_sum!($arithmetic, $format, $terms.map(|term: f32| (term, 1.0)), $sum => $expected)
    };
    ($arithmetic:expr, $format:expr, $products:expr, $sum:expr => $expected:expr) => {
        let (got, expected) = (dot($arithmetic, $format, &$products, $sum), f32::to_bits($expected));
        assert!(got == expected, "{got:#010x} is not {expected:#010x}");
    };
}

#[test]
fn each_chip_has_its_own_arithmetic() {
    let in_every_element = |x: f32| [u32::from(f16::from_f32(x).to_bits()) * 0x1_0001; 8];
    // Each product is 11/32 of the last bit of the sum, which is 1.
    let (a, b) = (in_every_element(1.375 * two_to(-12)), in_every_element(two_to(-13)));
    for (arch, instruction, last_bits) in [
        ("gfx90a", Instruction::Mfma32x32x8F16, 2),
        ("gfx942", Instruction::Mfma32x32x8F16, 3),
        ("gfx950", Instruction::Mfma32x32x16F16, 6),
        ("gfx1101", Instruction::Wmma16x16x16F16, 0),
        ("gfx1201", Instruction::WmmaGfx12F16, 4),
        ("sm_80", Instruction::Mma16x8x16F16, 0),
        ("sm_89", Instruction::Mma16x8x16F16, 0),
        ("sm_90", Instruction::Mma16x8x16F16, 4),
    ] {
        let chip = Chip::new(arch).unwrap();
        let lane = |_| Registers { a, b, c: [1f32.to_bits(); 16] };
        let mut lanes: Vec<_> = (0..chip.wave_size).map(lane).collect();
        execute(instruction, &chip, &mut lanes.iter_mut().collect::<Vec<_>>()).unwrap();
        assert_eq!(lanes[0].c[0] - 1f32.to_bits(), last_bits, "{arch}");
    }
}

#[test]
fn cdna_1_rounds_once_a_step_and_keeps_subnormals() {
    let (tie, nudge) = (two_to(-24), two_to(-50));
    assert_sum!(CDNA1_BF16, Bf16, terms [tie, nudge], 1.0 => 1.0 + two_to(-23));
    assert_sum!(CDNA1_BF16, Bf16, terms [tie, 0.0, nudge], 1.0 => 1.0);
    assert_sum!(CDNA1_F16, F16, [(tie, 1.0), (0.0, 0.0), (0.0, 0.0), (tie, tie)], 1.0 => 1.0 + two_to(-23));
    assert_sum!(CDNA1_F16, F16, terms [two_to(-24)], 0.0 => two_to(-24));
}

#[test]
fn nvidia_truncates_each_term_to_24_or_25_bits() {
    assert_sum!(AMPERE, Bf16, terms [two_to(-24); 8], 1.0 => 1.0 + two_to(-21));
    assert_sum!(AMPERE, Bf16, terms [two_to(-25); 8], 1.0 => 1.0);
    assert_sum!(AMPERE, Bf16, terms [-two_to(-25); 8], 1.0 => 1.0);
    assert_sum!(HOPPER, Bf16, terms [two_to(-25); 8], 1.0 => 1.0 + two_to(-22));
    assert_sum!(HOPPER, Bf16, terms [two_to(-26); 16], 1.0 => 1.0);
}

#[test]
fn nvidia_truncates_the_total_after_8_or_16_products() {
    let mut terms = [0.0; 9];
    (terms[0], terms[8]) = (3.0 * two_to(-24), two_to(-24));
    assert_sum!(AMPERE, Bf16, terms terms, 1.0 => 1.0 + two_to(-23));
    assert_sum!(AMPERE, Bf16, terms terms.map(|x| -x), -1.0 => -1.0 - two_to(-23));
    assert_sum!(HOPPER, Bf16, terms terms, 1.0 => 1.0 + two_to(-22));
}

#[test]
fn products_are_aligned_without_being_normalised() {
    // 1.5 × 1.5 has the exponent 0, and 2.25 × 1 the exponent 1.
    let small = (two_to(-24), 1.0);
    assert_sum!(AMPERE, F16, [(1.5, 1.5), (-1.5, 1.5), small], 0.0 => two_to(-24));
    assert_sum!(AMPERE, F16, [(2.25, 1.0), (-1.5, 1.5), small], 0.0 => 0.0);
    // In fp16, 2^-24 is subnormal and has the exponent -14.
    assert_sum!(AMPERE, F16, [small], two_to(-40) => two_to(-24));
    assert_sum!(AMPERE, Bf16, [small], two_to(-40) => two_to(-24) + two_to(-40));
}

#[test]
fn nvidia_aligns_to_a_sum_of_zero() {
    let products = |exponent| [(two_to(-80), two_to(exponent + 80)); 16];
    assert_sum!(HOPPER, Bf16, products(-153), 0.0 => two_to(-149));
    assert_sum!(HOPPER, Bf16, products(-153), two_to(-149) => two_to(-149));
}

#[test]
fn cdna2_rounds_a_tree_over_four_products() {
    let half = two_to(-24);
    assert_sum!(Cdna2, Bf16, terms [1.0, 0.0, half, half], 0.0 => 1.0 + two_to(-23));
    assert_sum!(Cdna2, Bf16, terms [1.0, half, half, 0.0], 0.0 => 1.0);
    assert_sum!(Cdna2, Bf16, terms [half, 0.0, 0.0, half], 1.0 => 1.0 + two_to(-23));
    assert_sum!(Cdna2, Bf16, terms [half, 0.0, 0.0, 0.0, half], 1.0 => 1.0);
}

#[test]
fn subnormals_count_except_on_cdna2_and_rdna3() {
    let (in_fp16, in_bf16) = ([(two_to(-15), 1.0)], [(two_to(-127), two_to(100))]);
    assert_sum!(Cdna2, F16, in_fp16, 0.0 => 0.0);
    assert_sum!(Cdna3, F16, in_fp16, 0.0 => two_to(-15));
    assert_sum!(Rdna3, F16, in_fp16, 0.0 => two_to(-15));
    assert_sum!(Cdna2, Bf16, in_bf16, 0.0 => 0.0);
    assert_sum!(Rdna3, Bf16, in_bf16, 0.0 => 0.0);
    assert_sum!(RDNA4, Bf16, in_bf16, 0.0 => two_to(-27));

    let in_fp32 = [(two_to(-64), two_to(-64))];
    assert_sum!(Cdna2, Bf16, in_fp32, 0.0 => 0.0);
    assert_sum!(Rdna3, Bf16, in_fp32, 0.0 => 0.0);
    assert_sum!(Cdna3, Bf16, in_fp32, 0.0 => two_to(-128));
    assert_sum!(RDNA4, Bf16, in_fp32, 0.0 => two_to(-128));
    assert_sum!(AMPERE, Bf16, in_fp32, 0.0 => two_to(-128));
}

#[test]
fn cdna3_adds_the_products_before_they_meet_the_sum() {
    assert_sum!(Cdna3, Bf16, terms [two_to(-26); 8], 1.0 => 1.0 + two_to(-23));
    // A small product is truncated, but a small sum is rounded down.
    assert_sum!(Cdna3, Bf16, terms [1.0, -two_to(-30)], 0.0 => 1.0);
    assert_sum!(Cdna3, Bf16, terms [1.0], -two_to(-30) => 1.0 - two_to(-24));
}

#[test]
fn cdna3_keeps_31_bits_of_the_total_to_break_a_tie() {
    assert_sum!(Cdna3, Bf16, terms [two_to(-24), two_to(-31)], 1.0 => 1.0 + two_to(-23));
    assert_sum!(Cdna3, Bf16, terms [two_to(-24), two_to(-32)], 1.0 => 1.0);
    assert_sum!(Cdna3, Bf16, terms [-two_to(-25), -two_to(-40)], 1.0 => 1.0 - two_to(-24));
}

#[test]
fn cdna3_adds_even_and_odd_fp8_products_apart() {
    let (large, small, zero) = ((64.0, 64.0), (-two_to(-7), two_to(-7)), (0.0, 0.0));
    assert_sum!(Cdna3Fp8, Fp8::<true>, [large, zero, small], 0.0 => 4096.0);
    assert_sum!(Cdna3Fp8, Fp8::<true>, [large, small], 0.0 => 4096.0 - two_to(-12));
    assert_sum!(Cdna3Fp8, Fp8::<true>, [large], -two_to(-13) => 4096.0 - two_to(-12));
    assert_sum!(Cdna3Fp8, Fp8::<true>, [large], -two_to(-14) => 4096.0);
}

#[test]
fn fp32_is_a_chain_of_fused_multiply_adds() {
    let factor = 1.0 + two_to(-23);
    let square = [(factor, factor)];
    assert_sum!(FusedMultiplyAdd, F32, square, -1.0 - two_to(-22) => two_to(-46));
    assert_sum!(FusedMultiplyAdd, F32, terms [two_to(-24); 2], 1.0 => 1.0);
}

#[test]
fn rdna3_counts_a_product_of_the_other_sign_one_unit_too_much() {
    // The unit is 2^-24 here, and each of these is exact on any other chip.
    assert_sum!(Rdna3, F16, terms [-1.0], 1.5 => 0.5 - two_to(-24));
    assert_sum!(Rdna3, F16, terms [-1.0, 1.0], 0.5 => 0.5 - two_to(-24));
    assert_sum!(Rdna3, F16, terms [1.0, 0.0], 0.5 => 1.5);
    assert_sum!(RDNA4, F16, terms [-1.0], 1.5 => 0.5);
}

#[test]
fn rdna3_counts_the_sign_of_a_zero_product() {
    assert_sum!(Rdna3, F16, terms [-1.0, -0.0], 1.5 => 0.5 - two_to(-23));
}

#[test]
fn rdna4_rounds_every_term_down() {
    let tiny = two_to(-40);
    assert_sum!(RDNA4, Bf16, terms [1.0, -tiny], 0.0 => 1.0 - two_to(-24));
    assert_sum!(RDNA4, Bf16, terms [-1.0, tiny], 0.0 => -1.0);
    // Only a sum that is wholly below the grid is spared.
    assert_sum!(RDNA4, Bf16, terms [1.0], -tiny => 1.0);
    assert_sum!(RDNA4, Bf16, terms [1.0], -1.5 * two_to(-24) => 1.0 - two_to(-23));
}

#[test]
fn rdna4_adds_products_in_pairs_and_fp8_in_fours() {
    let (large, small, zero) = ((64.0, 64.0), (-two_to(-7), two_to(-7)), (0.0, 0.0));
    let products = [large, zero, small, small];
    assert_sum!(RDNA4, F16, products, 0.0 => 4096.0 - two_to(-12));
    assert_sum!(RDNA4_FP8, Fp8::<false>, products, 0.0 => 4096.0 - two_to(-11));
}

#[test]
fn only_cdna_overflows_in_a_product() {
    let huge = two_to(64);
    let cancelling = [(huge, huge), (-huge, huge)];
    assert_sum!(Cdna2, Bf16, cancelling, 0.0 => f32::from_bits(0xffc0_0000));
    assert_sum!(Cdna3, Bf16, cancelling, 0.0 => f32::from_bits(0xffc0_0000));
    assert_sum!(AMPERE, Bf16, cancelling, 0.0 => 0.0);
    assert_sum!(RDNA4, Bf16, cancelling, 0.0 => 0.0);
    assert_sum!(AMPERE, Bf16, [(huge, huge)], 0.0 => INFINITY);
    assert_sum!(Rdna3, Bf16, [(-huge, huge)], 0.0 => -INFINITY);
}

#[test]
fn a_nan_has_the_bits_of_the_chip() {
    let (nan, payload) = (f32::from_bits, f32::from_bits(0x7f80_1234));
    assert_sum!(AMPERE, F16, [(INFINITY, 0.0)], 1.0 => nan(0x7fff_ffff));
    assert_sum!(Cdna3, F16, [(1.0, 1.0)], payload => nan(0xffc0_0000));
    assert_sum!(Rdna3, F16, [(f32::NAN, 1.0)], payload => nan(0xffc0_0a3d));
    assert_sum!(RDNA4, F16, [(INFINITY, 0.0)], payload => nan(0xffc0_0000));
    assert_sum!(RDNA4, F16, [(1.0, 1.0)], payload => nan(0x7fc0_1234));
}
