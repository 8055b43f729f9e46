//! The kernels of a matrix unit, which takes over the products of an instruction set with pairs.
//!
//! It reads the same operands as the [vector product](super::product), with two differences. It
//! cannot transpose the left one, and it has no fp32 product.

use super::arrange::transposed;
use super::product::Update;
use crate::cpu::lookahead::Lookahead;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::simd::squares::{MatrixUnit, SQUARE, Squares};
use crate::cpu::simd::{PairSimd, Simd};

/// The rows and the columns of a register tile, and the values along the sum in one step.
pub const SIDE: usize = 2 * SQUARE;
/// The runs of a [`Lookahead`] whose fetch one step outlasts.
const PREFETCHES_PER_STEP: usize = 2;

pub trait MatrixKernels: Sync {
    fn name(&self) -> &'static str;

    /// Makes an operand for sums over its columns, with a multiple of [`SIDE`] rows and values,
    /// into its transpose.
    fn transpose_pairs(&self, from: View, to: ViewMut);
    /// Makes two operands for sums over the rows of `from`: its values rounded, in the top half of
    /// `to`, and what that left of them, in the bottom half. Together they keep 17 bits.
    fn split(&self, from: View, to: ViewMut);

    /// Updates `target` with `left` times the sum of `terms`, and advances `ahead` meanwhile.
    fn product(
        &self,
        target: ViewMut,
        update: Update,
        left: View,
        terms: &[View],
        ahead: &mut Lookahead,
    );
    /// As [`Kernels::spin`](super::Kernels::spin).
    fn spin(&self, steps: usize) -> usize;
    /// Spares this thread's context switches the unit's registers, until its next product.
    fn release(&self);
}

impl<U: MatrixUnit> MatrixKernels for U {
    fn name(&self) -> &'static str {
        U::NAME
    }

    fn transpose_pairs(&self, from: View, to: ViewMut) {
        self.simd().enter(
            #[inline(always)]
            || transpose_pairs(self.simd(), from, to),
        );
    }

    fn split(&self, from: View, to: ViewMut) {
        self.simd().enter(
            #[inline(always)]
            || split(self.simd(), from, to),
        );
    }

    fn product(
        &self,
        target: ViewMut,
        update: Update,
        left: View,
        terms: &[View],
        ahead: &mut Lookahead,
    ) {
        let (simd, squares) = (self.simd(), self.squares());
        simd.enter(
            #[inline(always)]
            || Product { simd, squares, target, update, left, terms, ahead }.compute(),
        );
    }

    fn spin(&self, steps: usize) -> usize {
        let mut squares = self.squares();
        (0..steps).for_each(|_| squares.spin());
        steps * 2 * SIDE.pow(3)
    }

    fn release(&self) {
        // SAFETY: squares live only inside the functions above, which do not call this one.
        unsafe { MatrixUnit::release(*self) }
    }
}

#[inline(always)]
fn transpose_pairs<S: PairSimd>(simd: S, from: View, mut to: ViewMut) {
    for row in (0..from.rows()).step_by(SIDE) {
        for column in (0..from.columns()).step_by(SQUARE) {
            for half in 0..2 {
                let mut square = [simd.splat(0.0); SQUARE];
                for (i, pairs) in square.iter_mut().enumerate() {
                    let first = from.load(simd, row + 2 * i, column);
                    let second = from.load(simd, row + 2 * i + 1, column);
                    *pairs = simd.interleave_halves(first, second)[half];
                }
                for (i, pairs) in transposed(simd, square).into_iter().enumerate() {
                    to.store(simd, 2 * column + half * SQUARE + i, row / 2, pairs);
                }
            }
        }
    }
}

#[inline(always)]
fn split<S: PairSimd>(simd: S, from: View, mut to: ViewMut) {
    let words = from.rows() / 2;
    for row in 0..words {
        for column in (0..from.columns()).step_by(S::LANES) {
            let first = from.load(simd, 2 * row, column);
            let second = from.load(simd, 2 * row + 1, column);
            let rounded = simd.round_lanes_to_pairs(first, second);
            let [low, high] = simd.widen_pairs(rounded);
            let rest = simd.round_lanes_to_pairs(simd.sub(first, low), simd.sub(second, high));
            to.store(simd, row, column, rounded);
            to.store(simd, words + row, column, rest);
        }
    }
}

struct Product<'a, 't, S, Q> {
    simd: S,
    squares: Q,
    target: ViewMut<'t>,
    update: Update<'a>,
    left: View<'a>,
    terms: &'a [View<'a>],
    ahead: &'a mut Lookahead,
}

/// Holds a register tile's sums, or one step of both its operands.
#[repr(align(64))]
struct Buffer([f32; SIDE * SIDE]);

