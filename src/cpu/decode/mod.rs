//! The forward pass for sequences with few queries.
//!
//! Those cannot fill a vector's lanes, and their time is that of reading the keys. So here lanes
//! run along the head dim, and each key is read once, in place, for all the rows of its group. A
//! thread takes a *split* of a sequence's keys, for as many heads as it can. The splits follow the
//! lengths and the number of rows in the call, so the thread count changes no bit.

mod job;
mod logits;
mod split;
mod tile;

use std::ops::Range;
use std::{iter, mem};

use bytemuck::cast_slice;
use smallvec::SmallVec;

use self::job::Job;
use self::split::{Part, Worker};
use self::tile::has_heads_in_step;
use crate::cpu::arena::Arena;
use crate::cpu::head::Head;
use crate::cpu::kernels::{DECODE_TILE, RowSoftmax, padded_rows};
use crate::cpu::logits::sink_score;
use crate::cpu::long_sum::LongSum;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::results::Results;
use crate::cpu::rows::Rows;
use crate::cpu::sequences::{Axis, Sequence};
use crate::cpu::sharing::{share, worth_waking};
use crate::cpu::sizes::{BLOCK, cut};
use crate::cpu::softmax_state::{Merged, SoftmaxState};
use crate::cpu::tiling::Tiling;
use crate::device::host_memory;
use crate::gpu::table::MAX_HEAD_DIM;
use crate::problem::{Problem, Sequences, Side, Workspace, logit_scale_log2};
use crate::{Result, Threads};

/// Above this many rows on a key head, lanes along the queries are faster.
const FEW_ROWS: usize = 32;
/// The same without a cache and under [`MANY_KEYS`], where a row's setup counts for more.
const FEW_ROWS_ON_FEW_KEYS: usize = 8;
const MANY_KEYS: usize = 256;
/// So many blocks of rows keep the threads busy without splits. A latent cache has up to two blocks
/// of heads for each query, and a prompt with lists of slots has a sequence for each query.
const MANY_BLOCKS: usize = 32;
/// The fewest keys in a split, unless the caller chooses the splits.
const KEYS_PER_SPLIT: usize = 1024;
/// The same where a call has under [`FEW_HEADS`] key heads to share among its threads.
const KEYS_PER_SPLIT_OF_FEW_HEADS: usize = 256;
const FEW_HEADS: usize = 8;
/// The most splits of a sequence, likewise.
const MOST_SPLITS: usize = 64;
/// The most rows in all the splits of a call, likewise and unless it is batch invariant. It bounds
/// the workspace.
const MOST_SPLIT_ROWS: usize = 8192;
/// The rows of all the heads that a thread takes together, which should stay in the first cache.
const ROWS_PER_ITEM: usize = 64;
/// Merging an element takes about as long as this many multiply-adds.
const WORK_PER_MERGED: usize = 16;

/// Whether a sequence is decoded here, and not by the general forward pass. In a batch-invariant
/// call, no other sequence has a say in that.
pub fn takes(problem: &Problem, sequence: &Sequence) -> bool {
    problem.may_decode() && sequence.queries.len() <= most_queries(problem, sequence.keys.len())
}

/// Whether that holds for all of a call's sequences, whatever lengths they use.
pub fn takes_all(Tiling { problem, extent, .. }: &Tiling) -> bool {
    let Side { starts, used, .. } = problem.sequences.keys;
    let fewest_keys = if starts.or(used).is_some() { 0 } else { extent.keys };
    problem.may_decode() && extent.queries <= most_queries(problem, fewest_keys)
}

fn most_queries(problem: &Problem, keys: usize) -> usize {
    let blocks =
        (problem.sequences.count * problem.kv_heads).saturating_mul(problem.group() / BLOCK);
    let is_latent = problem.cache.is_some_and(|cache| cache.latent.is_some());
    if is_latent && blocks >= MANY_BLOCKS && !problem.outline.is_batch_invariant {
        return 0;
    }
    let rows =
        if keys < MANY_KEYS && problem.cache.is_none() { FEW_ROWS_ON_FEW_KEYS } else { FEW_ROWS };
    (rows / problem.group()).max(1)
}

