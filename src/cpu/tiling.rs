//! How a problem is cut up, and the shapes of the scratch matrices for its pieces.
//!
//! A *head* is a key head of one sequence. Its *rows* are the queries of all the query heads that
//! read it, ordered by position, so that grouped heads share each load of a key. Rows are cut into
//! *blocks* and keys into *tiles*. A *span* is the run of blocks that a thread takes at a time.
//!
//! Blocks and tiles fix the order of every sum. Spans do not, so they may follow the thread count. The
//! exception is the backward pass with block lists, whose spans are sorted by their lengths.

use std::ops::Range;

use super::arena::Arena;
use super::head::Head;
use super::kernels::{Kernels, SIDE};
use super::long_sum::{ADDITIONS_PER_CARRY, LongSum};
use super::matrix::{View, ViewMut, spread_stride};
use super::sequences::{Extent, most_keys_per_block};
use super::sizes::{BLOCK, LISTED_TILE, TILE, padded_keys};
use crate::problem::Problem;
use crate::problem::philox;

/// A head dim, padded. For a matrix unit, both are whole steps of its product.
#[derive(Clone, Copy)]
pub struct Dim {
    /// To whole pairs.
    pub depth: usize,
    /// To whole vectors.
    pub width: usize,
}

impl Dim {
    fn both(problem: &Problem, kernels: &dyn Kernels) -> [Self; 2] {
        [problem.head_dim, problem.value_dim].map(|dim| {
            let dim = kernels.matrix_unit().map_or(dim, |_| dim.next_multiple_of(SIDE));
            Self { depth: dim.next_multiple_of(2), width: dim.next_multiple_of(kernels.lanes()) }
        })
    }
}

#[derive(Clone, Copy)]
pub struct Tiling<'a> {
    pub problem: &'a Problem<'a>,
    pub kernels: &'static dyn Kernels,
    pub extent: Extent,
    /// Over all sequences.
    pub heads: usize,
    /// Of the longest head.
    pub blocks: usize,
    /// The keys in a tile.
    pub tile: usize,
    /// Of `q` and `k`.
    pub key_dim: Dim,
    /// Of `v` and `out`.
    pub value_dim: Dim,
}

impl<'a> Tiling<'a> {
    pub fn new(problem: &'a Problem<'a>, kernels: &'static dyn Kernels) -> Self {
        let extent = Extent::new(problem);
        // Beside a size of 0, the others may be large enough to overflow.
        let is_empty = problem.sequences.count == 0 || extent.queries + extent.keys == 0;
        let (heads, rows) = if is_empty {
            (0, 0)
        } else {
            (problem.sequences.count * problem.kv_heads, extent.queries * problem.group())
        };
        let [key_dim, value_dim] = Dim::both(problem, kernels);
        let tile = if problem.block_lists.is_some() { LISTED_TILE } else { TILE };
        Self {
            problem,
            kernels,
            extent,
            heads,
            blocks: rows.div_ceil(BLOCK),
            tile,
            key_dim,
            value_dim,
        }
    }

    /// The same for other kernels.
    pub fn with(&self, kernels: &'static dyn Kernels) -> Self {
        let [key_dim, value_dim] = Dim::both(self.problem, kernels);
        Self { kernels, key_dim, value_dim, ..*self }
    }

    pub fn head(&self, index: usize) -> Head {
        let kv_heads = self.problem.kv_heads;
        Head::of_group(self.problem, index / kv_heads, index % kv_heads)
    }

    /// All the keys of the tile that holds this one.
    pub fn tile_of(&self, key: usize) -> Range<usize> {
        let first = key / self.tile * self.tile;
        first..first + self.tile
    }

    /// How many heads as costly as the costliest would make up the whole call.
    pub fn whole_heads(&self) -> usize {
        let sequences = self.extent.total_work.checked_div(self.extent.most_work);
        sequences.map_or(self.heads, |n| self.heads.min(n.saturating_mul(self.problem.kv_heads)))
    }

    /// How many heads a thread should take at a time, so that short ones do not queue for work.
    pub fn heads_per_run(&self) -> usize {
        2 * BLOCK * TILE / self.extent.most_work.max(1) / self.problem.group()
    }

