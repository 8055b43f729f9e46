//! What a matrix unit adds to an instruction set: products of small squares.

use super::PairSimd;
use crate::cpu::matrix::{View, ViewMut};

/// The rows of a matrix unit's *squares*, and the words in each row.
pub const SQUARE: usize = 16;

/// A unit that multiplies squares of pairs. Holding a value proves that this process may use it.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub trait MatrixUnit: Copy + Send + Sync + 'static {
    /// Its vectors are the rows of squares.
    type Simd: PairSimd;
    type Squares: Squares;
    const NAME: &str;

    fn detect() -> Option<Self>;
    fn simd(self) -> Self::Simd;
    fn squares(self) -> Self::Squares;

    /// Tells the system that this thread's registers need no saving.
    ///
    /// # Safety
    ///
    /// The thread must hold no [`squares`](Self::squares).
    unsafe fn release(self);
}

/// A matrix unit's sums: `M` by `N` squares of fp32 values, at most 2 by 2.
pub trait Squares {
    fn clear(&mut self);
    /// Adds the product of a column of `M` squares with a row of `N`.
    fn multiply<const M: usize, const N: usize>(&mut self, left: View, right: View);
    fn store<const M: usize, const N: usize>(&mut self, to: ViewMut);
    /// The arithmetic of 2 by 2 products, without their loads.
    fn spin(&mut self);
}
