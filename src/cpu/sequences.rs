//! Where each sequence lies in the tensors, and which rows belong to none.

use std::ops::Range;

use super::cache::slots;
use super::sizes::BLOCK;
use crate::problem::{Problem, Sequences, Side, Strided};

#[derive(Clone, Default)]
pub struct Sequence {
    pub index: usize,
    pub batch: usize,
    /// The rows that it uses.
    pub queries: Range<usize>,
    /// In a cache, the slots.
    pub keys: Range<usize>,
}

impl Sequence {
    pub fn new(problem: &Problem, index: usize) -> Self {
        #[cfg(test)]
        super::tests::count_lookup();
        let [queries, keys] = Axis::both(problem);
        let batch = queries.batch(index);
        let keys =
            problem.cache.as_ref().map_or_else(|| keys.used(index), |x| slots::used(x, index));
        Self { index, batch, queries: queries.used(index), keys }
    }
}

/// The sizes that plan a call. They leave the used lengths out, which may thus change from call to
/// call without a new workspace.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    /// The most in any sequence.
    pub queries: usize,
    pub keys: usize,
    /// About how many scores one head computes, over all sequences and in the costliest one.
    pub total_work: usize,
    pub most_work: usize,
}

impl Extent {
    pub fn new(problem: &Problem) -> Self {
        let count = problem.sequences.count;
        let axes = Axis::both(problem);
        let (distinct, copies) = if axes[0].is_packed() { (count, 1) } else { (1, count) };
        (0..distinct).fold(Self::default(), |extent, index| {
            let [queries, keys] = axes.map(|axis| axis.room(index).len().min(axis.side.longest));
            let seen = keys.min(most_keys_per_block(problem));
            // Loading a key costs about as much as multiplying it by a vector of queries.
            let work = (queries + 16).saturating_mul(seen);
            Self {
                queries: extent.queries.max(queries),
                keys: extent.keys.max(keys),
                total_work: extent.total_work.saturating_add(work.saturating_mul(copies)),
                most_work: extent.most_work.max(work),
            }
        })
    }
}

/// The most keys that the band and the lists let a block see.
pub fn most_keys_per_block(Problem { band, block_lists, .. }: &Problem) -> usize {
    let listed = block_lists.map_or(usize::MAX, |lists| lists.bounds.longest * lists.block_size);
    listed.min(band.left + band.right + BLOCK)
}

/// The queries or the keys of all sequences.
#[derive(Clone, Copy)]
pub struct Axis<'a> {
    side: &'a Side<'a>,
    sequences: usize,
    /// Of each batch of the tensors.
    rows: usize,
}

impl<'a> Axis<'a> {
    /// The queries and the keys.
    pub fn both(problem: &'a Problem<'a>) -> [Self; 2] {
        let Sequences { count, queries, keys } = &problem.sequences;
        [(queries, problem.queries), (keys, problem.keys)].map(|(side, rows)| Self {
            side,
            sequences: *count,
            rows,
        })
    }

    /// The batch and the rows of each gap between the rows that sequences use. Some are empty.
    pub fn gaps(self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let ends = (self.side.starts.iter()).flat_map(move |starts| {
            [(0, 0..entry(starts, 0)), (0, entry(starts, self.sequences)..self.rows)]
        });
        let padded = if self.side.used.is_some() { self.sequences } else { 0 };
        let padding = move |index| (self.batch(index), self.used(index).end..self.room(index).end);
        ends.chain((0..padded).map(padding))
    }

    fn is_packed(self) -> bool {
        self.side.starts.is_some()
    }

    fn batch(self, sequence: usize) -> usize {
        if self.is_packed() { 0 } else { sequence }
    }

    pub fn room(self, sequence: usize) -> Range<usize> {
        // SAFETY: see the module `cpu`.
        unsafe { self.side.padded_rows(sequence, self.rows) }
    }

    fn used(self, sequence: usize) -> Range<usize> {
        // SAFETY: see the module `cpu`.
        unsafe { self.side.used_rows(sequence, self.rows) }
    }
}

fn entry(indices: &Strided, index: usize) -> usize {
    // SAFETY: see the module `cpu`; the indices are only read.
    unsafe { indices.element::<i32>([index, 0, 0, 0]) as usize }
}