    /// The blocks in a span: at most `most`, and fewer if `threads` would otherwise run out of
    /// spans unevenly over `heads` heads.
    pub fn blocks_per_span(&self, most: usize, heads: usize, threads: usize) -> usize {
        const SPANS_PER_THREAD: usize = 8;
        let blocks = self.blocks.max(1);
        let for_balance =
            if threads > 1 { (SPANS_PER_THREAD * threads).div_ceil(heads.max(1)) } else { 1 };
        blocks.div_ceil(blocks.div_ceil(most).max(for_balance))
    }

    /// The most keys that a block needs, padded.
    pub fn keys_per_block(&self) -> usize {
        padded_keys(self.extent.keys.min(most_keys_per_block(self.problem) + philox::KEYS))
    }

    /// The most tiles that a block meets.
    pub fn tiles_per_block(&self) -> usize {
        // A window's keys may start anywhere in a tile.
        (self.keys_per_block().div_ceil(self.tile) + 1).min(self.extent.keys.div_ceil(self.tile))
    }

    /// The most blocks that meet a tile.
    fn blocks_per_tile(&self) -> usize {
        if let Some(lists) = &self.problem.block_lists {
            return lists.bounds.most_readers * (lists.block_size / BLOCK) * self.problem.group();
        }
        let band = self.problem.band;
        let rows = (band.left + band.right + TILE).saturating_mul(self.problem.group());
        (rows.div_ceil(BLOCK) + 1).min(self.blocks)
    }

    /// The number of `rows`, padded to whole vectors.
    pub fn columns(&self, rows: &Range<usize>) -> usize {
        rows.len().next_multiple_of(self.kernels.lanes())
    }

    /// The words that so many values take in an operand of [`Kernels::product`].
    pub fn words(&self, values: usize) -> usize {
        values / self.kernels.values_per_word()
    }

    /// A matrix with a column for each row of a block.
    pub fn block_wide<'w>(&self, arena: &mut Arena<'w>, rows: usize) -> ViewMut<'w> {
        // Products read narrower vectors in several panels, each of which should use every set.
        let in_one_panel = self.kernels.panel_width() == BLOCK;
        arena.matrix(rows, BLOCK, if in_one_panel { BLOCK } else { spread_stride(BLOCK) })
    }

    /// The same for sums over all of a block's keys.
    pub fn sums_over_keys<'w>(&self, arena: &mut Arena<'w>, rows: usize) -> LongSum<'w> {
        let matrix = |arena: &mut Arena<'w>| self.block_wide(arena, rows);
        LongSum::carve(arena, self.tiles_per_block(), ADDITIONS_PER_CARRY, matrix)
    }

    /// The sums of a tile's keys over all the rows that see them.
    pub fn sums_over_rows<'w>(
        &self,
        arena: &mut Arena<'w>,
        keys: usize,
        width: usize,
    ) -> LongSum<'w> {
        // Their totals would double the memory of a sparse call. 16-bit inputs can go longer
        // without: these additions lose at most 1.5e-5, and one rounding to fp16 loses 2e-4.
        let is_lenient = self.problem.block_lists.is_some() && self.problem.dtype.size() == 2;
        let additions = if is_lenient { 256 } else { ADDITIONS_PER_CARRY };
        LongSum::carve(arena, self.blocks_per_tile(), additions, |arena| {
            arena.matrix(keys, width, width)
        })
    }

    /// Room for a block's rows of any tensor, on their way to or from a transpose.
    pub fn staging<'w>(&self, arena: &mut Arena<'w>) -> ViewMut<'w> {
        arena.spread(BLOCK, self.key_dim.width.max(self.value_dim.width))
    }

    /// A tile of keys or values for [`Kernels::load_operand`].
    pub fn operand_tile<'w>(&self, arena: &mut Arena<'w>, dim: Dim) -> ViewMut<'w> {
        arena.matrix(TILE, self.words(dim.depth), self.words(dim.depth))
    }

    /// Room for the transpose of such a tile, if a matrix unit needs it for sums over the keys.
    pub fn transposed_tile<'w>(&self, arena: &mut Arena<'w>, dim: Dim) -> Option<ViewMut<'w>> {
        self.kernels.matrix_unit().map(|_| arena.spread(dim.depth, self.words(TILE)))
    }

    /// Makes `transposed` the right operand of a product over the head dim with `rows`.
    pub fn transpose_operand(&self, rows: View, transposed: &mut ViewMut) {
        let mut transposed = transposed.block_mut(0..rows.columns(), 0..rows.rows());
        self.kernels.transpose(rows, transposed.view_mut());
        self.kernels.pack_rows(transposed);
    }
}