/// The rows that each head of a sequence has in every matrix here.
fn pitch(problem: &Problem, queries: usize) -> usize {
    padded_rows(queries * problem.group())
}

/// The largest that a sequence can have, whatever lengths it uses. It is 0 if that is never decoded.
fn most_pitch(Tiling { problem, extent, .. }: &Tiling, sequence: usize) -> usize {
    let room = Axis::both(problem)[0].room(sequence).len();
    let most = most_queries(problem, extent.keys);
    let may_use_fewer = problem.sequences.queries.used.is_some();
    if room <= most || may_use_fewer { pitch(problem, room.min(most)) } else { 0 }
}

pub struct Decode<'a> {
    job: Job<'a>,
    results: Results<'a>,
    heads_are_in_step: bool,
    /// Of all heads of all sequences.
    rows: usize,
    splits: usize,
    keys_per_split: usize,
    threads: usize,
}

/// A sequence, and how its work is divided.
struct Decoded {
    sequence: usize,
    pitch: usize,
    /// That its queries see.
    keys: Range<usize>,
    keys_per_split: usize,
    /// That a thread takes together.
    heads_per_run: usize,
}

impl Decoded {
    fn splits(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        cut(self.keys.clone(), self.keys_per_split)
    }

    /// With exactly one split, the thread that computes a head also writes its results.
    fn needs_merge(&self) -> bool {
        self.splits().len() != 1
    }
}

impl<'a> Decode<'a> {
    /// `None` if no sequence is decoded here.
    pub fn new(tiling: &Tiling<'a>, results: Results<'a>, threads: usize) -> Option<Self> {
        let &Tiling { problem, kernels, extent, .. } = tiling;
        if !problem.may_decode() {
            return None;
        }
        let Problem { sequences: Sequences { count, queries, .. }, kv_heads, .. } = *problem;
        let (distinct, copies) = if queries.starts.is_some() { (count, 1) } else { (1, count) };
        let pitches = (0..distinct).map(|sequence| most_pitch(tiling, sequence));
        let rows = pitches.clone().sum::<usize>().saturating_mul(copies).saturating_mul(kv_heads);
        let largest_pitch = pitches.max().filter(|_| rows > 0)?;

        let within_bound = MOST_SPLITS.min(MOST_SPLIT_ROWS / rows);
        let (most, keys_per_split) = match problem.cache.and_then(|cache| cache.splits) {
            Some(splits) => (splits, DECODE_TILE),
            None if problem.outline.is_batch_invariant => (MOST_SPLITS, KEYS_PER_SPLIT),
            None if tiling.heads < FEW_HEADS => (within_bound, KEYS_PER_SPLIT_OF_FEW_HEADS),
            None => (within_bound, KEYS_PER_SPLIT),
        };
        let splits = most.min(extent.keys.div_ceil(keys_per_split)).max(1);
        let [key_width, value_width] = [problem.head_dim, problem.value_dim]
            .map(|dim| dim.next_multiple_of(kernels.lanes() * kernels.values_per_word()));
        let heads_are_in_step =
            has_heads_in_step(&problem.k, key_width) && has_heads_in_step(&problem.v, value_width);
        let most_heads = if heads_are_in_step { kv_heads } else { 1 };
        let rows_per_item = ROWS_PER_ITEM.clamp(largest_pitch, largest_pitch * most_heads);
        Some(Self {
            job: Job { problem, kernels, key_width, value_width, rows_per_item },
            results,
            heads_are_in_step,
            rows,
            splits,
            keys_per_split,
            threads: threads.min((count * kv_heads).saturating_mul(splits)),
        })
    }

