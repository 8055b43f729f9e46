//! Seeded random tensors.

use std::f64::consts::TAU;

use ndarray::{Array, Array4, ShapeBuilder};

/// SplitMix64, written out so that a seed means the same numbers in every build.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// The sequence of `seed`.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A number from the standard normal distribution.
    pub fn normal(&mut self) -> f64 {
        (-2.0 * self.uniform().ln()).sqrt() * (TAU * self.uniform()).cos()
    }

    /// An array of standard normal numbers.
    pub fn normals<S: ShapeBuilder>(&mut self, shape: S) -> Array<f64, S::Dim> {
        Array::from_shape_simple_fn(shape, || self.normal())
    }

    /// A pattern of squares of this side along the last two axes. Half are hidden, and in a third of
    /// the others some keys are.
    pub fn blocks(&mut self, shape: [usize; 4], side: usize) -> Array4<bool> {
        let [sequences, heads, queries, keys] = shape;
        let squares = [sequences, heads, queries.div_ceil(side), keys.div_ceil(side)];
        let shares =
            Array4::from_shape_simple_fn(squares, || self.pick(&[0.0, 0.0, 0.0, 0.7, 1.0, 1.0]));
        Array4::from_shape_fn(shape, |(sequence, head, query, key)| {
            self.uniform() <= shares[[sequence, head, query / side, key / side]]
        })
    }

    /// One of `choices`, which must not be empty.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[(self.uniform() * choices.len() as f64).ceil() as usize - 1]
    }

    /// The numbers below `count`, shuffled.
    pub fn permutation(&mut self, count: usize) -> Vec<usize> {
        let mut keyed: Vec<_> = (0..count).map(|index| (self.uniform(), index)).collect();
        keyed.sort_by(|a, b| a.0.total_cmp(&b.0));
        keyed.into_iter().map(|(_, index)| index).collect()
    }

    /// A number in `(0, 1]`.
    pub fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^= bits >> 31;
        ((bits >> 11) + 1) as f64 / (1u64 << 53) as f64
    }
}
