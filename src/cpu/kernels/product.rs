//! The one matrix product behind both passes.
//!
//! A register tile of the target is a sum of outer products: words of the left operand are
//! broadcast, so it may be transposed for free, and rows of the right operand are loaded whole.

use std::hint::black_box;
use std::marker::PhantomData;

use super::format::Format;
use crate::cpu::lookahead::Lookahead;
use crate::cpu::matrix::{LINE_WORDS, View, ViewMut};
use crate::cpu::simd::Simd;

/// Steps along the depth that outlast the fetch of one run of a [`Lookahead`].
const STEPS_PER_PREFETCH: usize = 8;

/// The left operand of a product.
#[derive(Clone, Copy)]
pub enum Left<'a> {
    Plain(View<'a>),
    Transposed(View<'a>),
}

/// What becomes of the target's old values.
///
/// The product is summed from zero and added last, so the rounding error of a sum over many tiles
/// grows with the number of tiles, not of terms. A [long sum](crate::cpu::long_sum) bounds that too.
#[derive(Clone, Copy)]
pub enum Update<'a> {
    Overwrite,
    /// Adds the product times a factor.
    AddTimes(f32),
    /// Adds to the old values times a factor per column.
    Rescale(&'a [f32]),
}

/// Updates `target`, which has an even number of rows of whole vectors, with `left · right`.
#[inline(always)]
pub fn product<S: Simd, F: Format<S>>(
    simd: S,
    mut target: ViewMut,
    update: Update,
    left: Left,
    right: View,
    ahead: &mut Lookahead,
) {
    let (rows, columns, depth) = (target.rows(), target.columns(), right.rows());
    let (left, left_shape, left_strides) = match left {
        Left::Plain(m) => (m, [m.rows(), m.columns()], [m.stride(), 1]),
        Left::Transposed(m) => (m, [m.columns(), m.rows()], [1, m.stride()]),
    };
    assert!(left_shape == [rows, depth] && right.columns() == columns);
    assert!(rows.is_multiple_of(2) && columns.is_multiple_of(S::LANES));
    let product = Product::<S, F> {
        simd,
        target: target.as_mut_ptr(),
        target_stride: target.stride(),
        update,
        left: left.as_ptr(),
        left_strides,
        right: right.as_ptr(),
        right_stride: right.stride(),
        rows,
        depth,
        format: PhantomData,
    };

    let mut column = 0;
    while column < columns {
        // SAFETY: the shapes agree, and each arm takes no more vectors than are left.
        column += unsafe {
            match S::TILE_VECTORS.min((columns - column) / S::LANES) {
                4.. => product.panel::<4>(column, ahead),
                2.. => product.panel::<2>(column, ahead),
                _ => product.panel::<1>(column, ahead),
            }
        };
    }
}

/// Multiplies in registers only, and counts the instructions in `vectors`.
#[inline(always)]
pub fn spin<S: Simd, F: Format<S>>(simd: S, steps: usize, vectors: &mut usize) {
    /// Enough to hide the latency of two pipes, and few enough for sixteen registers.
    const SUMS: usize = 14;
    let (factor, mut sums) = black_box((simd.splat(0.0), [simd.splat(0.0); SUMS]));
    for _ in 0..steps {
        for sum in &mut sums {
            *sum = F::mul_add(simd, *sum, factor, *sum);
        }
    }
    black_box(sums);
    *vectors = steps * SUMS;
}

/// Three matrices whose shapes agree. Addresses keep bounds checks out of the inner loop.
struct Product<'a, S, F> {
    simd: S,
    target: *mut f32,
    target_stride: usize,
    update: Update<'a>,
    left: *const f32,
    /// Along the rows and along the depth.
    left_strides: [usize; 2],
    right: *const f32,
    right_stride: usize,
    rows: usize,
    depth: usize,
    format: PhantomData<F>,
}

