//! Which weights dropout keeps: for a tile of a pass, and as a mask for the caller.

use std::ops::Range;

use super::arena::Arena;
use super::head::Reach;
use super::kernels::Counters;
use super::matrix::{View, ViewMut};
use super::rows::{Rows, Selection};
use super::sharing::{share, worth_waking};
use super::sizes::{BLOCK, TILE, cut};
use super::tiling::Tiling;
use crate::Threads;
use crate::problem::philox;
use crate::problem::{Dropout, Problem, Seed, Strided};

/// The counters of a block's rows, if the problem has dropout.
///
/// # Safety
///
/// The problem's tensors must be valid host memory.
pub unsafe fn counters(problem: &Problem, reach: &Reach) -> Option<Counters> {
    let Dropout { threshold, seed, .. } = problem.dropout?;
    let selection = reach.head.select_scores(&reach.rows);
    let (mut queries, mut heads) = ([0; BLOCK], [0; BLOCK]);
    for (i, (position, head)) in selection.places().enumerate() {
        (queries[i], heads[i]) = (position as u32, head as u32);
    }
    // SAFETY: the caller's promise is the same.
    let seed = unsafe { read(seed) };
    Some(Counters { seed, threshold, sequence: selection.batch as u32, heads, queries })
}

/// The factor of a kept weight.
pub fn scale(problem: &Problem) -> f32 {
    problem.dropout.map_or(1.0, Dropout::scale)
}

/// Room for the decisions on one block and tile.
pub struct Kept<'w>(ViewMut<'w>);

impl<'w> Kept<'w> {
    pub fn new(tiling: &Tiling, arena: &mut Arena<'w>) -> Self {
        Self(tiling.block_wide(arena, if tiling.problem.dropout.is_some() { TILE / 2 } else { 0 }))
    }

    /// As [`Kernels::draw`](super::kernels::Kernels::draw).
    pub fn draw(
        &mut self,
        tiling: &Tiling,
        counters: &Counters,
        keys: &Range<usize>,
        columns: usize,
    ) -> View<'_> {
        let rows = 0..keys.len().next_multiple_of(philox::KEYS) / 2;
        tiling.kernels.draw(counters, keys.start, self.0.block_mut(rows.clone(), 0..columns));
        self.0.block(rows, 0..columns)
    }
}

/// The packed sequence that a row belongs to, if any, and the row's position in it.
///
/// # Safety
///
/// `starts` must be valid host memory.
unsafe fn locate(starts: &Strided, row: usize) -> Option<(usize, usize)> {
    // SAFETY: the caller's promise.
    let start = |index| unsafe { starts.element::<i32>([index, 0, 0, 0]) } as usize;
    let (mut sequence, mut beyond) = (0, starts.shape[0] - 1);
    if !(start(sequence)..start(beyond)).contains(&row) {
        return None;
    }
    while beyond - sequence > 1 {
        let middle = sequence.midpoint(beyond);
        if start(middle) <= row { sequence = middle } else { beyond = middle }
    }
    Some((sequence, row - start(sequence)))
}

/// Sets each byte of `mask`, `(sequences, queries, heads, keys)`, to 1 if its weight is kept. With
/// `starts`, which is `cu_seqlens_q`, the mask is `(1, total_queries, heads, keys)`.
///
/// # Safety
///
/// The mask, the starts and the seed must be valid host memory.
pub(crate) unsafe fn write_mask(
    threads: &dyn Threads,
    Dropout { threshold, seed, .. }: Dropout,
    mask: &Strided,
    starts: Option<Strided>,
) {
    /// A byte takes about as long as so many multiply-adds.
    const WORK_PER_BYTE: usize = 64;
    if mask.shape.contains(&0) {
        return;
    }
    let [batches, queries, heads, keys] = mask.shape;
    // SAFETY: the caller's promise.
    let seed = unsafe { read(seed) };
    let blocks_of = |batch| {
        cut(0..queries * heads, BLOCK).map(move |rows| Selection { batch, heads: 0..heads, rows })
    };
    let workers = worth_waking(threads, &[batches, queries, heads, keys, WORK_PER_BYTE]);
    share(threads, &mut vec![(); workers], (0..batches).flat_map(blocks_of), |(), block| {
        // SAFETY: the caller's promise, and the blocks are disjoint.
        let rows = unsafe { Rows::new(mask, &block) };
        for (mut row, (position, head)) in rows.iter::<u8>().zip(block.places()) {
            let place = match &starts {
                // SAFETY: the caller's promise.
                Some(starts) => unsafe { locate(starts, position) },
                None => Some((block.batch, position)),
            };
            let Some((sequence, query)) = place else {
                (0..keys).for_each(|key| row.set(key, 0));
                continue;
            };
            for (group, keys) in cut(0..keys, philox::KEYS).enumerate() {
                let [sequence, head, query, group] =
                    [sequence, head, query, group].map(|index| index as u32);
                let kept = philox::words(seed, sequence, head, query, group)
                    .map(|word| philox::kept_halves(word, threshold));
                for (n, key) in keys.enumerate() {
                    row.set(key, (kept[n / 2] >> (n % 2 * 16)) as u8 & 1);
                }
            }
        }
    });
}

/// # Safety
///
/// A tensor must be valid host memory.
unsafe fn read(seed: Seed) -> u64 {
    match seed {
        Seed::Value(seed) => seed,
        // SAFETY: the caller's promise.
        Seed::Tensor(seed) => unsafe { seed.element([0; 4]) },
    }
}
