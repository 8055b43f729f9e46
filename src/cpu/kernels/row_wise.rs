//! Operations on whole rows.

use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::cpu::sizes::PerRow;

/// Down the columns, or the compiler would call `memset` for each short row.
#[inline(always)]
pub fn clear<S: Simd>(simd: S, mut matrix: ViewMut) {
    for column in (0..matrix.columns()).step_by(S::LANES) {
        for row in 0..matrix.rows() {
            matrix.store(simd, row, column, simd.splat(0.0));
        }
    }
}

#[inline(always)]
pub fn scale<S: Simd>(simd: S, mut matrix: ViewMut, factor: f32) {
    if factor == 1.0 {
        return;
    }
    for row in 0..matrix.rows() {
        for values in matrix.row_mut(row).chunks_exact_mut(S::LANES) {
            simd.store(values, simd.mul(simd.load(values), simd.splat(factor)));
        }
    }
}

#[inline(always)]
pub fn bounds<S: Simd>(_: S, matrix: View, bounds: &mut PerRow) {
    for (row, bound) in bounds[..matrix.rows()].iter_mut().enumerate() {
        // Magnitudes are ordered like their bits, with NaN above all.
        let mut largest = 0;
        for value in matrix.row(row) {
            largest = value.abs().to_bits().max(largest);
        }
        *bound = f32::from_bits(largest);
    }
}

#[inline(always)]
pub fn dots<S: Simd>(simd: S, a: View, b: View, dots: &mut PerRow) {
    for (row, dot) in dots[..a.rows()].iter_mut().enumerate() {
        let mut sums = simd.splat(0.0);
        for column in (0..a.columns()).step_by(S::LANES) {
            sums = simd.mul_add(a.load(simd, row, column), b.load(simd, row, column), sums);
        }
        let mut lanes = [0.0; MAX_LANES];
        simd.store(&mut lanes, sums);
        *dot = lanes[..S::LANES].iter().sum();
    }
}

#[inline(always)]
pub fn add_rows<S: Simd>(simd: S, mut sums: ViewMut, rows: View, factor: f32) {
    let rows_per_sum = rows.rows() / sums.rows();
    for sum in 0..sums.rows() {
        for column in (0..rows.columns()).step_by(S::LANES) {
            let mut part = simd.splat(0.0);
            for row in sum * rows_per_sum..(sum + 1) * rows_per_sum {
                part = simd.add(part, rows.load(simd, row, column));
            }
            let total = simd.mul_add(part, simd.splat(factor), sums.load(simd, sum, column));
            sums.store(simd, sum, column, total);
        }
    }
}
