//! The backward pass: five products, an exact delta, and sums in a fixed order.
//!
//! A block sweeps the keys twice. The first sweep keeps its strips of P and dP, which give delta
//! without the rounding of `out`; the second turns them into the three gradients.
//!
//! Each thread is a *team* of its own and takes whole heads. If there are too few, all threads form
//! one team, which takes a few heads abreast and shares out their spans. Every span adds to dK and
//! dV, so spans move through the keys one behind the other, in a [`procession`].

mod block;
mod direct_bias;
mod job;
mod key_tile;
mod procession;
mod sinks;
mod span;
mod summed_bias;
mod teams;

use std::ops::Range;

use smallvec::SmallVec;

use super::arena::Arena;
use super::head::Head;
use super::sharing::{share, share_in_runs};
use super::sizes::cut;
use super::sparse::Spans;
use super::tiling::Tiling;
use crate::problem::Workspace;
use crate::{Result, Threads};
use direct_bias::DirectBias;
use job::Job;
pub use job::{Delta, QueryResults, Tensors};
use key_tile::KeyTile;
use procession::Procession;
use sinks::SinkGradient;
use span::{Span, Worker};
use summed_bias::SummedBias;
use teams::divide_threads;

/// More blocks stream the keys and their gradients through the cache less often, but each needs
/// its own strips.
const MOST_BLOCKS_PER_SPAN: usize = 2;

pub struct Backward<'a> {
    job: Job<'a>,
    teams: usize,
    team_size: usize,
    heads_abreast: usize,
    blocks_per_span: usize,
    summed_bias: Option<SummedBias<'a>>,
}

/// The scratch memory of threads that work together.
struct Team<'w> {
    /// For each head in progress.
    tiles: Vec<Vec<KeyTile<'w>>>,
    processions: Vec<Procession>,
    workers: Vec<Worker<'w>>,
}

impl<'a> Backward<'a> {
    pub fn new(tiling: Tiling<'a>, tensors: Tensors<'a>, threads: usize) -> Self {
        let (heads, per_head) = divide_threads(tiling.whole_heads(), tiling.blocks, threads);
        let (teams, team_size, heads_abreast) =
            if per_head == 1 { (heads, 1, 1) } else { (1, heads * per_head, heads) };
        let blocks_per_span = match tiling.problem.block_lists {
            // Spans are then sorted, which sets the order of sums. So they cannot follow the threads.
            Some(_) => tiling.blocks.clamp(1, MOST_BLOCKS_PER_SPAN),
            None => tiling.blocks_per_span(MOST_BLOCKS_PER_SPAN, 1, per_head),
        };
        let dbias =
            tensors.key_results.and_then(|keys| keys.dbias).filter(|x| !x.shape.contains(&0));
        let job =
            Job { tiling, tensors, direct_bias: dbias.and_then(|x| DirectBias::new(&tiling, x)) };
        // No more threads than have scratch memory already.
        let summed_bias = (dbias.filter(|_| job.direct_bias.is_none()))
            .map(|dbias| SummedBias::new(&job, dbias, (teams * team_size).max(1)));
        Self { job, teams, team_size, heads_abreast, blocks_per_span, summed_bias }
    }

    pub fn workspace_size(&self) -> usize {
        let for_bias =
            Arena::measure(|arena| drop(self.summed_bias.as_ref().map(|x| x.teams(arena))));
        Arena::measure(|arena| drop(self.carve(arena))).max(for_bias)
    }

    /// # Safety
    ///
    /// The problem's tensors and the workspace must be valid host memory.
    pub unsafe fn run(&self, threads: &dyn Threads, workspace: Workspace) -> Result<()> {
        if self.job.tiling.blocks == 0 && self.job.tensors.key_results.is_none() {
            return Ok(());
        }
        // SAFETY: the caller's promise. The first step is done with the workspace before the second.
        unsafe {
            self.differentiate(threads, workspace)?;
            self.summed_bias.iter().try_for_each(|bias| bias.run(threads, workspace))
        }
    }

