//! Row-major views of scratch memory.
//!
//! Scratch is made of 32-bit *words*, typed `f32`. A word holds an fp32 value or a pair of bf16.

use std::ops::{Deref, Range};

use super::lookahead::{LINE_BYTES, Region};
use super::simd::Simd;

/// The words in a cache line.
pub const LINE_WORDS: usize = LINE_BYTES / size_of::<f32>();

/// A row stride for `columns` words. An odd number of cache lines spreads a column over all the
/// sets of a cache, where a power of two would crowd it into a few.
pub fn spread_stride(columns: usize) -> usize {
    columns.next_multiple_of(LINE_WORDS) | LINE_WORDS
}

/// Every row lies within `words`, which vector accesses rely on.
#[derive(Clone, Copy)]
pub struct Matrix<Words> {
    words: Words,
    rows: usize,
    columns: usize,
    stride: usize,
}

pub type View<'a> = Matrix<&'a [f32]>;
pub type ViewMut<'a> = Matrix<&'a mut [f32]>;

impl<Words: Deref<Target = [f32]>> Matrix<Words> {
    #[inline]
    pub fn new(words: Words, rows: usize, columns: usize, stride: usize) -> Self {
        assert!(columns <= stride && (rows == 0 || (rows - 1) * stride + columns <= words.len()));
        Self { words, rows, columns, stride }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn as_ptr(&self) -> *const f32 {
        self.words.as_ptr()
    }

    pub fn region(&self) -> Region {
        Region::contiguous(self.as_ptr().addr(), self.rows * self.stride * size_of::<f32>())
    }

    pub fn view(&self) -> View<'_> {
        Matrix { words: &self.words, rows: self.rows, columns: self.columns, stride: self.stride }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.words[row * self.stride..][..self.columns]
    }

    /// The vector that starts at `(row, column)`.
    #[inline(always)]
    pub fn load<S: Simd>(&self, simd: S, row: usize, column: usize) -> S::Vector {
        // SAFETY: the vector lies within a row, and so within `words`.
        simd.load(unsafe { self.words.get_unchecked(self.vector_at::<S>(row, column)) })
    }

    #[inline]
    pub fn block(&self, rows: Range<usize>, columns: Range<usize>) -> View<'_> {
        let start = self.start_of(&rows, &columns);
        Matrix::new(&self.words[start..], rows.len(), columns.len(), self.stride)
    }

    /// The block of this shape at `(row, column)`, with fewer checks than [`block`](Self::block).
    #[inline(always)]
    pub fn block_at(&self, row: usize, column: usize, [rows, columns]: [usize; 2]) -> View<'_> {
        assert!(row < self.rows && rows <= self.rows - row);
        assert!(column < self.columns && columns <= self.columns - column);
        // SAFETY: the block starts within a row, and so within `words`, where its rows lie too.
        let words = unsafe { self.words.get_unchecked(row * self.stride + column..) };
        Matrix { words, rows, columns, stride: self.stride }
    }

    /// The first `rows` rows.
    #[inline]
    pub fn top(&self, rows: usize) -> View<'_> {
        self.block(0..rows, 0..self.columns)
    }

    /// These checks repeat the bounds of the kernels' loops, so the compiler can drop them.
    #[inline(always)]
    fn vector_at<S: Simd>(&self, row: usize, column: usize) -> Range<usize> {
        assert!(row < self.rows && column < self.columns && S::LANES <= self.columns - column);
        let start = row * self.stride + column;
        start..start + S::LANES
    }

    #[inline]
    fn start_of(&self, rows: &Range<usize>, columns: &Range<usize>) -> usize {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        (rows.start * self.stride + columns.start).min(self.words.len())
    }
}

impl ViewMut<'_> {
    pub fn as_mut_ptr(&mut self) -> *mut f32 {
        self.words.as_mut_ptr()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        Matrix { words: self.words, rows: self.rows, columns: self.columns, stride: self.stride }
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.words[row * self.stride..][..self.columns]
    }

    /// Overwrites the vector that starts at `(row, column)`.
    #[inline(always)]
    pub fn store<S: Simd>(&mut self, simd: S, row: usize, column: usize, vector: S::Vector) {
        let words = self.vector_at::<S>(row, column);
        // SAFETY: the vector lies within a row, and so within `words`.
        simd.store(unsafe { self.words.get_unchecked_mut(words) }, vector);
    }

    #[inline]
    pub fn block_mut(&mut self, rows: Range<usize>, columns: Range<usize>) -> ViewMut<'_> {
        let start = self.start_of(&rows, &columns);
        Matrix::new(&mut self.words[start..], rows.len(), columns.len(), self.stride)
    }

    /// The first `rows` rows.
    #[inline]
    pub fn top_mut(&mut self, rows: usize) -> ViewMut<'_> {
        self.block_mut(0..rows, 0..self.columns)
    }

    /// All the rows, which must have no gaps between them.
    pub fn dense_words(&mut self) -> &mut [f32] {
        assert!(self.columns == self.stride);
        &mut self.words[..self.rows * self.stride]
    }

    pub fn clear(&mut self) {
        if self.columns == self.stride {
            self.words[..self.rows * self.stride].fill(0.0);
        } else {
            (0..self.rows).for_each(|row| self.row_mut(row).fill(0.0));
        }
    }
}
