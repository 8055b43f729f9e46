//! The vector exponential.

use crate::cpu::simd::Simd;

/// `2^x` on [-0.5, 0.5], highest power first: a minimax fit of the relative error.
#[expect(clippy::approx_constant, reason = "a fitted coefficient is near ln 2")]
const COEFFICIENTS: [f32; 6] = [0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0];
const EXPONENT_BIAS: f32 = 127.0;
/// Adding this rounds to an integer, and leaves it in the lowest bits as a biased exponent.
const ROUNDER: f32 = (3 << 22) as f32 + EXPONENT_BIAS;

/// `2^x` for `x` up to 127, within 2.5e-7. It is exactly 1 at 0, exactly 0 from -127 down to -inf,
/// and NaN for NaN.
///
/// Each step is taken for all `N` vectors before the next, since one vector's steps wait for each
/// other.
#[inline(always)]
pub fn exp2<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    let (mut rounded, mut fraction) = (x, x);
    for i in 0..N {
        let x = simd.max(simd.splat(-EXPONENT_BIAS), x[i]);
        rounded[i] = simd.add(x, simd.splat(ROUNDER));
        fraction[i] = simd.sub(x, simd.sub(rounded[i], simd.splat(ROUNDER)));
    }
    let mut power = [simd.splat(COEFFICIENTS[0]); N];
    for &coefficient in &COEFFICIENTS[1..] {
        for i in 0..N {
            power[i] = simd.mul_add(power[i], fraction[i], simd.splat(coefficient));
        }
    }
    for i in 0..N {
        power[i] = simd.mul(power[i], simd.shift_into_exponent(rounded[i]));
    }
    power
}

#[cfg(test)]
mod tests {
    use crate::cpu::simd::portable::Portable;

    fn exp2(x: f32) -> f32 {
        super::exp2(Portable, [[x; 4]])[0][0]
    }

    #[test]
    fn the_relative_error_is_within_its_bound() {
        for x in (-126_000..=127_000).map(|step| step as f32 / 1000.0) {
            let error = f64::from(exp2(x)) / f64::from(x).exp2() - 1.0;
            assert!(error.abs() < 2.5e-7, "2^{x} is off by {error:e}");
        }
    }

    #[test]
    fn the_ends_are_exact() {
        assert_eq!([0.0, -127.0, -1e30, f32::NEG_INFINITY].map(exp2), [1.0, 0.0, 0.0, 0.0]);
        assert!(exp2(f32::NAN).is_nan());
    }
}
