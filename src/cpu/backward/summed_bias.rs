//! The gradient of a bias that scores share, in a pass of its own.
//!
//! Many heads, sequences or blocks may add to one element. A team of threads therefore takes a
//! *patch* of the gradient, repeats the first sweep of every block that adds to it, and rounds the
//! sum once. Blocks add in turns, and no fp32 copy of the whole gradient is needed.

use std::cmp::Reverse;
use std::ops::Range;

use super::block::{Block, Scratch};
use super::job::{Job, Tensors};
use super::key_tile::{Operands, Sweeps};
use super::teams::divide_threads;
use crate::cpu::arena::Arena;
use crate::cpu::head::Head;
use crate::cpu::long_sum::{ADDITIONS_PER_CARRY, LongSum};
use crate::cpu::lookahead::Lookahead;
use crate::cpu::matrix::ViewMut;
use crate::cpu::rows::{Rows, Selection, narrow};
use crate::cpu::sequences::Sequence;
use crate::cpu::sharing::{InTurns, share};
use crate::cpu::sizes::{BLOCK, TILE, cut, relative};
use crate::cpu::tiling::Tiling;
use crate::device::host_memory;
use crate::problem::{Strided, Workspace};
use crate::{Result, Threads};

pub struct SummedBias<'a> {
    job: Job<'a>,
    dbias: Strided<'a>,
    teams: usize,
    team_size: usize,
}

pub struct Team<'w> {
    /// The patch, transposed, in tiles of keys. Only the first row counts if all keys share the bias.
    sums: InTurns<Vec<LongSum<'w>>>,
    staging: ViewMut<'w>,
    workers: Vec<Worker<'w>>,
}

struct Worker<'w> {
    block: Block<'w>,
    tile: Operands<'w>,
    scratch: Scratch<'w>,
}

