//! The formats of the elements of A and B in a matrix instruction.

use bytemuck::Pod;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

pub(crate) trait Format {
    type Bits: Pod;
    /// The smallest positive number that is not subnormal.
    const LEAST_NORMAL: f32;
    fn widen(bits: &[Self::Bits], to: &mut [f32]);
}

/// A matrix in fp32, which holds every format exactly.
pub(crate) fn widened<F: Format, const ROWS: usize, const COLUMNS: usize>(
    bits: &[[F::Bits; ROWS]; COLUMNS],
) -> [[f32; ROWS]; COLUMNS] {
    let mut values = [[0.0; _]; _];
    F::widen(bits.as_flattened(), values.as_flattened_mut());
    values
}

pub(crate) struct F16;
impl Format for F16 {
    type Bits = u16;
    const LEAST_NORMAL: f32 = half::f16::MIN_POSITIVE.to_f32_const();
    fn widen(bits: &[u16], to: &mut [f32]) {
        bits.reinterpret_cast::<half::f16>().convert_to_f32_slice(to);
    }
}

pub(crate) struct Bf16;
impl Format for Bf16 {
    type Bits = u16;
    const LEAST_NORMAL: f32 = f32::MIN_POSITIVE;
    fn widen(bits: &[u16], to: &mut [f32]) {
        to.iter_mut().zip(bits).for_each(|(to, &bits)| *to = f32::from_bits(u32::from(bits) << 16));
    }
}

pub(crate) struct F32;
impl Format for F32 {
    type Bits = f32;
    const LEAST_NORMAL: f32 = f32::MIN_POSITIVE;
    fn widen(bits: &[f32], to: &mut [f32]) {
        to.copy_from_slice(bits);
    }
}

/// e4m3, in the FNUZ or the OCP encoding.
pub(crate) struct Fp8<const IS_FNUZ: bool>;
impl<const IS_FNUZ: bool> Format for Fp8<IS_FNUZ> {
    type Bits = u8;
    const LEAST_NORMAL: f32 = if IS_FNUZ { 1.0 / 128.0 } else { 1.0 / 64.0 };
    fn widen(bits: &[u8], to: &mut [f32]) {
        for (to, &bits) in to.iter_mut().zip(bits) {
            let (exponent, mantissa) = (bits >> 3 & 15, u32::from(bits & 7));
            let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
            let magnitude = steps as f32 * (Self::LEAST_NORMAL / 8.0);
            let is_nan = if IS_FNUZ { bits == 0x80 } else { bits & 0x7f == 0x7f };
            *to = if is_nan { f32::NAN } else { magnitude.copysign(f32::from(bits as i8)) };
        }
    }
}
