//! The forward pass over a cache, for sequences with few queries.
//!
//! Those cannot fill a vector's lanes, and their time is that of reading the cache. So here lanes
//! run along the head dim, and each key is read once, in place, for all the rows of its group. A
//! thread takes a *split* of a sequence's keys, for as many heads as it can. The splits follow the
//! lengths and the number of rows in the call, so the thread count changes no bit.

use std::ops::Range;
use std::{iter, mem};

use bytemuck::{cast_slice, cast_slice_mut};

use super::split::{Job, SplitResults, Worker};
use super::tile::has_heads_in_step;
use crate::cpu::arena::Arena;
use crate::cpu::head::Head;
use crate::cpu::kernels::{DECODE_TILE, Kernels, RowSoftmax, padded_rows};
use crate::cpu::logits::sink_score;
use crate::cpu::long_sum::LongSum;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::results::Results;
use crate::cpu::rows::Rows;
use crate::cpu::sequences::Axis;
use crate::cpu::sharing::{share, worth_waking};
use crate::cpu::sizes::cut;
use crate::cpu::softmax_state::{Merged, SoftmaxState};
use crate::device::host_memory;
use crate::gpu::table::MAX_HEAD_DIM;
use crate::problem::{Cache, Problem, Sequences, Workspace, logit_scale_log2};
use crate::{Result, Threads};

/// Above this many rows on a key head, lanes along the queries are faster.
const FEW_ROWS: usize = 32;
/// The fewest keys in a split, unless the caller chooses the splits.
const KEYS_PER_SPLIT: usize = 1024;
/// The most splits of a sequence, likewise.
const MOST_SPLITS: usize = 64;
/// The most rows in all the splits of a call, likewise. It bounds the workspace.
const MOST_SPLIT_ROWS: usize = 8192;
/// The rows of all the heads that a thread takes together, which should stay in the first cache.
const ROWS_PER_ITEM: usize = 64;
/// Merging an element takes about as long as this many multiply-adds.
const WORK_PER_MERGED: usize = 16;

/// Whether a sequence is decoded here, and not by the general forward pass.
pub fn takes(problem: &Problem, sequence: usize) -> bool {
    problem.cache.is_some() && takes_queries(problem, Axis::both(problem)[0].room(sequence).len())
}

pub fn takes_queries(problem: &Problem, queries: usize) -> bool {
    queries <= most_queries(problem)
}

fn most_queries(problem: &Problem) -> usize {
    (FEW_ROWS / problem.group()).max(1)
}

/// The rows that each head of a sequence has in every matrix here, or 0 if it is not decoded here.
fn pitch(problem: &Problem, sequence: usize) -> usize {
    let queries = Axis::both(problem)[0].room(sequence).len();
    if takes_queries(problem, queries) { padded_rows(queries * problem.group()) } else { 0 }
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
}

impl<'a> Decode<'a> {
    /// `None` if no sequence is decoded here.
    pub fn new(
        problem: &'a Problem<'a>,
        cache: &Cache,
        results: Results<'a>,
        kernels: &'static dyn Kernels,
        threads: usize,
    ) -> Option<Self> {
        let Problem { sequences: Sequences { count, queries, .. }, kv_heads, .. } = *problem;
        let (distinct, copies) = if queries.starts.is_some() { (count, 1) } else { (1, count) };
        let pitches = (0..distinct).map(|sequence| pitch(problem, sequence));
        let rows = pitches.clone().sum::<usize>().saturating_mul(copies).saturating_mul(kv_heads);
        let largest_pitch = pitches.max().filter(|_| rows > 0)?;

        let (most, keys_per_split) = match cache.splits {
            Some(splits) => (splits, DECODE_TILE),
            None => (MOST_SPLITS.min(MOST_SPLIT_ROWS / rows), KEYS_PER_SPLIT),
        };
        let splits = most.min(problem.keys.div_ceil(keys_per_split)).max(1);
        let [key_width, value_width] = [problem.head_dim, problem.value_dim]
            .map(|dim| dim.next_multiple_of(kernels.lanes() * kernels.values_per_word()));
        let rows_per_item = ROWS_PER_ITEM.clamp(largest_pitch, largest_pitch * kv_heads);
        Some(Self {
            job: Job { problem, kernels, key_width, value_width, rows_per_item },
            results,
            heads_are_in_step: has_heads_in_step(&problem.k, key_width)
                && has_heads_in_step(&problem.v, value_width),
            rows,
            splits,
            keys_per_split,
            threads: threads.min((count * kv_heads).saturating_mul(splits)),
        })
    }

