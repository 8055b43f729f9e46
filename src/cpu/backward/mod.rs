//! The backward pass: five products, an exact delta, and sums in a fixed order.
//!
//! A block sweeps the keys twice. The first sweep keeps its strips of P and dP, which give delta
//! without the rounding of `out`; the second turns them into the three gradients.
//!
//! A *team* of threads takes one head at a time and shares out its spans. Every span adds to dK
//! and dV, so spans take turns at each tile, and move through the keys one behind the other.

mod block;
mod key_tile;

use std::ops::Range;

use super::arena::Arena;
use super::lookahead::Lookahead;
use super::matrix::ViewMut;
use super::threads::share;
use super::tiling::{BLOCK, TILE, Tiling, cut};
use crate::problem::Strided;
use block::Block;
use key_tile::KeyTile;

/// More blocks stream the keys and their gradients through the cache less often, but each needs
/// its own strips.
const MOST_BLOCKS_PER_SPAN: usize = 2;

/// What the whole pass, or one of its phases, reads and writes besides `q`, `k` and `v`.
pub struct Tensors {
    pub state: Strided,
    pub dout: Strided,
    pub delta: Delta,
    pub queries: Option<QueryResults>,
    pub keys: Option<KeyResults>,
}

/// Where delta, each row's sum of `P·dP`, comes from.
pub enum Delta {
    /// `dout · out` estimates it, and the first sweep finds the residual.
    Refine { out: Strided },
    /// A query phase has found both.
    Known { row_terms: Strided },
}

pub struct QueryResults {
    pub dq: Strided,
    pub row_terms: Option<Strided>,
    pub mean_key: Option<Strided>,
}

pub struct KeyResults {
    pub dk: Strided,
    pub dv: Strided,
}

pub struct Backward<'a> {
    tiling: Tiling<'a>,
    tensors: Tensors,
    teams: usize,
    team_size: usize,
    blocks_per_span: usize,
}

/// The scratch memory of the threads that work on one head.
pub struct Team<'w> {
    tiles: Vec<KeyTile<'w>>,
    workers: Vec<Worker<'w>>,
}

struct Worker<'w> {
    blocks: Vec<Block<'w>>,
    /// A block's rows on their way to or from the caller's tensors.
    staging: ViewMut<'w>,
}

impl<'a> Backward<'a> {
    pub fn new(tiling: Tiling<'a>, tensors: Tensors, threads: usize) -> Self {
        let (teams, team_size) = form_teams(tiling.heads, tiling.rows.div_ceil(BLOCK), threads);
        let blocks_per_span = tiling.blocks_per_span(MOST_BLOCKS_PER_SPAN, 1, team_size);
        Self { tiling, tensors, teams, team_size, blocks_per_span }
    }

    pub fn teams<'w>(&self, arena: &mut Arena<'w>) -> Vec<Team<'w>> {
        let worker = |arena: &mut Arena<'w>, _| Worker {
            blocks: arena.each(0..self.blocks_per_span, |arena, _| Block::new(self, arena)),
            staging: self.tiling.head_wide(arena, BLOCK),
        };
        let tiles = || cut(0..self.tiling.problem.keys, TILE);
        arena.each(0..self.teams, |arena, _| Team {
            tiles: arena.each(tiles(), |arena, keys| KeyTile::new(self, keys, arena)),
            workers: arena.each(0..self.team_size, worker),
        })
    }

    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    pub unsafe fn run(&self, arena: &mut Arena) {
        share(&mut self.teams(arena), 0..self.tiling.heads, |Team { tiles, workers }, head| {
            share(workers, tiles.iter_mut(), |_, tile| tile.start(self, head));
            let spans = self.tiling.spans(self.blocks_per_span).enumerate();
            share(workers, spans, |worker, (turn, rows)| {
                self.differentiate_span(worker, head, rows, turn, tiles);
            });
            share(workers, tiles.iter_mut(), |_, tile| tile.finish(self, head));
        });
    }

    /// The spans before `turn` have later rows, so each of them visits every tile that this does.
    fn differentiate_span(
        &self,
        Worker { blocks, staging }: &mut Worker,
        head: usize,
        rows: Range<usize>,
        turn: usize,
        tiles: &[KeyTile],
    ) {
        let tiles = &tiles[..self.tiling.keys_seen(&rows).div_ceil(TILE)];
        let blocks = &mut blocks[..rows.len().div_ceil(BLOCK)];
        // Last block first, like the spans, so that their size does not change the order of sums.
        for (block, rows) in blocks.iter_mut().zip(cut(rows, BLOCK).rev()) {
            block.start(self, head, rows, staging);
        }
        self.first_sweep(blocks, tiles);
        blocks.iter_mut().for_each(|block| block.settle_delta(self));
        self.second_sweep(blocks, tiles, turn);
        blocks.iter().for_each(|block| block.finish(self, head, staging));
    }

    fn first_sweep(&self, blocks: &mut [Block], tiles: &[KeyTile]) {
        let ahead = &mut Lookahead::default();
        for (index, tile) in tiles.iter().enumerate() {
            if let Some(next) = tiles.get(index + 1) {
                let strips = blocks.iter().flat_map(|block| block.regions(next));
                ahead.aim_at(next.first_sweep_regions().into_iter().chain(strips));
            }
            blocks.iter_mut().for_each(|block| block.fill_strips(self, tile, ahead));
        }
    }

    fn second_sweep(&self, blocks: &mut [Block], tiles: &[KeyTile], turn: usize) {
        let ahead = &mut Lookahead::default();
        for (index, tile) in tiles.iter().enumerate() {
            if let Some(next) = tiles.get(index + 1) {
                let strips = blocks.iter().flat_map(|block| block.regions(next));
                ahead.aim_at(strips.chain(next.second_sweep_regions()));
            }
            blocks.iter_mut().for_each(|block| block.add_query_gradients(self, tile, ahead));
            let Some(gradients) = &tile.gradients else { continue };
            gradients.update(turn, |sums| {
                for block in &mut *blocks {
                    block.add_key_gradients(self, tile, sums, ahead);
                }
            });
        }
    }
}

/// The number and the size of the teams that finish soonest. Small teams wait less, so a larger
/// one has to promise a clear gain.
fn form_teams(heads: usize, blocks_per_head: usize, threads: usize) -> (usize, usize) {
    const COST_OF_SHARING: f64 = 1.1;
    let time = |&(teams, size): &(usize, usize)| {
        let rounds = heads.div_ceil(teams) as f64 * blocks_per_head.div_ceil(size) as f64;
        if size > 1 { rounds * COST_OF_SHARING } else { rounds }
    };
    (1..=threads.min(heads))
        .rev()
        .map(|teams| (teams, (threads / teams).min(blocks_per_head.max(1))))
        .min_by(|a, b| time(a).total_cmp(&time(b)))
        .unwrap_or((0, 1))
}

#[cfg(test)]
mod tests {
    use super::form_teams;

    #[test]
    fn threads_share_a_head_only_when_heads_would_leave_them_idle() {
        assert_eq!(form_teams(8, 32, 2), (2, 1));
        assert_eq!(form_teams(101, 32, 2), (2, 1));
        assert_eq!(form_teams(1, 32, 2), (1, 2));
        assert_eq!(form_teams(3, 32, 2), (1, 2));
        assert_eq!(form_teams(8, 32, 64), (8, 8));
        assert_eq!(form_teams(3, 1, 8), (3, 1));
    }
}