    /// The same plan for a problem that differs only in where its queries and its lists of slots are.
    pub fn with_inputs_of<'b>(&'b self, problem: &'b Problem<'b>) -> Decode<'b> {
        Decode { job: Job { problem, ..self.job }, ..*self }
    }

    pub fn workspace_size(&self) -> usize {
        Arena::measure(|arena| drop(self.carve(arena)))
    }

    /// # Safety
    ///
    /// The problem's tensors and the workspace must be valid host memory.
    pub unsafe fn run(&self, threads: &dyn Threads, workspace: Workspace) -> Result<()> {
        let problem @ &Problem { kv_heads, .. } = self.job.problem;
        // SAFETY: the caller's promise.
        let (mut workers, mut parts) =
            unsafe { Arena::carve(workspace, |arena| self.carve(arena))? };
        let mut sequences = host_memory::room_for(problem.sequences.count)?;
        sequences.extend((0..problem.sequences.count).filter_map(|index| self.divide(index)));

        let scores = sequences.iter().map(|x| x.keys.len().saturating_mul(x.pitch.max(4)));
        let scores = scores.fold(0, usize::saturating_add);
        let work = [scores, kv_heads, problem.head_dim + problem.value_dim];
        let workers = &mut workers[..worth_waking(threads, &work).min(self.threads)];
        // Fewer heads at a time, if threads would otherwise go without work.
        let splits = sequences.iter().map(|x| x.splits().len()).sum::<usize>().max(1);
        let most_heads = kv_heads.div_ceil(workers.len().div_ceil(splits));
        sequences.iter_mut().for_each(|x| x.heads_per_run = x.heads_per_run.min(most_heads));

        let parts = parts.dense_words();
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.attend_splits(threads, workers, &sequences, parts);
            if sequences.iter().any(Decoded::needs_merge) {
                self.merge_splits(threads, &sequences, parts);
            }
        }
        Ok(())
    }

    /// Fills `parts`.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    unsafe fn attend_splits(
        &self,
        threads: &dyn Threads,
        workers: &mut [Worker],
        sequences: &[Decoded],
        mut parts: &mut [f32],
    ) {
        let problem @ &Problem { kv_heads, .. } = self.job.problem;
        let splits = sequences.iter().flat_map(|x| x.splits().map(move |keys| (x, keys)));
        let runs = splits.flat_map(|(decoded, keys)| {
            cut(0..kv_heads, decoded.heads_per_run).map(move |heads| (decoded, keys.clone(), heads))
        });
        let runs = runs.map(|(decoded, keys, heads)| {
            let words;
            (words, parts) =
                mem::take(&mut parts).split_at_mut(heads.len() * self.words_per_part(decoded));
            (decoded, keys, heads, words)
        });
        share(threads, workers, runs, |worker, (decoded, keys, heads, words)| {
            let heads: SmallVec<[Head; 8]> =
                heads.map(|index| Head::of_group(problem, decoded.sequence, index)).collect();
            // SAFETY: the caller's promise.
            unsafe { worker.attend(&self.job, &heads, decoded.pitch, &keys) };
            for (index, head) in heads.iter().enumerate() {
                let part = worker.part(index, decoded.pitch);
                if decoded.needs_merge() {
                    let size = self.words_per_part(decoded);
                    let (out, softmax) = words[index * size..][..size].split_at_mut(part.out.len());
                    out.copy_from_slice(part.out);
                    softmax.copy_from_slice(cast_slice(part.softmax));
                } else {
                    // SAFETY: the caller's promise, and no other item has this head.
                    unsafe { self.finish(head, iter::once(part)) };
                }
            }
        });
    }

    /// Writes the results from what [`attend_splits`](Self::attend_splits) left in `parts`.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    unsafe fn merge_splits(&self, threads: &dyn Threads, sequences: &[Decoded], mut parts: &[f32]) {
        let Job { problem: problem @ &Problem { kv_heads, .. }, value_width, .. } = self.job;
        let words_of = |x: &Decoded| x.splits().len() * kv_heads * self.words_per_part(x);
        let work = [sequences.iter().map(words_of).sum(), WORK_PER_MERGED];
        let workers = &mut vec![(); worth_waking(threads, &work)];

        let heads = sequences.iter().flat_map(|decoded| {
            let words;
            (words, parts) = parts.split_at(words_of(decoded));
            let heads = if decoded.needs_merge() { kv_heads } else { 0 };
            (0..heads).map(move |key_head| (decoded, key_head, words))
        });
        share(threads, workers, heads, |(), (decoded, key_head, words)| {
            let size = self.words_per_part(decoded);
            let parts = words.chunks(kv_heads * size).map(|words| {
                let own = &words[key_head * size..][..size];
                let (out, softmax) = own.split_at(decoded.pitch * value_width);
                Part { out, softmax: cast_slice(softmax) }
            });
            // SAFETY: the caller's promise, and each head is finished once.
            unsafe { self.finish(&Head::of_group(problem, decoded.sequence, key_head), parts) };
        });
    }

    /// That a [`Part`] takes while it waits for the merge.
    fn words_per_part(&self, decoded: &Decoded) -> usize {
        let rows = if decoded.needs_merge() { decoded.pitch } else { 0 };
        rows * (self.job.value_width + RowSoftmax::WORDS)
    }

    /// The workers, and room for the parts, which are ordered by sequence, split and head.
    fn carve<'w>(&self, arena: &mut Arena<'w>) -> (Vec<Worker<'w>>, ViewMut<'w>) {
        let words = self.job.value_width + RowSoftmax::WORDS;
        let rows = if self.splits > 1 { self.rows.saturating_mul(self.splits) } else { 0 };
        (
            arena.each(0..self.threads, |arena, _| Worker::new(&self.job, arena)),
            arena.matrix(rows, words, words),
        )
    }

    /// Cuts a sequence's keys into splits of whole tiles. `None` if it has no work here.
    fn divide(&self, sequence: usize) -> Option<Decoded> {
        let problem = self.job.problem;
        let head = Head::of_group(problem, sequence, 0);
        if head.rows() == 0 || !takes(problem, &head.sequence) {
            return None;
        }
        let pitch = pitch(problem, head.sequence.queries.len());
        let keys = head.keys_seen_exactly(&(0..head.rows()));
        let size = keys.len().div_ceil(self.splits).max(self.keys_per_split);
        let heads_per_run = if self.heads_are_in_step { self.job.rows_per_item / pitch } else { 1 };
        let keys_per_split = size.next_multiple_of(DECODE_TILE);
        Some(Decoded { sequence, pitch, keys, keys_per_split, heads_per_run })
    }

    /// Merges a head's outputs and softmaxes over its splits, in their order.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory, and no other thread may finish this head.
    unsafe fn finish<'p>(&self, head: &Head, parts: impl Iterator<Item = Part<'p>> + Clone) {
        let Job { problem, kernels, value_width, .. } = self.job;
        let (factor, descale) =
            (logit_scale_log2(problem.logit_scale()), head.descale(&problem.descales.v));
        let (mut recent, mut total) = ([0.0; MAX_HEAD_DIM], [0.0; MAX_HEAD_DIM]);
        let [recent, total] =
            [&mut recent, &mut total].map(|row| ViewMut::new(row, 1, value_width, value_width));
        let mut merged = LongSum::new(recent, Some(total));
        for (row, (_, query_head)) in head.select_scores(&(0..head.rows())).places().enumerate() {
            // SAFETY: the caller's promise.
            let sink = problem
                .sinks
                .map_or(f32::NEG_INFINITY, |x| unsafe { x.element([0, 0, query_head, 0]) });
            let state_of = |softmax: &[RowSoftmax]| {
                let RowSoftmax { maximum, sum, .. } = softmax[row];
                SoftmaxState { maximum, sum }
            };
            let sink_state = SoftmaxState { maximum: sink_score(problem, sink), sum: 1.0 };
            let states = parts.clone().map(|part| state_of(part.softmax));
            let all = Merged::new(iter::once(sink_state).chain(states), factor);

            merged.start(kernels, 1, value_width);
            for Part { out, softmax } in parts.clone() {
                kernels.add_rows(
                    merged.for_addition(kernels),
                    View::new(&out[row * value_width..], 1, value_width, value_width),
                    all.rescale(state_of(softmax)),
                );
            }
            // In float64, since there may be hundreds of splits.
            let (maximum, sum) = (all.maximum, all.sum::<f64>() as f32);
            let selection = head.select_rows(&(row..row + 1));
            let gain = if sum == 0.0 { 0.0 } else { descale / sum };
            // SAFETY: the caller's promise.
            unsafe {
                kernels.store(
                    merged.finish(kernels),
                    &[gain],
                    &Rows::new(&self.results.out, &selection),
                );
                self.results.write_softmax(problem, &selection, |_| [maximum, sum, sink]);
            }
        }
    }
}
