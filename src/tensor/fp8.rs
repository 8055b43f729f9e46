//! The two 8-bit floats with four bits of exponent and three of mantissa.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::f16;

macro_rules! e4m3 {
    ($(#[$doc:meta])* $name:ident, is_fnuz: $is_fnuz:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The largest value.
            pub const MAX: Self = Self(if $is_fnuz { 0x7f } else { 0x7e });

            /// The number with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to nearest even. A finite value saturates, and an infinite one becomes NaN.
            pub fn from_f32(value: f32) -> Self {
                Self(Encoding::<$is_fnuz>::round(value))
            }

            /// Its exact value.
            #[inline]
            pub fn to_f32(self) -> f32 {
                self.to_small_f16().to_f32() * Self::SMALL_F16_UNIT
            }
        }

        impl Fp8 for $name {
            const SMALL_F16_UNIT: f32 = (1 << (15 - Encoding::<$is_fnuz>::BIAS)) as f32;
            const BF16_BYTES: [[u8; 128]; 2] = Encoding::<$is_fnuz>::BF16_BYTES;
            const NEGATIVE_ZERO_IS_NAN: bool = $is_fnuz;

            #[inline(always)]
            fn to_small_f16(self) -> f16 {
                Encoding::<$is_fnuz>::to_small_f16(self.0)
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl From<$name> for f64 {
            fn from(value: $name) -> Self {
                value.to_f32().into()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

e4m3! {
    /// fp8 in the OCP encoding, PyTorch's `float8_e4m3fn`: that of gfx950, gfx12 and NVIDIA.
    F8E4M3, is_fnuz: false
}
e4m3! {
    /// fp8 in gfx942's encoding, PyTorch's `float8_e4m3fnuz`. The same bits mean half as much as in
    /// [`F8E4M3`], and those of its -0 mean NaN.
    F8E4M3Fnuz, is_fnuz: true
}

/// The ways to fp32 and to bf16 that vector instructions can take.
#[cfg_attr(not(any(test, target_arch = "x86_64")), expect(dead_code))]
pub(crate) trait Fp8: Copy {
    const SMALL_F16_UNIT: f32;
    /// The low and the high byte of the bf16 that equals each code without a sign.
    const BF16_BYTES: [[u8; 128]; 2];
    const NEGATIVE_ZERO_IS_NAN: bool;

    /// The value over [`SMALL_F16_UNIT`](Self::SMALL_F16_UNIT), which only moves bits.
    fn to_small_f16(self) -> f16;
}

struct Encoding<const IS_FNUZ: bool>;

impl<const IS_FNUZ: bool> Encoding<IS_FNUZ> {
    const BIAS: i32 = if IS_FNUZ { 8 } else { 7 };
    const LARGEST: f32 = if IS_FNUZ { 240.0 } else { 448.0 };
    const NAN: u8 = if IS_FNUZ { 0x80 } else { 0x7f };
    const BF16_BYTES: [[u8; 128]; 2] = {
        let (mut bytes, mut code) = ([[0; 128]; 2], 0);
        while code < 128 {
            // In units of the smallest subnormal number.
            let units = if code < 8 { code } else { (8 + code % 8) << (code / 8 - 1) };
            let value = units as f32 / (1 << (Self::BIAS + 2)) as f32;
            let value = if code == Self::NAN as usize { f32::NAN } else { value };
            [_, _, bytes[0][code], bytes[1][code]] = value.to_le_bytes();
            code += 1;
        }
        bytes
    };

    fn round(value: f32) -> u8 {
        if !value.is_finite() {
            return Self::NAN;
        }
        let (magnitude, lowest) = (value.abs().min(Self::LARGEST), 1 - Self::BIAS);
        let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(lowest);
        let steps = magnitude * f32::from_bits(((127 + 3 - exponent) as u32) << 23);
        let code = ((exponent - lowest) * 8) as u8 + steps.round_ties_even() as u8;
        if value.is_sign_negative() && (code > 0 || !IS_FNUZ) { code | 0x80 } else { code }
    }

    #[inline(always)]
    fn to_small_f16(bits: u8) -> f16 {
        let moved = (i16::from(bits as i8) << 7) as u16 & 0xbf80;
        let is_nan = if IS_FNUZ { moved == 0x8000 } else { moved & 0x3f80 == 0x3f80 };
        f16::from_bits(if is_nan { f16::NAN.to_bits() } else { moved })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encodings_differ_as_their_standards_say() {
        let codes = [0x01, 0x08, 0x38, 0x7e, 0xc0];
        let ocp = codes.map(|bits| F8E4M3::from_bits(bits).to_f32());
        assert_eq!(ocp, [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -2.0]);
        assert_eq!(codes.map(|bits| 2.0 * F8E4M3Fnuz::from_bits(bits).to_f32()), ocp);
        assert!([0x7f, 0xff].iter().all(|&bits| F8E4M3::from_bits(bits).to_f32().is_nan()));
        assert!(F8E4M3Fnuz::from_bits(0x80).to_f32().is_nan());
        assert_eq!(F8E4M3Fnuz::from_bits(0xff).to_f32(), -240.0);
        assert_eq!([f32::from(F8E4M3::MAX), f32::from(F8E4M3Fnuz::MAX)], [448.0, 240.0]);
    }

    #[test]
    fn rounding_is_to_nearest_even_and_saturates() {
        for code in 0..0x7e {
            let [low, high] = [code, code + 1].map(|bits| F8E4M3::from_bits(bits).to_f32());
            let middle = low.midpoint(high);
            let expected = [code, code, code + code % 2, code + 1];
            let values = [low, middle.next_down(), middle, middle.next_up()];
            assert_eq!(values.map(|x| F8E4M3::from_f32(x).to_bits()), expected);
            assert_eq!(values.map(|x| F8E4M3Fnuz::from_f32(x / 2.0).to_bits()), expected);
        }
        let ends = [-1e9, -1e-9, f32::INFINITY, f32::NAN];
        assert_eq!(ends.map(|x| F8E4M3::from_f32(x).to_bits()), [0xfe, 0x80, 0x7f, 0x7f]);
        assert_eq!(ends.map(|x| F8E4M3Fnuz::from_f32(x).to_bits()), [0xff, 0, 0x80, 0x80]);
    }
}
