//! The softmax and its gradient, on tiles with a row per key and a lane per query.

use half::bf16;

use super::exp::exp2;
use super::format::Format;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::cpu::sizes::{BLOCK, KEYS_ABREAST, PerRow};

/// A block's softmax over the keys so far.
#[repr(align(64))]
pub struct RunningSoftmax {
    pub maximum: PerRow,
    /// Of the weights, each the exponential of a score less the maximum.
    pub sum: PerRow,
    /// Of the weights as they were packed. Dividing by it cancels any rounding that they share.
    pub packed_sum: PerRow,
    /// What the last step multiplied the earlier weights by.
    pub rescale: PerRow,
}

impl RunningSoftmax {
    pub const EMPTY: Self = Self {
        maximum: [f32::NEG_INFINITY; BLOCK],
        sum: [0.0; BLOCK],
        packed_sum: [0.0; BLOCK],
        rescale: [0.0; BLOCK],
    };

    /// Gives a row its first score, which has no value.
    pub fn set_sink(&mut self, row: usize, score: f32) {
        if score != f32::NEG_INFINITY {
            (self.maximum[row], self.sum[row], self.packed_sum[row]) = (score, 1.0, 1.0);
        }
    }
}

/// A block's finished softmax.
#[repr(align(64))]
pub struct SavedSoftmax {
    maximum: PerRow,
    reciprocal_sum: PerRow,
}

impl SavedSoftmax {
    /// Gives every score the probability 0.
    pub const EMPTY: Self = Self { maximum: [f32::INFINITY; BLOCK], reciprocal_sum: [0.0; BLOCK] };

    /// A row that saw no key is left as it is.
    pub fn set(&mut self, row: usize, maximum: f32, sum: f32) {
        if sum != 0.0 {
            (self.maximum[row], self.reciprocal_sum[row]) = (maximum, sum.recip());
        }
    }

    pub fn is_empty(&self, row: usize) -> bool {
        self.reciprocal_sum[row] == 0.0
    }

    /// The probability of one score, where `unit` takes scores to logits.
    pub fn probability(&self, row: usize, score: f32, unit: f32) -> f32 {
        ((score - self.maximum[row]) * unit).exp() * self.reciprocal_sum[row]
    }
}

/// Delta as the sum of two terms, which holds more bits than one fp32 value.
#[repr(align(64))]
pub struct DeltaTerms {
    pub from_output: PerRow,
    pub correction: PerRow,
}

impl DeltaTerms {
    pub const ZERO: Self = Self { from_output: [0.0; BLOCK], correction: [0.0; BLOCK] };
}

/// Subtracts before it scales, so that the largest score weighs exactly 1 however large it is.
#[inline(always)]
fn weights<S: Simd, const N: usize>(
    simd: S,
    mut scores: [S::Vector; N],
    maximum: S::Vector,
    factor: f32,
) -> [S::Vector; N] {
    for score in &mut scores {
        *score = simd.mul(simd.sub(*score, maximum), simd.splat(factor));
    }
    exp2(simd, scores)
}

/// The vectors at `column` of the keys from `first` on.
#[inline(always)]
pub fn abreast<S: Simd>(
    simd: S,
    tile: View,
    first: usize,
    column: usize,
) -> [S::Vector; KEYS_ABREAST] {
    let mut vectors = [simd.splat(0.0); KEYS_ABREAST];
    for (i, vector) in vectors.iter_mut().enumerate() {
        *vector = tile.load(simd, first + i, column);
    }
    vectors
}

