//! The forward pass: an online softmax over tiles of keys.
//!
//! Scores are transposed, a row per key and a column per query, so each lane follows one query
//! and the softmax never looks across lanes. The scratch memory is the same at any length.

use std::ops::Range;

use super::arena::Arena;
use super::cache::widened::Widened;
use super::decode;
use super::dropout::{self, Kept};
use super::head::{Head, Reach};
use super::kernels::{
    Counters, Left, Rescale, RunningSoftmax, SIDE, Update, carry_one, rescale_between,
};
use super::logits::{BiasStaging, RowLogits};
use super::long_sum::LongSum;
use super::lookahead::Lookahead;
use super::matrix::ViewMut;
use super::results::Results;
use super::rows::{Rows, Selection};
use super::sharing::share_in_runs;
use super::sizes::{BLOCK, PerRow, TILE, cut, padded_keys, relative};
use super::sparse::{Route, Spans, Visit, first_tile};
use super::tiling::Tiling;
use crate::problem::{Problem, Strided, Workspace, logit_scale_log2};
use crate::{Result, Threads};

/// The bytes of a span's queries and outputs, which should stay in the second-level cache.
const SPAN_BYTES: usize = 512 << 10;
/// A matrix unit needs more blocks to outweigh the loading of a tile, and its core has 2 MiB.
const SPAN_BYTES_WITH_MATRIX_UNIT: usize = 1536 << 10;

/// The last blocks of a span prefetch the next tile. Any sooner, it would leave the cache again.
const PREFETCHING_BLOCKS: usize = 2;

pub struct Forward<'a> {
    tiling: Tiling<'a>,
    results: Results<'a>,
    blocks_per_span: usize,
    threads: usize,
}

/// One thread's scratch memory.
struct Worker<'w> {
    blocks: Vec<Block<'w>>,
    tile: Tile<'w>,
    staging: ViewMut<'w>,
}

/// The tile in progress.
struct Tile<'w> {
    range: Range<usize>,
    keys: ViewMut<'w>,
    values: ViewMut<'w>,
    transposed_values: Option<ViewMut<'w>>,
    /// Against one block, and then their weights.
    scores: ViewMut<'w>,
    bias: BiasStaging<'w>,
    kept: Kept<'w>,
    widened: Option<Widened<'w>>,
}

/// A block in progress. Its matrices are transposed.
struct Block<'w> {
    reach: Reach,
    route: Route,
    /// To the tile in progress, if the block sees it, and then to a later one.
    visit: Option<Visit>,
    next_visit: Option<Visit>,
    logits: RowLogits,
    counters: Option<Counters>,
    queries: ViewMut<'w>,
    /// Not yet divided by the softmax's sum.
    out: LongSum<'w>,
    /// Its sums are carried whenever `out` is.
    softmax: RunningSoftmax,
    carried: CarriedSoftmax,
}

/// The totals of a [`RunningSoftmax`]'s sums, and its maximum, at the last carry.
struct CarriedSoftmax {
    maximum: PerRow,
    sum: PerRow,
    packed_sum: PerRow,
}

impl CarriedSoftmax {
    const EMPTY: Self =
        Self { maximum: [f32::NEG_INFINITY; BLOCK], sum: [0.0; BLOCK], packed_sum: [0.0; BLOCK] };
}

impl<'a> Forward<'a> {
    pub fn new(tiling: Tiling<'a>, results: Results<'a>, threads: usize) -> Self {
        let widths = tiling.key_dim.width.max(BLOCK) + tiling.value_dim.width.max(BLOCK);
        let bytes =
            tiling.kernels.matrix_unit().map_or(SPAN_BYTES, |_| SPAN_BYTES_WITH_MATRIX_UNIT);
        // However wide the heads are, two blocks share the loading of each tile.
        let most = (bytes / (BLOCK * widths * size_of::<f32>())).max(2);
        let blocks_per_span = tiling.blocks_per_span(most, tiling.whole_heads(), threads);
        let spans = tiling.heads.saturating_mul(tiling.blocks.div_ceil(blocks_per_span));
        Self { tiling, results, blocks_per_span, threads: threads.min(spans) }
    }

