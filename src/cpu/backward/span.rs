//! A span's two sweeps over the tiles that its blocks visit.

use std::ops::Range;

use super::block::{Block, Scratch};
use super::job::Job;
use super::key_tile::{KeyTile, Operands, Sweeps};
use super::procession::Place;
use crate::cpu::arena::Arena;
use crate::cpu::head::Head;
use crate::cpu::lookahead::{Lookahead, Region};
use crate::cpu::sizes::{BLOCK, cut};
use crate::cpu::sparse::first_tile;
use crate::problem::Strided;

/// One thread's scratch memory.
pub struct Worker<'w> {
    blocks: Vec<Block<'w>>,
    scratch: Scratch<'w>,
    /// For tiles that have none of their own.
    operands: Option<Operands<'w>>,
}

/// What a span works on.
pub struct Span<'s, 'w> {
    pub job: &'s Job<'s>,
    pub head: &'s Head,
    pub tiles: &'s [KeyTile<'w>],
    pub place: Place<'s>,
}

impl<'w> Worker<'w> {
    pub fn new(job @ Job { tiling, .. }: &Job, blocks: usize, arena: &mut Arena<'w>) -> Self {
        Self {
            blocks: arena.each(0..blocks, |arena, _| Block::new(job, arena)),
            scratch: Scratch::new(tiling, arena),
            operands: tiling.problem.block_lists.map(|_| Operands::new(job, tiling.tile, arena)),
        }
    }
}

impl<'w> Span<'_, 'w> {
    pub fn differentiate(
        self,
        Worker { blocks, scratch, operands }: &mut Worker<'w>,
        rows: Range<usize>,
        sink_shares: Option<&Strided>,
    ) {
        let (job, blocks) = (self.job, &mut blocks[..rows.len().div_ceil(BLOCK)]);
        // Last block first, like the spans, so that their size does not change the order of sums.
        for (block, rows) in blocks.iter_mut().zip(cut(rows, BLOCK).rev()) {
            block.start(job, self.head, rows, scratch);
        }
        self.head_for(blocks, &self.next_keys(blocks, 0));
        self.first_sweep(blocks, operands, scratch);
        blocks.iter_mut().for_each(|block| block.settle_delta(job));
        self.second_sweep(blocks, operands, scratch);
        blocks.iter_mut().for_each(|block| block.finish(job, sink_shares, scratch));
        job.tiling.kernels.release();
    }

    fn first_sweep(
        &self,
        blocks: &mut [Block],
        own: &mut Option<Operands<'w>>,
        scratch: &mut Scratch,
    ) {
        let (mut next, ahead) = (self.next_keys(blocks, 0), &mut Lookahead::default());
        while let Some(keys) = next {
            next = self.next_keys(blocks, keys.end);
            if let Some(next) = &next {
                let strips = blocks.iter().flat_map(|block| block.regions(self.job, next));
                ahead.aim_at(self.operand_regions(next, Sweeps::First).into_iter().chain(strips));
            }
            let operands = self.operands(keys, own, Sweeps::First);
            blocks
                .iter_mut()
                .for_each(|block| block.fill_strips(self.job, operands, scratch, ahead));
        }
    }

    fn second_sweep(
        &self,
        blocks: &mut [Block],
        own: &mut Option<Operands<'w>>,
        scratch: &mut Scratch,
    ) {
        let (job, mut next, ahead) =
            (self.job, self.next_keys(blocks, 0), &mut Lookahead::default());
        while let Some(keys) = next {
            next = self.next_keys(blocks, keys.end);
            if let Some(next) = &next {
                let strips = blocks.iter().flat_map(|block| block.regions(job, next));
                let [keys, _] = self.operand_regions(next, Sweeps::Second);
                ahead.aim_at(strips.chain([keys]).chain(self.tile(next).gradient_regions));
            }
            let (tile, operands) = (self.tile(&keys), self.operands(keys, own, Sweeps::Second));
            blocks
                .iter_mut()
                .for_each(|block| block.add_query_gradients(job, operands, scratch, ahead));
            blocks.iter().for_each(|block| block.store_bias_gradients(job, &tile.range, scratch));
            if job.tensors.key_results.is_some() {
                self.place.wait_for_turn();
                let sums = &mut tile.gradients().expect("the job has results for the keys");
                blocks
                    .iter_mut()
                    .for_each(|block| block.add_key_gradients(job, &tile.range, sums, ahead));
                self.head_for(blocks, &next);
            }
        }
    }

    /// What the blocks need of the first tile that they visit from this key on.
    fn next_keys(&self, blocks: &[Block], from: usize) -> Option<Range<usize>> {
        first_tile(&self.job.tiling, blocks.iter().filter_map(|block| block.visit_from(from)))
    }

    fn tile(&self, keys: &Range<usize>) -> &KeyTile<'w> {
        &self.tiles[keys.start / self.job.tiling.tile]
    }

    /// Tells the later spans which tiles this one has yet to add to.
    fn head_for(&self, blocks: &[Block], next: &Option<Range<usize>>) {
        let (tile, end) = (self.job.tiling.tile, blocks.iter().map(Block::end_of_visits).max());
        let ahead = next.as_ref().zip(end).map(|(next, end)| next.start / tile..end.div_ceil(tile));
        self.place.head_for(ahead.unwrap_or_default());
    }

    fn operands<'o>(
        &'o self,
        keys: Range<usize>,
        own: &'o mut Option<Operands<'w>>,
        sweep: Sweeps,
    ) -> &'o Operands<'w> {
        self.tile(&keys).operands.as_ref().unwrap_or_else(|| {
            let own = own.as_mut().expect("a worker has operands unless the tiles do");
            own.load(self.job, self.head, keys, sweep);
            own
        })
    }

    /// Where a sweep will find the keys and the values.
    fn operand_regions(&self, keys: &Range<usize>, sweep: Sweeps) -> [Region; 2] {
        let problem = self.job.tiling.problem;
        match &self.tile(keys).operands {
            Some(x) if sweep == Sweeps::First => [x.keys.region(), x.values.region()],
            Some(x) => [x.keys_for_dq().region(), Region::default()],
            None => [&problem.k, &problem.v]
                .map(|tensor| self.head.select_keys(keys).region(tensor).unwrap_or_default()),
        }
    }
}