    fn carve<'w>(&self, arena: &mut Arena<'w>) -> (Vec<Team<'w>>, Option<SinkGradient<'a, 'w>>) {
        let job @ Job { tiling, tensors, .. } = &self.job;
        let worker = |arena: &mut Arena<'w>, _| Worker::new(job, self.blocks_per_span, arena);
        let tiles = |arena: &mut Arena<'w>, _| {
            let tiles = cut(0..tiling.extent.keys, tiling.tile);
            arena.each(tiles, |arena, keys| KeyTile::new(job, keys.len(), arena))
        };
        let teams = arena.each(0..self.teams, |arena, _| Team {
            tiles: arena.each(0..self.heads_abreast, tiles),
            processions: arena.each(0..self.heads_abreast, |_, _| Procession::default()),
            workers: arena.each(0..self.team_size, worker),
        });
        let dsinks = tensors.key_results.and_then(|results| results.dsinks);
        (teams, dsinks.map(|dsinks| SinkGradient::new(tiling.problem, dsinks, arena)))
    }

    /// All gradients but that of a summed bias.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn differentiate(&self, threads: &dyn Threads, workspace: Workspace) -> Result<()> {
        let job @ Job { tiling, .. } = &self.job;
        // SAFETY: the caller's promise.
        let (mut teams, mut sinks) = unsafe { Arena::carve(workspace, |arena| self.carve(arena))? };
        let order = Spans::new(tiling, self.blocks_per_span)?;
        let sink_shares = sinks.as_mut().map(|sinks| sinks.start(tiling.problem));
        let (rounds, run) = (cut(0..tiling.heads, self.heads_abreast), tiling.heads_per_run());
        share_in_runs(threads, &mut teams, rounds, run, |team, round| {
            let Team { tiles, processions, workers } = team;
            let heads: SmallVec<[Head; 1]> = round.map(|index| tiling.head(index)).collect();
            let with_keys = tiles_with_keys(&heads, tiles, tiling.tile);
            share(threads, workers, with_keys, |_, (head, tile, keys)| tile.start(job, head, keys));
            // Spans join their procession as they are handed out, and so in order.
            let spans = in_rotation(heads.iter().map(|head| order.of(head.clone())))
                .map(|(index, span)| (&tiles[index], processions[index].join(), span));
            share(threads, workers, spans, |worker, (tiles, place, (head, rows))| {
                let span = Span { job, head: &head, tiles, place };
                span.differentiate(worker, rows, sink_shares.as_ref());
            });
            let with_keys = tiles_with_keys(&heads, tiles, tiling.tile);
            share(threads, workers, with_keys, |_, (head, tile, _)| tile.finish(job, head));
            if let Some(dbias) = &job.direct_bias {
                // SAFETY: the caller's promise, and each head goes to one team only.
                heads.iter().for_each(|head| unsafe { dbias.clear_after(head) });
            }
        });
        if let Some(sinks) = sinks {
            // SAFETY: the caller's promise is the same.
            unsafe { sinks.finish() };
        }
        Ok(())
    }
}

/// Each head's tiles, with their keys.
fn tiles_with_keys<'t, 'w>(
    heads: &'t [Head],
    tiles: &'t mut [Vec<KeyTile<'w>>],
    size: usize,
) -> impl Iterator<Item = (&'t Head, &'t mut KeyTile<'w>, Range<usize>)> {
    heads.iter().zip(tiles).flat_map(move |(head, tiles)| {
        tiles.iter_mut().zip(cut(0..head.keys(), size)).map(move |(tile, keys)| (head, tile, keys))
    })
}

/// The first item of each list, then the second of each, and so on, with the index of its list.
fn in_rotation<List: ExactSizeIterator>(
    lists: impl Iterator<Item = List>,
) -> impl Iterator<Item = (usize, List::Item)> {
    let mut lists: SmallVec<[List; 1]> = lists.collect();
    let (count, longest) = (lists.len(), lists.iter().map(List::len).max().unwrap_or(0));
    (0..count * longest).filter_map(move |n| Some((n % count, lists[n % count].next()?)))
}
