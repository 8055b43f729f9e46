//! Block-sparse attention: the blocks of keys that each block of queries sees.

use std::ops::Range;

use super::Strided;

/// The sides that the blocks can have.
pub(crate) const BLOCK_SIZES: [usize; 2] = [64, 128];

/// A *list* belongs to one block of queries of a sequence and head. Its *entries* name blocks of keys,
/// in rising order. Lists on the CPU have been checked; those on a GPU may hold anything.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockLists<'a> {
    /// One of [`BLOCK_SIZES`].
    pub block_size: usize,
    /// i32, `(sequences or 1, blocks + 1, a divisor of the heads, 1)`: each list's first entry.
    pub offsets: Strided<'a>,
    /// i32, `(entries, 1, 1, 1)`.
    pub indices: Strided<'a>,
    pub partial: Option<PartialBlocks<'a>>,
    pub bounds: ListBounds,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PartialBlocks<'a> {
    /// i32, `(entries, 1, 1, 1)`: each entry's bit mask, or -1 for a whole block.
    pub mask_indices: Strided<'a>,
    /// Bytes, `(masks, block_size, 1, block_size / 8)`. A row's first key is its lowest bit.
    pub bit_masks: Strided<'a>,
}

/// What sizes the CPU's workspace.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ListBounds {
    /// The entries of the longest list.
    pub longest: usize,
    /// The most lists of one sequence and head that name the same block.
    pub most_readers: usize,
}

impl BlockLists<'_> {
    /// The heads that have lists of their own.
    pub fn heads(&self) -> usize {
        self.offsets.shape[2]
    }

    /// The queries that have lists.
    pub fn queries(&self) -> usize {
        (self.offsets.shape[1] - 1) * self.block_size
    }

    /// The entries of the list of one query. `head` counts those that have lists.
    ///
    /// # Safety
    ///
    /// The lists must be in host memory. That goes for the two functions below too.
    pub unsafe fn entries(&self, sequence: usize, head: usize, query: usize) -> Range<usize> {
        // SAFETY: the caller's promise, and lists are only read.
        let offset = |block| unsafe { self.offsets.element::<i32>([sequence, block, head, 0]) };
        let block = query / self.block_size;
        offset(block) as usize..offset(block + 1) as usize
    }

    pub unsafe fn keys(&self, entry: usize) -> Range<usize> {
        // SAFETY: the caller's promise, and lists are only read.
        let block = unsafe { self.indices.element::<i32>([entry, 0, 0, 0]) } as usize;
        block * self.block_size..(block + 1) * self.block_size
    }

    /// `None` for a whole block.
    pub unsafe fn mask_index(&self, entry: usize) -> Option<usize> {
        // SAFETY: the caller's promise, and lists are only read.
        unsafe { self.partial?.mask_indices.element::<i32>([entry, 0, 0, 0]) }.try_into().ok()
    }
}