    /// The same plan for a problem that differs only in where its queries and its lists of slots are.
    pub fn with_inputs_of<'b>(&'b self, problem: &'b Problem<'b>) -> Forward<'b> {
        Forward { tiling: Tiling { problem, ..self.tiling }, ..*self }
    }

    pub fn workspace_size(&self) -> usize {
        Arena::measure(|arena| drop(self.workers(arena)))
    }

    /// # Safety
    ///
    /// The problem's tensors and the workspace must be valid host memory.
    pub unsafe fn run(&self, threads: &dyn Threads, workspace: Workspace) -> Result<()> {
        // SAFETY: the caller's promise.
        let mut workers = unsafe { Arena::carve(workspace, |arena| self.workers(arena))? };
        let problem = self.tiling.problem;
        let heads = (0..self.tiling.heads).map(|index| self.tiling.head(index));
        let order = Spans::new(&self.tiling, self.blocks_per_span)?;
        let spans = heads
            .filter(|head| !decode::takes(problem, &head.sequence))
            .flat_map(|head| order.of(head));
        let run = self.tiling.heads_per_run();
        share_in_runs(threads, &mut workers, spans, run, |worker, (head, rows)| {
            self.attend_span(worker, &head, rows)
        });
        Ok(())
    }

    fn workers<'w>(&self, arena: &mut Arena<'w>) -> Vec<Worker<'w>> {
        let tiling @ &Tiling { key_dim, value_dim, .. } = &self.tiling;
        let block = |arena: &mut Arena<'w>, _| Block {
            reach: Reach::default(),
            route: Route::default(),
            visit: None,
            next_visit: None,
            logits: RowLogits::NONE,
            counters: None,
            queries: tiling.block_wide(arena, key_dim.width),
            out: tiling.sums_over_keys(arena, value_dim.width),
            carried: CarriedSoftmax::EMPTY,
            softmax: RunningSoftmax::EMPTY,
        };
        arena.each(0..self.threads, |arena, _| Worker {
            blocks: arena.each(0..self.blocks_per_span, block),
            tile: Tile {
                range: 0..0,
                keys: tiling.operand_tile(arena, key_dim),
                values: match tiling.kernels.matrix_unit() {
                    Some(_) => tiling.operand_tile(arena, value_dim),
                    None => arena.spread(TILE, value_dim.width),
                },
                transposed_values: tiling.transposed_tile(arena, value_dim),
                scores: tiling.block_wide(arena, TILE),
                bias: BiasStaging::new(tiling, arena),
                kept: Kept::new(tiling, arena),
                widened: Widened::new(tiling.problem, arena, TILE),
            },
            staging: tiling.staging(arena),
        })
    }

    fn attend_span(&self, worker: &mut Worker, head: &Head, rows: Range<usize>) {
        let Worker { blocks, tile, staging } = worker;
        let blocks = &mut blocks[..rows.len().div_ceil(BLOCK)];
        for (block, rows) in blocks.iter_mut().zip(cut(rows.clone(), BLOCK)) {
            self.start(block, head, rows, staging);
        }
        let (tiling, ahead) = (&self.tiling, &mut Lookahead::default());
        let next_keys =
            |blocks: &[Block]| first_tile(tiling, blocks.iter().flat_map(|x| &x.next_visit));
        let mut next = next_keys(blocks);
        while let Some(keys) = next {
            let mut visitors = 0;
            for block in blocks.iter_mut() {
                block.visit = block.next_visit.take_if(|visit| visit.keys.start < keys.end);
                if block.visit.is_some() {
                    block.next_visit = block.route.next(tiling, &block.reach);
                    visitors += 1;
                }
            }
            next = next_keys(blocks);
            self.load(tile, head, keys);
            for (index, block) in blocks.iter_mut().filter(|x| x.visit.is_some()).enumerate() {
                if index == visitors - PREFETCHING_BLOCKS.min(visitors) {
                    ahead.aim_at(next.iter().flat_map(|next| head.regions(tiling.problem, next)));
                }
                self.attend_tile(block, tile, ahead);
            }
        }
        blocks.iter_mut().for_each(|block| self.finish(block, staging));
        self.tiling.kernels.release();
    }

    fn start(&self, block: &mut Block, head: &Head, rows: Range<usize>, staging: &mut ViewMut) {
        let tiling @ Tiling { problem, kernels, key_dim, value_dim, .. } = &self.tiling;
        let (selection, columns) = (head.select_rows(&rows), tiling.columns(&rows));
        block.reach = Reach::new(head, rows);
        block.route = Route::new(tiling, &block.reach);
        block.next_visit = block.route.next(tiling, &block.reach);
        // SAFETY: see the module `cpu`; these are only read.
        let q = unsafe {
            block.logits.start(problem, &block.reach);
            block.counters = dropout::counters(problem, &block.reach);
            Rows::new(&problem.q, &selection)
        };
        let mut queries = staging.block_mut(0..columns, 0..key_dim.width);
        kernels.load(&q, queries.view_mut());
        kernels.scale(queries.view_mut(), problem.scale.sign);
        tiling.transpose_operand(queries.view(), &mut block.queries);
        block.out.start(*kernels, value_dim.width, columns);
        block.softmax = RunningSoftmax::EMPTY;
        if problem.sinks.is_some() {
            (0..q.len())
                .for_each(|i| block.softmax.set_sink(i, block.logits.sink_score(problem, i)));
        }
    }

    fn load(&self, tile: &mut Tile, head: &Head, keys: Range<usize>) {
        let Tiling { problem, kernels, .. } = &self.tiling;
        // A cache's pages before the window may be gone.
        let (mut first, rows) =
            (head.first_key_seen(problem).saturating_sub(keys.start), padded_keys(keys.len()));
        [&mut tile.keys, &mut tile.values].into_iter().for_each(|x| x.top_mut(first).clear());
        let seen = keys.start + first..keys.end;
        let mut load_run = |tensors: [&Strided; 2], run: Selection| {
            let end = first + run.rows.len();
            let part = first..if end == keys.len() { rows } else { end };
            // SAFETY: see the module `cpu`; these are only read.
            let [k, v] = tensors.map(|x| unsafe { Rows::new(x, &run) });
            kernels.load_operand(&k, tile.keys.block_mut(part.clone(), 0..tile.keys.columns()));
            let values = tile.values.block_mut(part, 0..tile.values.columns());
            match tile.transposed_values {
                Some(_) => kernels.load_operand(&v, values),
                None => kernels.load(&v, values),
            }
            first = end;
        };
        if let Some(widened) = &mut tile.widened {
            // SAFETY: see the module `cpu`; the cache is only read.
            let tensors = unsafe { widened.fill(*kernels, problem, head, &seen) };
            load_run(tensors.each_ref(), Selection { batch: 0, heads: 0..1, rows: 0..seen.len() });
        } else {
            for run in head.select_runs(problem, &seen) {
                load_run([&problem.k, &problem.v], run);
            }
        }
        match kernels.matrix_unit().zip(tile.transposed_values.as_mut()) {
            Some((unit, to)) => {
                unit.transpose_pairs(tile.values.top(rows.next_multiple_of(SIDE)), to.view_mut());
            }
            None => kernels.pack_rows(tile.values.top_mut(rows)),
        }
        tile.range = keys;
    }

    fn attend_tile(&self, block: &mut Block, tile: &mut Tile, ahead: &mut Lookahead) {
        let tiling @ &Tiling { problem, kernels, key_dim, value_dim, .. } = &self.tiling;
        let Some(visit) = block.visit.take() else { return };
        if block.out.is_due() {
            self.carry(block);
        }
        let Block { reach, logits, counters, queries, out, softmax, .. } = block;
        let keys = visit.padded_keys();
        let (part, columns) = (relative(&keys, tile.range.start), tiling.columns(&reach.rows));

        let mut scores = tile.scores.block_mut(0..keys.len(), 0..columns);
        let words = 0..tiling.words(key_dim.depth);
        let left = Left::Plain(tile.keys.block(part.clone(), words.clone()));
        let queries = queries.block(words, 0..columns);
        kernels.product(scores.view_mut(), Update::Overwrite, left, queries, ahead);
        if problem.descales.k.is_some() {
            kernels.scale(scores.view_mut(), reach.head.descale(&problem.descales.k));
        }
        // SAFETY: see the module `cpu`; the inputs are only read.
        unsafe { logits.apply(tiling, reach, &visit, scores.view_mut(), None, &mut tile.bias) };
        kernels.softmax_step(scores.view_mut(), logit_scale_log2(problem.logit_scale()), softmax);

        let words = tiling.words(part.start)..tiling.words(part.end);
        let mut weights = scores.top_mut(words.len());
        if let Some(counters) = counters {
            let kept = tile.kept.draw(tiling, counters, &keys, columns);
            kernels.drop_weights(weights.view_mut(), kept);
        }
        let values = match &tile.transposed_values {
            Some(values) => Left::Plain(values.block(0..value_dim.depth, words)),
            None => Left::Transposed(tile.values.block(words, 0..value_dim.depth)),
        };
        kernels.product(
            out.for_addition(kernels).top_mut(value_dim.depth),
            Update::Rescale(&softmax.rescale),
            values,
            weights.view(),
            ahead,
        );
    }

    /// Brings the totals to the present maximum, and carries the recent sums into them.
    fn carry(&self, Block { out, softmax, carried, .. }: &mut Block) {
        if !out.has_carried() {
            *carried = CarriedSoftmax::EMPTY;
        }
        let factor = logit_scale_log2(self.tiling.problem.logit_scale());
        let rescale: [f64; BLOCK] = std::array::from_fn(|i| {
            rescale_between(carried.maximum[i], softmax.maximum[i], factor)
        });
        for (i, &rescale) in rescale.iter().enumerate() {
            carry_one(&mut carried.sum[i], rescale, &mut softmax.sum[i]);
            carry_one(&mut carried.packed_sum[i], rescale, &mut softmax.packed_sum[i]);
        }
        carried.maximum = softmax.maximum;
        out.carry(self.tiling.kernels, Rescale::PerColumn(&rescale));
    }

    fn finish(&self, block: &mut Block, staging: &mut ViewMut) {
        let tiling @ &Tiling { problem, kernels, .. } = &self.tiling;
        if block.out.has_carried() {
            self.carry(block);
            block.softmax.sum = block.carried.sum;
            block.softmax.packed_sum = block.carried.packed_sum;
        }
        let Block { reach, logits, out, softmax, .. } = block;
        let RunningSoftmax { maximum, sum, packed_sum, .. } = softmax;
        let selection = reach.head.select_rows(&reach.rows);

        kernels.transpose(out.finish(kernels), staging.top_mut(tiling.columns(&reach.rows)));
        let gain = dropout::scale(problem) * reach.head.descale(&problem.descales.v);
        let factors = packed_sum.map(|sum| if sum == 0.0 { 0.0 } else { gain / sum });
        // SAFETY: see the module `cpu`; each block is in one span only.
        unsafe {
            kernels.store(staging.view(), &factors, &Rows::new(&self.results.out, &selection));
            self.results
                .write_softmax(problem, &selection, |i| [maximum[i], sum[i], logits.sinks[i]]);
        }
    }
}
