//! The sums of `mma.sync` with fp32 results, after Xie et al. (arXiv 2511.10909).
//!
//! Each term is truncated as it enters the adder, and the total once more as it leaves. All of
//! those errors point toward zero, which is why a long sum shrinks.

use super::fixed_point::{Term, add, normalise, top_exponent, two_to};
use super::{Arithmetic, Product, if_non_finite};

/// `STEP` products a step, with `BITS` bits below the largest term's exponent.
pub(crate) struct TensorCore<const STEP: usize, const BITS: i32>;

/// Ada has the same.
pub(crate) const AMPERE: TensorCore<8, 24> = TensorCore;
/// Blackwell has the same.
pub(crate) const HOPPER: TensorCore<16, 25> = TensorCore;

impl<const STEP: usize, const BITS: i32> Arithmetic<STEP> for TensorCore<STEP, BITS> {
    #[inline(always)]
    fn step(products: &[Product; STEP], sum: f32) -> f32 {
        let term = Term::of_sum(sum);
        // A sum of zero has an exponent too, a little below those of fp32.
        let exponent = if sum == 0.0 { -108 - BITS } else { term.exponent };
        let grid = top_exponent(products).max(exponent) - BITS;
        let units = f64::from(add(products, grid, Term::truncate)) + f64::from(term.truncate(grid));
        normalise(units * two_to(grid), 23, f64::trunc) as f32
    }

    fn non_finite(products: &[Product; STEP], sum: f32) -> Option<f32> {
        let dot: f64 = products.iter().map(Product::exact).sum();
        if_non_finite(dot + f64::from(sum), 0x7fff_ffff)
    }
}
