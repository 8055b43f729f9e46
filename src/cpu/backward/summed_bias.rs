//! The gradient of a bias that scores share, in a pass of its own.
//!
//! Many heads, sequences or blocks may add to one element. A team of threads therefore takes a
//! *patch* of the gradient, repeats the first sweep of every block that adds to it, and rounds the
//! sum once. Blocks add in turns, and no fp32 copy of the whole gradient is needed.

use std::ops::Range;

use super::block::{Block, Scratch};
use super::key_tile::KeyTile;
use super::{Job, Tensors, divide_threads};
use crate::cpu::arena::Arena;
use crate::cpu::head::Head;
use crate::cpu::lookahead::Lookahead;
use crate::cpu::matrix::ViewMut;
use crate::cpu::rows::{Rows, Selection, narrow};
use crate::cpu::sharing::{InTurns, share};
use crate::cpu::tiling::{BLOCK, TILE, Tiling, cut, tiles_of};
use crate::problem::{Strided, Workspace};
use crate::{Result, Threads};

pub struct SummedBias<'a> {
    job: Job<'a>,
    dbias: Strided,
    teams: usize,
    team_size: usize,
}

pub struct Team<'w> {
    /// The patch, transposed. Only the first row counts if all keys share the bias.
    sums: InTurns<ViewMut<'w>>,
    staging: ViewMut<'w>,
    workers: Vec<Worker<'w>>,
}

struct Worker<'w> {
    block: Block<'w>,
    tile: KeyTile<'w>,
    scratch: Scratch<'w>,
}

impl<'a> SummedBias<'a> {
    /// `dbias` must not be empty.
    pub fn new(job @ Job { tiling, .. }: &Job<'a>, dbias: Strided, threads: usize) -> Self {
        let [sequences, queries, heads, _] = dbias.shape;
        let patches = sequences * heads * queries.div_ceil(BLOCK);
        let blocks = tiling.heads.saturating_mul(tiling.blocks);
        let blocks_per_patch = blocks.div_ceil(patches);
        let (teams, team_size) = match divide_threads(patches, blocks_per_patch, threads) {
            alone @ (_, 1) => alone,
            _ => (1, threads.min(blocks_per_patch)),
        };
        let tensors = Tensors { query_results: None, key_results: None, ..job.tensors };
        Self { job: Job { tensors, ..*job }, dbias, teams, team_size }
    }

    pub fn teams<'w>(&self, arena: &mut Arena<'w>) -> Vec<Team<'w>> {
        let job @ Job { tiling, .. } = &self.job;
        let keys = 0..self.dbias.shape[3].min(tiling.extent.keys);
        let worker = |arena: &mut Arena<'w>, _| Worker {
            block: Block::new(job, arena),
            tile: KeyTile::new(job, tiling.extent.keys.min(TILE), arena),
            scratch: Scratch::new(tiling, arena),
        };
        arena.each(0..self.teams, |arena, _| Team {
            sums: InTurns::new(tiling.block_wide(arena, tiling.columns(&keys))),
            staging: arena.spread(BLOCK, TILE),
            workers: arena.each(0..self.team_size, worker),
        })
    }

    /// # Safety
    ///
    /// The problem's tensors and the workspace must be valid host memory.
    pub unsafe fn run(&self, threads: &dyn Threads, workspace: Workspace) -> Result<()> {
        // SAFETY: the caller's promise.
        let mut teams = unsafe { Arena::carve(workspace, |arena| self.teams(arena))? };
        let [sequences, queries, heads, _] = self.dbias.shape;
        let patches = (0..sequences * heads).flat_map(|index| {
            let (batch, head) = (index / heads, index % heads);
            let patch = move |rows| Selection { batch, heads: head..head + 1, rows };
            cut(0..queries, BLOCK).rev().map(patch)
        });
        share(threads, &mut teams, patches, |Team { sums, staging, workers }, patch| {
            sums.restart().clear();
            let blocks = self.blocks_of(&patch).enumerate();
            share(threads, workers, blocks, |worker, (turn, (head, rows))| {
                let keys = self.first_sweep(worker, &head, rows);
                sums.update(turn, |sums| self.add(&mut worker.block, keys, sums));
            });
            self.store(sums.restart(), staging, &patch);
        });
        Ok(())
    }

    /// The blocks that add to `patch`, each of one query head.
    fn blocks_of(&self, patch: &Selection) -> impl Iterator<Item = (Head, Range<usize>)> + Send {
        let (Tiling { problem, blocks, .. }, shape) = (self.job.tiling, self.dbias.shape);
        let sharing = move |axis: usize, own: &Range<usize>, all: usize| {
            if shape[axis] == 1 { 0..all } else { own.start..own.end.min(all) }
        };
        let sequences = if blocks == 0 { 0 } else { problem.sequences.count };
        let heads =
            sharing(0, &(patch.batch..patch.batch + 1), sequences).flat_map(move |sequence| {
                let heads = sharing(2, &patch.heads, problem.heads);
                heads.map(move |head| Head::new(problem, sequence, head..head + 1))
            });
        heads.flat_map(move |head| {
            cut(sharing(1, &patch.rows, head.rows()), BLOCK).map(move |rows| (head.clone(), rows))
        })
    }

    /// Returns the keys that were swept.
    fn first_sweep(&self, worker: &mut Worker, head: &Head, rows: Range<usize>) -> Range<usize> {
        let (job, Worker { block, tile, scratch }) = (&self.job, worker);
        let (keys_seen, ahead) = (head.keys_seen(&rows), &mut Lookahead::default());
        block.start(job, head, rows, scratch);
        for keys in tiles_of(keys_seen.clone()) {
            ahead.aim_at(head.regions(job.tiling.problem, keys.end, &keys_seen));
            tile.start(job, head, keys);
            block.fill_strips(job, tile, scratch, ahead);
        }
        block.settle_delta(job);
        keys_seen
    }

    fn add(&self, block: &mut Block, keys: Range<usize>, sums: &mut ViewMut) {
        for keys in tiles_of(keys) {
            let rows = if self.dbias.shape[3] == 1 { 0..1 } else { keys.clone() };
            block.add_bias_gradients(&self.job, &keys, sums.block_mut(rows, 0..BLOCK));
        }
    }

    fn store(&self, sums: &mut ViewMut, staging: &mut ViewMut, patch: &Selection) {
        let tiling @ Tiling { kernels, .. } = &self.job.tiling;
        if self.dbias.shape[1] == 1 {
            for key in 0..sums.rows() {
                sums.row_mut(key)[0] = sums.row(key).iter().sum();
            }
        }
        let columns = tiling.columns(&patch.rows);
        for keys in cut(0..self.dbias.shape[3], TILE) {
            // A bias for packed sequences may have more keys than any of them.
            let summed = keys.start.min(sums.rows())..(keys.start + TILE).min(sums.rows());
            staging
                .block_mut(0..columns, summed.len()..tiling.columns(&keys).max(summed.len()))
                .clear();
            kernels.transpose(sums.block(summed, 0..columns), staging.view_mut());
            let result = narrow(&self.dbias, &keys);
            // SAFETY: see the module `cpu`; the patches are disjoint.
            kernels.store(staging.view(), &[1.0; BLOCK], &unsafe { Rows::new(&result, patch) });
        }
    }
}