    /// The same plan for a problem that differs only in where its queries are.
    pub fn with_queries_of<'b>(&'b self, problem: &'b Problem<'b>) -> Decode<'b> {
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
            self.merge_splits(threads, &sequences, parts);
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
        let Job { problem: &Problem { kv_heads, .. }, value_width, .. } = self.job;
        let splits = sequences.iter().flat_map(|x| x.splits().map(move |keys| (x, keys)));
        let runs = splits.flat_map(|(decoded, keys)| {
            cut(0..kv_heads, decoded.heads_per_run).map(move |heads| (decoded, keys.clone(), heads))
        });
        let runs = runs.map(|(decoded, keys, heads)| {
            let words;
            (words, parts) =
                mem::take(&mut parts).split_at_mut(heads.len() * self.words_per_head(decoded));
            (decoded, keys, heads, words)
        });
        share(threads, workers, runs, |worker, (decoded, keys, heads, words)| {
            let rows = heads.len() * decoded.pitch;
            let (out, softmax) = words.split_at_mut(rows * value_width);
            let out = ViewMut::new(out, rows, value_width, value_width);
            let results = SplitResults { out, softmax: cast_slice_mut(softmax) };
            // SAFETY: the caller's promise.
            unsafe {
                worker.attend(&self.job, decoded.sequence, decoded.pitch, &keys, heads, results)
            };
        });
    }

    /// Writes the results from what [`attend_splits`](Self::attend_splits) left in `parts`.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    unsafe fn merge_splits(&self, threads: &dyn Threads, sequences: &[Decoded], mut parts: &[f32]) {
        let Job { problem: problem @ &Problem { kv_heads, .. }, value_width, .. } = self.job;
        let words_of = |x: &Decoded| x.splits().len() * kv_heads * self.words_per_head(x);
        let work = [sequences.iter().map(words_of).sum(), WORK_PER_MERGED];
        let workers = &mut vec![(); worth_waking(threads, &work)];

        let heads = sequences.iter().flat_map(|decoded| {
            let words;
            (words, parts) = parts.split_at(words_of(decoded));
            (0..kv_heads).map(move |key_head| (decoded, key_head, words))
        });
        share(threads, workers, heads, |(), (decoded, key_head, words)| {
            let Decoded { sequence, pitch, heads_per_run, .. } = *decoded;
            let words_per_head = self.words_per_head(decoded);
            let first_of_run = key_head / heads_per_run * heads_per_run;
            let rows_in_run = heads_per_run.min(kv_heads - first_of_run) * pitch;
            let own_row = (key_head - first_of_run) * pitch;
            let parts = words.chunks(kv_heads * words_per_head).map(|words| {
                let run = &words[first_of_run * words_per_head..];
                let (out, softmax) = run.split_at(rows_in_run * value_width);
                let softmax = &softmax[own_row * RowSoftmax::WORDS..][..pitch * RowSoftmax::WORDS];
                (&out[own_row * value_width..], cast_slice(softmax))
            });
            // SAFETY: the caller's promise, and each head is finished once.
            unsafe { self.finish(&Head::of_group(problem, sequence, key_head), parts) };
        });
    }

    /// In the part of one split.
    fn words_per_head(&self, decoded: &Decoded) -> usize {
        decoded.pitch * (self.job.value_width + RowSoftmax::WORDS)
    }

    /// The workers, and room for the *parts*: the results of every head over every split.
    ///
    /// The parts are ordered by sequence, split and run of heads. A run has the output rows of all
    /// its heads, and then their [`RowSoftmax`]es.
    fn carve<'w>(&self, arena: &mut Arena<'w>) -> (Vec<Worker<'w>>, ViewMut<'w>) {
        let words = self.job.value_width + RowSoftmax::WORDS;
        (
            arena.each(0..self.threads, |arena, _| Worker::new(&self.job, arena)),
            arena.matrix(self.rows.saturating_mul(self.splits), words, words),
        )
    }

    /// Cuts a sequence's keys into splits of whole tiles. `None` if it has no work here.
    fn divide(&self, sequence: usize) -> Option<Decoded> {
        let (pitch, head) =
            (pitch(self.job.problem, sequence), Head::of_group(self.job.problem, sequence, 0));
        if pitch == 0 || head.rows() == 0 {
            return None;
        }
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
    unsafe fn finish<'p>(
        &self,
        head: &Head,
        parts: impl Iterator<Item = (&'p [f32], &'p [RowSoftmax])> + Clone,
    ) {
        let Job { problem, kernels, value_width, .. } = self.job;
        let (factor, descale) =
            (logit_scale_log2(problem.logit_scale()), head.descale(&problem.descales.v));
        let [mut recent, mut total] = [[0.0; MAX_HEAD_DIM]; 2];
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
            let states = parts.clone().map(|(_, softmax)| state_of(softmax));
            let all = Merged::new(iter::once(sink_state).chain(states), factor);

            merged.start(kernels, 1, value_width);
            for (out, softmax) in parts.clone() {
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
