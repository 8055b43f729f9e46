//! What the options do to a tile of scores, which has a row per key and a lane per query.

use std::f64::consts::LOG2_E;

use super::arrange::transposed_square;
use super::exp::exp2_and_less_one;
use super::softmax::abreast;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::simd::Simd;
use crate::cpu::sizes::{BLOCK, KEYS_ABREAST, PerRow};

#[derive(Clone, Copy)]
pub struct Softcap {
    cap: f32,
    /// Takes a score to `2y` in powers of two, where `y` is the argument of tanh.
    factor: f32,
}

impl Softcap {
    pub fn new(scale: f32, cap: f32) -> Self {
        Self { cap, factor: (2.0 * LOG2_E * f64::from(scale) / f64::from(cap)) as f32 }
    }
}

pub struct Alibi {
    pub slopes: PerRow,
    /// Counted from the first row's, so that they are exact.
    pub positions: PerRow,
}

impl Alibi {
    pub const FLAT: Self = Self { slopes: [0.0; BLOCK], positions: [0.0; BLOCK] };
}

/// With `e = exp(-2|y|)`, `tanh |y| = (1 - e) / (1 + e)` and its slope is `4e / (1 + e)²`. Given
/// `e - 1` apart from `e`, neither cancels anywhere.
#[inline(always)]
pub fn cap<S: Simd>(
    simd: S,
    mut scores: ViewMut,
    Softcap { cap, factor }: Softcap,
    mut slopes: Option<ViewMut>,
) {
    let zero = simd.splat(0.0);
    for key in (0..scores.rows()).step_by(KEYS_ABREAST) {
        for column in (0..scores.columns()).step_by(S::LANES) {
            let x = abreast(simd, scores.view(), key, column);
            let mut exponents = x;
            for i in 0..KEYS_ABREAST {
                exponents[i] = simd.mul(magnitude(simd, x[i]), simd.splat(-factor));
            }
            let [e, e_less_one] = exp2_and_less_one(simd, exponents);
            for i in 0..KEYS_ABREAST {
                let sum = simd.add(e_less_one[i], simd.splat(2.0));
                let cap = simd.if_less(x[i], zero, simd.splat(cap), simd.splat(-cap));
                scores.store(simd, key + i, column, simd.mul(cap, simd.div(e_less_one[i], sum)));
                if let Some(slopes) = &mut slopes {
                    let slope = simd.div(simd.mul(e[i], simd.splat(4.0)), simd.mul(sum, sum));
                    slopes.store(simd, key + i, column, slope);
                }
            }
        }
    }
}

#[inline(always)]
pub fn add_alibi<S: Simd>(simd: S, mut scores: ViewMut, alibi: &Alibi, first_key: isize) {
    for column in (0..scores.columns()).step_by(S::LANES) {
        let slopes = simd.sub(simd.splat(0.0), simd.load(&alibi.slopes[column..]));
        let mut offsets =
            simd.sub(simd.load(&alibi.positions[column..]), simd.splat(first_key as f32));
        for key in 0..scores.rows() {
            let score = scores.load(simd, key, column);
            scores.store(simd, key, column, simd.mul_add(slopes, magnitude(simd, offsets), score));
            offsets = simd.sub(offsets, simd.splat(1.0));
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
pub fn add_bias<S: Simd>(simd: S, mut scores: ViewMut, bias: View) {
    if bias.rows() == 1 {
        for (key, &bias) in bias.row(0)[..scores.rows()].iter().enumerate() {
            for column in (0..scores.columns()).step_by(S::LANES) {
                add_or_hide(simd, &mut scores, key, column, simd.splat(bias));
            }
        }
        return;
    }
    for column in (0..bias.rows()).step_by(S::LANES) {
        for key in (0..bias.columns()).step_by(S::LANES) {
            let square = transposed_square(simd, bias, column, key);
            for i in 0..S::LANES {
                if key + i < scores.rows() {
                    add_or_hide(simd, &mut scores, key + i, column, square[i]);
                }
            }
        }
    }
}

/// In words as wide as a lane, which the compiler vectorises.
#[inline(always)]
pub fn hide_by_bits<S: Simd>(_: S, mut scores: ViewMut, bits: &[u64; BLOCK], first_bit: usize) {
    let halves = [0, u32::BITS].map(|shift| bits.map(|bits| (bits >> shift) as u32));
    for (row, bit) in (0..scores.rows()).zip(first_bit as u32..) {
        let (words, bit) = (&halves[(bit / u32::BITS) as usize], 1 << (bit % u32::BITS));
        for (score, word) in scores.row_mut(row).iter_mut().zip(words) {
            *score = if word & bit == 0 { f32::NEG_INFINITY } else { *score };
        }
    }
}

/// A bias of -inf hides any score, even inf or NaN.
#[inline(always)]
fn add_or_hide<S: Simd>(simd: S, scores: &mut ViewMut, key: usize, column: usize, bias: S::Vector) {
    let sum = simd.add(scores.load(simd, key, column), bias);
    scores.store(simd, key, column, simd.if_less(bias, simd.splat(f32::MIN), bias, sum));
}

#[inline(always)]
fn magnitude<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.max(simd.sub(simd.splat(0.0), x), x)
}

#[cfg(test)]
mod tests {
    use super::{Softcap, ViewMut};
    use crate::cpu::simd::portable::Portable;

    /// The capped score and the slope.
    fn capped(score: f32, cap: f32) -> [f32; 2] {
        let mut tiles = [[score; 16]; 2];
        let [scores, slopes] = tiles.each_mut().map(|tile| ViewMut::new(tile, 4, 4, 4));
        super::cap(Portable, scores, Softcap::new(1.0, cap), Some(slopes));
        tiles.map(|tile| tile[0])
    }

    #[test]
    fn the_softcap_and_its_slope_have_small_relative_errors() {
        for cap in [1.0, 50.0, 1e6] {
            for step in -40_000..=4_000 {
                let score =
                    cap * (step as f32 / 1000.0).exp2() * (step % 2 * 2 + 1_i32).signum() as f32;
                let (y, [got, slope]) = (f64::from(score) / f64::from(cap), capped(score, cap));
                let error = f64::from(got) / (f64::from(cap) * y.tanh()) - 1.0;
                assert!(error.abs() < 3.5e-7, "tanh {y} is off by {error:e}");
                let error = f64::from(slope) * y.cosh().powi(2) - 1.0;
                assert!(
                    error.abs() < 4e-7 * (1.0 + y.abs()),
                    "the slope at {y} is off by {error:e}"
                );
            }
        }
    }

    #[test]
    fn the_ends_of_the_softcap_are_exact() {
        let ends = [0.0, 1e4, f32::NEG_INFINITY].map(|score| capped(score, 30.0));
        assert_eq!(ends, [[0.0, 1.0], [30.0, 0.0], [-30.0, 0.0]]);
        assert!(capped(f32::NAN, 30.0)[0].is_nan());
    }
}
