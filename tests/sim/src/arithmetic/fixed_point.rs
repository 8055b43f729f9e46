//! The parts of a fixed-point adder. Its *grid* is the exponent of the last bit that it keeps.

use super::Product;

/// The bits of a [`Term`] after the point. No adder keeps more.
const FRACTION_BITS: i32 = 26;
/// The exponent of a factor that is zero. Its products lie far below any other term.
const ZERO_EXPONENT: i32 = -420;
/// That of fp32's smallest normal number.
pub(super) const LEAST_EXPONENT: i32 = -126;

/// An element of A or B, with the exponent that its own format stores.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    /// With half of [`FRACTION_BITS`], which holds any format of up to 16 bits.
    pub significand: i32,
    pub exponent: i32,
}

impl Factor {
    #[inline(always)]
    pub fn new(value: f32, least_normal: f32) -> Self {
        let wide = Term::of_sum(value);
        let exponent = wide.exponent.max(Term::of_sum(least_normal).exponent);
        let significand = wide.floor(exponent - FRACTION_BITS / 2);
        Self { significand, exponent: if value == 0.0 { ZERO_EXPONENT } else { exponent } }
    }

    /// Chips do not normalise a product. Its significand is below 4, and far smaller than 1 if a
    /// factor is subnormal.
    #[inline(always)]
    pub fn times(self, other: Self) -> Term {
        let significand = self.significand * other.significand;
        Term { significand, exponent: self.exponent + other.exponent }
    }
}

/// A product or the running sum, on its way into an adder.
#[derive(Clone, Copy, Default)]
pub(super) struct Term {
    significand: i32,
    pub exponent: i32,
}

impl Term {
    /// Subnormals and zero have the [`LEAST_EXPONENT`].
    #[inline(always)]
    pub fn of_sum(sum: f32) -> Self {
        let bits = sum.abs().to_bits() as i32;
        // Of a normal number's exponent field, a 1 stays behind as the leading bit.
        let above_least = ((bits >> 23) - 1).max(0);
        let magnitude = (bits - (above_least << 23)) << (FRACTION_BITS - 23);
        let significand = if sum.is_sign_negative() { -magnitude } else { magnitude };
        Self { significand, exponent: LEAST_EXPONENT + above_least }
    }

    /// The whole units of `grid` in its magnitude.
    #[inline(always)]
    pub fn magnitude(self, grid: i32) -> i32 {
        shift_down(self.significand.abs(), grid - self.exponent + FRACTION_BITS)
    }

    /// In units of `grid`, cut toward zero, as in an adder of signs and magnitudes.
    #[inline(always)]
    pub fn truncate(self, grid: i32) -> i32 {
        let sign = self.significand >> 31;
        (self.magnitude(grid) ^ sign) - sign
    }

    /// In units of `grid`, cut toward minus infinity, as in an adder of two's complements.
    #[inline(always)]
    pub fn floor(self, grid: i32) -> i32 {
        shift_down(self.significand, grid - self.exponent + FRACTION_BITS)
    }
}

/// The largest exponent among the products.
#[inline(always)]
pub(super) fn top_exponent(products: &[Product]) -> i32 {
    let mut top = i32::MIN;
    for product in products {
        top = top.max(product.term.exponent);
    }
    top
}

/// The sum of the products in units of `grid`, to which `cut` brings each.
#[inline(always)]
pub(super) fn add(products: &[Product], grid: i32, cut: impl Fn(Term, i32) -> i32) -> i32 {
    let mut units = 0;
    for product in products {
        units += cut(product.term, grid);
    }
    units
}

/// Drops any number of low bits, toward minus infinity.
#[inline(always)]
pub(super) fn shift_down(units: i32, bits: i32) -> i32 {
    units >> bits.cast_unsigned().min(31)
}

/// Has `cut` keep so many bits of `total` below its leading one, or below fp32's smallest normal
/// number.
#[inline(always)]
pub(super) fn normalise(total: f64, bits: i32, cut: impl Fn(f64) -> f64) -> f64 {
    let leading = f64::from_bits(total.to_bits() & f64::INFINITY.to_bits());
    let leading = if leading > two_to(LEAST_EXPONENT) { leading } else { two_to(LEAST_EXPONENT) };
    let unit = leading * two_to(-bits);
    // Negating the exponent is much quicker than a division, and as exact.
    cut(total * f64::from_bits(2 * 1f64.to_bits() - unit.to_bits())) * unit
}

/// Within the range of f64, which holds every adder's total exactly.
#[inline(always)]
pub(super) const fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}