impl<S: PairSimd, Q: Squares> Product<'_, '_, S, Q> {
    #[inline(always)]
    fn compute(mut self) {
        let [rows, columns] = self.target.shape();
        assert!(self.left.rows() == rows && columns.is_multiple_of(SQUARE));
        assert!(self.terms.iter().all(|right| right.shape() == [self.left.columns(), columns]));
        let buffer = &mut Buffer([0.0; _]);
        for row in (0..rows).step_by(SIDE) {
            for column in (0..columns).step_by(SIDE) {
                match (rows - row > SQUARE, columns - column > SQUARE) {
                    (true, true) => self.tile::<2, 2>(row, column, buffer),
                    (true, false) => self.tile::<2, 1>(row, column, buffer),
                    (false, true) => self.tile::<1, 2>(row, column, buffer),
                    (false, false) => self.tile::<1, 1>(row, column, buffer),
                }
            }
        }
    }

    /// Computes a register tile of `M` by `N` squares, whose last rows may lie beyond the target.
    #[inline(always)]
    fn tile<const M: usize, const N: usize>(
        &mut self,
        row: usize,
        column: usize,
        buffer: &mut Buffer,
    ) {
        let Self { simd, left, terms, .. } = *self;
        let ([height, width], depth) = ([M * SQUARE, N * SQUARE], left.columns());
        let rows = height.min(left.rows() - row);
        let whole = if rows == height { depth / SQUARE * SQUARE } else { 0 };
        if !matches!(self.update, Update::Overwrite) {
            // The old values come from the second-level cache, while the unit works.
            let first = self.target.block_at(row, column, [rows, width]);
            for line in (0..rows * N).map(|line| line / N * first.stride() + line % N * SQUARE) {
                simd.prefetch(first.as_ptr().wrapping_add(line).addr());
            }
        }
        self.squares.clear();
        for &right in terms {
            for word in (0..whole).step_by(SQUARE) {
                self.squares.multiply::<M, N>(
                    left.block_at(row, word, [height, SQUARE]),
                    right.block_at(word, column, [SQUARE, width]),
                );
                for _ in 0..PREFETCHES_PER_STEP {
                    self.ahead.advance_far(simd);
                }
            }
            // At the ends of a sequence or a window. The unit reads whole squares, so it gets
            // padded copies, and each sum has the same bits as it would in a whole one.
            for word in (whole..depth).step_by(SQUARE) {
                let words = SQUARE.min(depth - word);
                let (for_left, for_right) = buffer.0.split_at_mut(SIDE * SQUARE);
                self.squares.multiply::<M, N>(
                    padded(
                        simd,
                        left.block_at(row, word, [rows, words]),
                        [height, SQUARE],
                        for_left,
                    ),
                    padded(
                        simd,
                        right.block_at(word, column, [words, width]),
                        [SQUARE, width],
                        for_right,
                    ),
                );
            }
        }

        let target = self.target.block_mut(row..row + rows, column..column + width);
        if matches!(self.update, Update::Overwrite) && rows == height {
            return self.squares.store::<M, N>(target);
        }
        let mut sums = ViewMut::new(&mut buffer.0, height, width, width);
        self.squares.store::<M, N>(sums.view_mut());
        update::<S, N>(simd, target, self.update, column, sums.top(rows));
    }
}

/// `from` if it has this shape, and else a copy in `spare` that is padded with zeros.
#[inline(always)]
fn padded<'a, S: PairSimd>(
    simd: S,
    from: View<'a>,
    [rows, columns]: [usize; 2],
    spare: &'a mut [f32],
) -> View<'a> {
    if from.shape() == [rows, columns] {
        return from;
    }
    for (row, to) in spare.chunks_exact_mut(columns).take(rows).enumerate() {
        let from = if row < from.rows() { from.row(row) } else { &[] };
        for column in (0..columns).step_by(SQUARE) {
            simd.store(&mut to[column..], simd.load_or_zeros(&from[column.min(from.len())..]));
        }
    }
    View::new(spare, rows, columns, columns)
}

/// `target` is `N` vectors wide, and starts at `first_column` of the whole one.
#[inline(always)]
fn update<S: Simd, const N: usize>(
    simd: S,
    mut target: ViewMut,
    update: Update,
    first_column: usize,
    sums: View,
) {
    for column in (0..N * SQUARE).step_by(SQUARE) {
        match update {
            Update::Overwrite => {
                for row in 0..sums.rows() {
                    target.store(simd, row, column, sums.load(simd, row, column));
                }
            }
            Update::AddTimes(factor) => {
                for row in 0..sums.rows() {
                    let (sum, old) = (sums.load(simd, row, column), target.load(simd, row, column));
                    target.store(simd, row, column, simd.mul_add(sum, simd.splat(factor), old));
                }
            }
            Update::Rescale(factors) => {
                let factor = simd.load(&factors[first_column + column..]);
                for row in 0..sums.rows() {
                    let (sum, old) = (sums.load(simd, row, column), target.load(simd, row, column));
                    target.store(simd, row, column, simd.mul_add(old, factor, sum));
                }
            }
        }
    }
}