impl<S: Simd, F: Format<S>> Product<'_, S, F> {
    /// Computes all rows of `VECTORS` vectors, whose part of the right operand stays in the
    /// first-level cache meanwhile. Returns the number of columns done.
    ///
    /// # Safety
    ///
    /// The vectors from `column` on must lie within the target.
    #[inline(always)]
    unsafe fn panel<const VECTORS: usize>(&self, column: usize, ahead: &mut Lookahead) -> usize {
        let mut row = 0;
        while row < self.rows {
            // SAFETY: an even number of rows is left, and each arm takes no more than that.
            row += unsafe {
                match self.rows - row {
                    2 => self.tile::<2, VECTORS>(row, column, ahead),
                    // Not 6 + 2: two rows have too few sums to hide the multiplier's latency.
                    4 | 8 => self.tile::<4, VECTORS>(row, column, ahead),
                    _ => self.tile::<6, VECTORS>(row, column, ahead),
                }
            };
        }
        VECTORS * S::LANES
    }

    /// Computes one register tile. Returns the number of rows done.
    ///
    /// # Safety
    ///
    /// The tile at `(row, column)` must lie within the target.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name registers")]
    unsafe fn tile<const ROWS: usize, const VECTORS: usize>(
        &self,
        row: usize,
        column: usize,
        ahead: &mut Lookahead,
    ) -> usize {
        let Self { simd, left_strides: [row_stride, depth_stride], .. } = *self;
        let target = self.target.wrapping_add(row * self.target_stride + column);
        for i in 0..ROWS {
            for line in 0..(VECTORS * S::LANES).div_ceil(LINE_WORDS) {
                simd.prefetch(
                    target.wrapping_add(i * self.target_stride + line * LINE_WORDS).addr(),
                );
            }
        }

        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        let mut left = self.left.wrapping_add(row * row_stride);
        let row_offsets: [usize; ROWS] = std::array::from_fn(|i| i * row_stride);
        let mut right = self.right.wrapping_add(column);
        for step in 0..self.depth {
            if step % STEPS_PER_PREFETCH == 0 {
                ahead.advance(simd);
            }
            // SAFETY: the right operand has `depth` rows, as wide as the target's.
            let b = unsafe { right.cast::<[S::Vector; VECTORS]>().read_unaligned() };
            for i in 0..ROWS {
                // SAFETY: the left operand has the target's rows, and `depth` columns.
                let a = simd.splat(unsafe { *left.wrapping_add(row_offsets[i]) });
                for j in 0..VECTORS {
                    sums[i][j] = F::mul_add(simd, a, b[j], sums[i][j]);
                }
            }
            left = left.wrapping_add(depth_stride);
            right = right.wrapping_add(self.right_stride);
        }

        let at = |i: usize, j| {
            target.wrapping_add(i * self.target_stride).cast::<S::Vector>().wrapping_add(j)
        };
        // SAFETY: only vectors of the tile are passed, and the target is borrowed mutably.
        let old = |i, j| unsafe { at(i, j).read_unaligned() };
        match self.update {
            Update::Overwrite => {}
            Update::AddTimes(factor) => {
                for i in 0..ROWS {
                    for j in 0..VECTORS {
                        sums[i][j] = simd.mul_add(sums[i][j], simd.splat(factor), old(i, j));
                    }
                }
            }
            Update::Rescale(factors) => {
                let factors = &factors[column..][..VECTORS * S::LANES];
                for j in 0..VECTORS {
                    let factor = simd.load(&factors[j * S::LANES..]);
                    for i in 0..ROWS {
                        sums[i][j] = simd.mul_add(old(i, j), factor, sums[i][j]);
                    }
                }
            }
        }
        for i in 0..ROWS {
            for j in 0..VECTORS {
                // SAFETY: as for `old`.
                unsafe { at(i, j).write_unaligned(sums[i][j]) };
            }
        }
        ROWS
    }
}
