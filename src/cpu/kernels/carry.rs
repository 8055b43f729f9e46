//! The arithmetic of a [long sum](crate::cpu::long_sum).
//!
//! It is in float64, which the compiler vectorises, and is rare enough for that not to matter.

use crate::cpu::matrix::ViewMut;
use crate::cpu::simd::Simd;

/// The factors on the totals, before the recent sums join them.
#[derive(Clone, Copy)]
pub enum Rescale<'a> {
    All(f64),
    PerColumn(&'a [f64]),
}

/// What weights are multiplied by when a softmax's maximum goes from `old` to `new`, where `factor`
/// takes scores to powers of two.
pub fn rescale_between(old: f32, new: f32, factor: f32) -> f64 {
    // Two maxima of -inf have no difference.
    if old == new { 1.0 } else { ((f64::from(old) - f64::from(new)) * f64::from(factor)).exp2() }
}

/// Moves as much of `recent` into `total · rescale` as fp32 holds, and leaves the rest.
#[inline(always)]
pub fn carry_one(total: &mut f32, rescale: f64, recent: &mut f32) {
    let exact = f64::from(*total) * rescale + f64::from(*recent);
    *total = exact as f32;
    // An infinite sum must stay infinite, and its rest would be NaN.
    *recent = if total.is_finite() { (exact - f64::from(*total)) as f32 } else { 0.0 };
}

#[inline(always)]
pub fn carry<S: Simd>(_: S, mut totals: ViewMut, rescale: Rescale, mut recent: ViewMut) {
    for row in 0..totals.rows() {
        let sums = totals.row_mut(row).iter_mut().zip(recent.row_mut(row));
        match rescale {
            Rescale::All(factor) => {
                for (total, recent) in sums {
                    carry_one(total, factor, recent);
                }
            }
            Rescale::PerColumn(factors) => {
                for ((total, recent), &factor) in sums.zip(factors) {
                    carry_one(total, factor, recent);
                }
            }
        }
    }
}
