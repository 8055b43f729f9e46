//! Which rows belong to which sequence, and which keys each query sees.

use std::ops::Range;

use super::strided::Strided;

/// The longest sequence, and axis of any kind. Kernels add two positions in 32 bits.
pub const MAX_SEQUENCE: usize = 1 << 29;

/// Which rows of the tensors belong to which sequence. Every position, in masks, biases and
/// dropout, counts from the start of its sequence.
///
/// Rows that no sequence uses are never read, and their results are those of an empty row without
/// a sink. Indices on the CPU have been checked; those on a GPU may hold anything.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sequences<'a> {
    pub count: usize,
    pub queries: Side<'a>,
    pub keys: Side<'a>,
}

/// The queries or the keys of [`Sequences`]. Either both sides are packed, or neither.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Side<'a> {
    /// i32, `(count + 1, 1, 1, 1)`: where each packed sequence starts, and where the last ends.
    pub starts: Option<Strided<'a>>,
    /// i32, `(count, 1, 1, 1)`: how many rows each sequence uses, from its start.
    pub used: Option<Strided<'a>>,
    /// No sequence may use more rows than this, or it would leave the bias, the mask or the lists.
    pub longest: usize,
}

impl Side<'_> {
    /// The rows that a sequence has, padding included, in tensors of so many `rows`.
    ///
    /// # Safety
    ///
    /// The indices must be in host memory.
    pub unsafe fn padded_rows(&self, sequence: usize, rows: usize) -> Range<usize> {
        // SAFETY: the caller's promise, and indices are only read.
        let entry = |starts: Strided, index| unsafe { starts.element::<i32>([index, 0, 0, 0]) };
        self.starts
            .map_or(0..rows, |x| entry(x, sequence) as usize..entry(x, sequence + 1) as usize)
    }

    /// Those of them that it uses.
    ///
    /// # Safety
    ///
    /// The indices must be in host memory.
    pub unsafe fn used_rows(&self, sequence: usize, rows: usize) -> Range<usize> {
        // SAFETY: the caller's promise, and indices are only read.
        unsafe {
            let Range { start, end } = self.padded_rows(sequence, rows);
            let used = self.used.map(|used| used.element::<i32>([sequence, 0, 0, 0]) as usize);
            start..used.map_or(end, |used| start + used)
        }
    }
}

/// Query `i` sees key `j` if `-left <= j - (i + diagonal) <= right`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Band {
    /// Each is at most [`UNLIMITED`](Self::UNLIMITED).
    pub left: usize,
    pub right: usize,
    /// The diagonal is then the sequence's used keys less its used queries, and otherwise 0.
    pub bottom_right: bool,
}

impl Band {
    /// No key is further from a query's place on the diagonal.
    pub const UNLIMITED: usize = MAX_SEQUENCE;

    /// The key on which the first query lies, in a sequence that uses so many of each.
    pub fn diagonal(self, queries: usize, keys: usize) -> isize {
        if self.bottom_right { keys as isize - queries as isize } else { 0 }
    }

    /// No query of such a sequence sees an earlier key.
    pub fn first_key_seen(self, queries: usize, keys: usize) -> usize {
        (self.diagonal(queries, keys) - self.left as isize).clamp(0, keys as isize) as usize
    }
}