impl<'a> SummedBias<'a> {
    /// `dbias` must not be empty.
    pub fn new(job @ Job { tiling, .. }: &Job<'a>, dbias: Strided<'a>, threads: usize) -> Self {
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
            tile: Operands::new(job, tiling.extent.keys.min(TILE), arena),
            scratch: Scratch::new(tiling, arena),
        };
        let sums = |arena: &mut Arena<'w>, keys| {
            // Any number of sequences may add to a patch.
            LongSum::carve(arena, usize::MAX, ADDITIONS_PER_CARRY, |arena| {
                tiling.block_wide(arena, tiling.columns(&keys))
            })
        };
        arena.each(0..self.teams, |arena, _| Team {
            sums: InTurns::new(arena.each(cut(keys.clone(), tiling.tile), sums)),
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
        let listed = self.list_sequences()?;
        let [sequences, queries, heads, _] = self.dbias.shape;
        let patches = (0..sequences * heads).flat_map(|index| {
            let (batch, head) = (index / heads, index % heads);
            let patch = move |rows| Selection { batch, heads: head..head + 1, rows };
            cut(0..queries, BLOCK).rev().map(patch)
        });
        share(threads, &mut teams, patches, |Team { sums, staging, workers }, patch| {
            let tiles = self.start(sums.restart(), &patch);
            let blocks = self.blocks_of(&patch, &listed).enumerate();
            share(threads, workers, blocks, |worker, (turn, (head, rows))| {
                self.first_sweep(worker, &head, rows);
                sums.update(turn, |sums| self.add(&mut worker.block, sums));
            });
            self.store(&mut sums.restart()[..tiles], staging, &patch);
        });
        Ok(())
    }

    /// The count of queries and the index of each sequence, longest first if they share the bias. A
    /// patch then stops at the first that is too short to reach it. Looking at them all would take
    /// quadratic time where one sequence is long and many are short.
    fn list_sequences(&self) -> Result<Vec<(Reverse<usize>, usize)>> {
        let Tiling { problem, blocks, .. } = self.job.tiling;
        let count = if blocks == 0 { 0 } else { problem.sequences.count };
        let mut sequences = host_memory::room_for(count)?;
        sequences.extend((0..count).map(|i| (Reverse(Sequence::new(problem, i).queries.len()), i)));
        if self.dbias.shape[0] == 1 {
            sequences.sort_unstable();
        }
        Ok(sequences)
    }

    /// Starts the tiles of `sums` that any block of the patch may add to, and returns their count.
    fn start(&self, sums: &mut [LongSum], patch: &Selection) -> usize {
        let tiling @ &Tiling { problem, kernels, extent, .. } = &self.job.tiling;
        let [sequences, .., keys] = self.dbias.shape;
        let longest = if sequences == 1 {
            extent.keys
        } else {
            Sequence::new(problem, patch.batch).keys.len()
        };
        let tiles = cut(0..keys.min(longest), tiling.tile);
        for (sums, keys) in sums.iter_mut().zip(tiles.clone()) {
            sums.start(kernels, tiling.columns(&keys), BLOCK);
        }
        tiles.len()
    }

    /// The blocks that add to `patch`, each of one query head.
    fn blocks_of(
        &self,
        patch: &Selection,
        sequences: &[(Reverse<usize>, usize)],
    ) -> impl Iterator<Item = (Head, Range<usize>)> + Send {
        let (problem, shape) = (self.job.tiling.problem, self.dbias.shape);
        let sharing = move |axis: usize, own: &Range<usize>, all: usize| {
            if shape[axis] == 1 { 0..all } else { own.start..own.end.min(all) }
        };
        let sequences = sharing(0, &(patch.batch..patch.batch + 1), sequences.len())
            .map(|index| sequences[index])
            .take_while(|&(Reverse(queries), _)| queries > patch.rows.start);
        let heads = sequences.flat_map(move |(_, sequence)| {
            let heads = sharing(2, &patch.heads, problem.heads);
            heads.map(move |head| Head::new(problem, sequence, head..head + 1))
        });
        heads.flat_map(move |head| {
            cut(sharing(1, &patch.rows, head.rows()), BLOCK).map(move |rows| (head.clone(), rows))
        })
    }

    fn first_sweep(&self, worker: &mut Worker, head: &Head, rows: Range<usize>) {
        let (job, Worker { block, tile, scratch }) = (&self.job, worker);
        block.start(job, head, rows, scratch);
        let (mut next, ahead) = (keys_from(block, 0), &mut Lookahead::default());
        while let Some(keys) = next {
            next = keys_from(block, keys.end);
            ahead.aim_at(next.iter().flat_map(|next| head.regions(job.tiling.problem, next)));
            tile.load(job, head, keys, Sweeps::First);
            block.fill_strips(job, tile, scratch, ahead);
        }
        block.settle_delta(job);
        job.tiling.kernels.release();
    }

    fn add(&self, block: &mut Block, sums: &mut [LongSum]) {
        let (tiling, mut from) = (&self.job.tiling, 0);
        while let Some(keys) = keys_from(block, from) {
            let own = if self.dbias.shape[3] == 1 { 0..1 } else { keys.clone() };
            let mut sums = sums[own.start / tiling.tile].for_addition(tiling.kernels);
            let sums = sums.block_mut(relative(&own, tiling.tile_of(own.start).start), 0..BLOCK);
            block.add_bias_gradients(&self.job, &keys, sums);
            from = keys.end;
        }
    }

    fn store(&self, sums: &mut [LongSum], staging: &mut ViewMut, patch: &Selection) {
        let tiling @ &Tiling { kernels, .. } = &self.job.tiling;
        let mut staging = staging.top_mut(tiling.columns(&patch.rows));
        for (tile, keys) in cut(0..self.dbias.shape[3], tiling.tile).enumerate() {
            // A bias may have more keys than its sequences use.
            staging.block_mut(0..patch.rows.len(), 0..tiling.columns(&keys)).clear();
            match sums.get_mut(tile).map(|sums| sums.finish(kernels)) {
                None => {}
                Some(sums) if self.dbias.shape[1] == 1 => {
                    for (key, sum) in staging.row_mut(0)[..sums.rows()].iter_mut().enumerate() {
                        *sum = sums.row(key).iter().copied().map(f64::from).sum::<f64>() as f32;
                    }
                }
                Some(sums) => {
                    let sums = sums.block(0..sums.rows(), 0..staging.rows());
                    kernels.transpose(sums, staging.view_mut());
                }
            }
            let result = narrow(&self.dbias, &keys);
            // SAFETY: see the module `cpu`; the patches are disjoint.
            kernels.store(staging.view(), &[1.0; BLOCK], &unsafe { Rows::new(&result, patch) });
        }
    }
}

fn keys_from(block: &Block, key: usize) -> Option<Range<usize>> {
    block.visit_from(key).map(|visit| visit.keys.clone())
}
