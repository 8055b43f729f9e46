//! Moves values within and between matrices.

use super::format::Format;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::simd::{MAX_LANES, Simd};

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
pub fn transpose<S: Simd>(simd: S, from: View, mut to: ViewMut) {
    for row in (0..from.rows()).step_by(S::LANES) {
        for column in (0..from.columns()).step_by(S::LANES) {
            let square = transposed_square(simd, from, row, column);
            for i in 0..S::LANES {
                to.store(simd, column + i, row, square[i]);
            }
        }
    }
}

/// The columns of the `LANES` rows and columns from `(row, column)` on.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
pub fn transposed_square<S: Simd>(
    simd: S,
    from: View,
    row: usize,
    column: usize,
) -> [S::Vector; MAX_LANES] {
    let mut square = [simd.splat(0.0); MAX_LANES];
    for i in 0..S::LANES {
        square[i] = from.load(simd, row + i, column);
    }
    transposed(simd, square)
}

/// The columns of the first `LANES` vectors.
#[inline(always)]
pub fn transposed<S: Simd>(simd: S, mut square: [S::Vector; MAX_LANES]) -> [S::Vector; MAX_LANES] {
    // A perfect shuffle rotates the bits of an element's (row, lane) index by one.
    for _ in 0..S::LANES.ilog2() {
        let before = square;
        for i in 0..S::LANES / 2 {
            [square[2 * i], square[2 * i + 1]] =
                simd.interleave(before[i], before[i + S::LANES / 2]);
        }
    }
    square
}

#[inline(always)]
pub fn pack_rows<S: Simd, F: Format<S>>(simd: S, mut matrix: ViewMut) {
    for row in 0..matrix.rows() / 2 {
        for column in (0..matrix.columns()).step_by(S::LANES) {
            let first = matrix.load(simd, 2 * row, column);
            let second = matrix.load(simd, 2 * row + 1, column);
            let Some(pairs) = F::pair_lanes(simd, first, second) else { return };
            matrix.store(simd, row, column, pairs);
        }
    }
}

#[inline(always)]
pub fn pack_columns<S: Simd, F: Format<S>>(simd: S, mut matrix: ViewMut) {
    let last = matrix.columns() - S::LANES;
    for row in 0..matrix.rows() {
        for column in (0..matrix.columns()).step_by(2 * S::LANES) {
            let first = matrix.load(simd, row, column);
            // An odd last vector is packed twice; the second copy lies outside the operand.
            let second = matrix.load(simd, row, last.min(column + S::LANES));
            let Some(pairs) = F::pair_neighbours(simd, first, second) else { return };
            matrix.store(simd, row, column / 2, pairs);
        }
    }
}