#[inline(always)]
pub fn step<S: Simd, F: Format<S>>(
    simd: S,
    mut scores: ViewMut,
    factor: f32,
    softmax: &mut RunningSoftmax,
) {
    let pair_of_ones = simd.splat(bytemuck::cast([bf16::ONE; 2]));
    for column in (0..scores.columns()).step_by(S::LANES) {
        let old_maximum = simd.load(&softmax.maximum[column..]);
        let mut maximum = old_maximum;
        for key in (0..scores.rows()).step_by(KEYS_ABREAST) {
            let [a, b, c, d] = abreast(simd, scores.view(), key, column);
            maximum = simd.max(maximum, simd.max(simd.max(a, b), simd.max(c, d)));
        }
        simd.store(&mut softmax.maximum[column..], maximum);
        // A row that has seen no key must not compute -inf - -inf.
        let maximum = simd.max(simd.splat(f32::MIN), maximum);

        let (mut sum, mut packed_sum) = (simd.splat(0.0), simd.splat(0.0));
        for key in (0..scores.rows()).step_by(KEYS_ABREAST) {
            let [a, b, c, d] =
                weights(simd, abreast(simd, scores.view(), key, column), maximum, factor);
            sum = simd.add(sum, simd.add(simd.add(a, b), simd.add(c, d)));
            for (key, first, second) in [(key, a, b), (key + 2, c, d)] {
                if let Some(pairs) = F::pair_lanes(simd, first, second) {
                    packed_sum = F::mul_add(simd, pairs, pair_of_ones, packed_sum);
                    scores.store(simd, key / 2, column, pairs);
                } else {
                    packed_sum = sum;
                    scores.store(simd, key, column, first);
                    scores.store(simd, key + 1, column, second);
                }
            }
        }

        let [rescale] = weights(simd, [old_maximum], maximum, factor);
        simd.store(&mut softmax.rescale[column..], rescale);
        for (total, part) in [(&mut softmax.sum, sum), (&mut softmax.packed_sum, packed_sum)] {
            let total = &mut total[column..];
            simd.store(total, simd.mul_add(simd.load(total), rescale, part));
        }
    }
}

#[inline(always)]
pub fn probabilities<S: Simd>(
    simd: S,
    mut scores: ViewMut,
    factor: f32,
    softmax: &SavedSoftmax,
    dp: View,
    dots: &PerRow,
    correction: &mut [f64; BLOCK],
) {
    for column in (0..scores.columns()).step_by(S::LANES) {
        let maximum = simd.load(&softmax.maximum[column..]);
        let reciprocal_sum = simd.load(&softmax.reciprocal_sum[column..]);
        let dots = simd.load(&dots[column..]);
        let mut sum = simd.splat(0.0);
        for key in (0..scores.rows()).step_by(KEYS_ABREAST) {
            let weights = weights(simd, abreast(simd, scores.view(), key, column), maximum, factor);
            let dp = abreast(simd, dp, key, column);
            for i in 0..KEYS_ABREAST {
                let p = simd.mul(weights[i], reciprocal_sum);
                scores.store(simd, key + i, column, p);
                sum = simd.mul_add(p, simd.sub(dp[i], dots), sum);
            }
        }
        let mut lanes = [0.0; MAX_LANES];
        simd.store(&mut lanes, sum);
        for (correction, sum) in correction[column..][..S::LANES].iter_mut().zip(lanes) {
            *correction += f64::from(sum);
        }
    }
}

#[inline(always)]
pub fn score_gradients<S: Simd>(simd: S, mut dp: ViewMut, p: View, delta: &DeltaTerms) {
    for key in 0..dp.rows() {
        for column in (0..dp.columns()).step_by(S::LANES) {
            let centred =
                simd.sub(dp.load(simd, key, column), simd.load(&delta.from_output[column..]));
            let centred = simd.sub(centred, simd.load(&delta.correction[column..]));
            dp.store(simd, key, column, simd.mul(p.load(simd, key, column), centred));
        }
    }
}

#[inline(always)]
pub fn copy_weights<S: Simd>(simd: S, mut p: ViewMut, mut copy: ViewMut, holds_slopes: bool) {
    for key in 0..p.rows() {
        for column in (0..p.columns()).step_by(S::LANES) {
            let weights = p.load(simd, key, column);
            if holds_slopes {
                p.store(simd, key, column, simd.mul(weights, copy.load(simd, key, column)));
            }
            copy.store(simd, key, column, weights);
        }
    }
}
