//! The forward pass over a cache, for sequences with few queries.
//!
//! Those cannot fill a vector's lanes, and their time is that of reading the cache. So here lanes
//! run along the head dim, and each key is read once, in place, for all the rows of its group. A
//! thread takes a *split* of a sequence's keys, for as many heads as it can. The splits follow the
//! lengths and the number of rows in the call, so the thread count changes no bit.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::split::{SplitResults, Worker};
use super::tile::has_heads_in_step;
use crate::cpu::arena::Arena;
use crate::cpu::forward::Results;
use crate::cpu::head::Head;
use crate::cpu::kernels::{self, DECODE_TILE, Kernels, RowSoftmax, padded_rows};
use crate::cpu::logits::sink_score;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::rows::{Rows, element};
use crate::cpu::sequences::{Axis, Sequence};
use crate::cpu::sharing::{share, worth_waking};
use crate::cpu::tiling::cut;
use crate::problem::{Cache, MAX_HEAD_DIM, Problem, Workspace, log2_factor};
use crate::{DType, Result, Threads, host_memory};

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

pub struct Decode<'a> {
    pub(super) problem: &'a Problem,
    results: Results,
    pub(super) kernels: &'static dyn Kernels,
    /// The rows that each head has in every matrix here.
    pub(super) pitch: usize,
    /// The head dims, padded to whole vectors.
    pub(super) key_width: usize,
    pub(super) value_width: usize,
    pub(super) heads_per_item: usize,
    splits: usize,
    keys_per_split: usize,
    threads: usize,
}

impl<'a> Decode<'a> {
    /// `queries` is the most that any sequence has, and is not 0.
    pub fn new(
        problem: &'a Problem,
        cache: &Cache,
        results: Results,
        kernels: &'static dyn Kernels,
        queries: usize,
        threads: usize,
    ) -> Self {
        let pitch = padded_rows(queries.min(most_queries(problem)) * problem.group());
        let heads = problem.sequences.count * problem.kv_heads;
        let (most, keys_per_split) = match cache.splits {
            Some(splits) => (splits, DECODE_TILE),
            None => {
                (MOST_SPLITS.min(MOST_SPLIT_ROWS / heads.saturating_mul(pitch)), KEYS_PER_SPLIT)
            }
        };
        let splits = most.min(problem.keys.div_ceil(keys_per_split)).max(1);
        let [key_width, value_width] = [problem.head_dim, problem.value_dim]
            .map(|dim| dim.next_multiple_of(kernels.lanes() * kernels.values_per_word()));
        let in_step =
            has_heads_in_step(&problem.k, key_width) && has_heads_in_step(&problem.v, value_width);
        let heads_per_item =
            if in_step { (ROWS_PER_ITEM / pitch).clamp(1, problem.kv_heads) } else { 1 };
        let threads = threads.min(heads.saturating_mul(splits));
        Self {
            problem,
            results,
            kernels,
            pitch,
            key_width,
            value_width,
            heads_per_item,
            splits,
            keys_per_split,
            threads,
        }
    }

    /// Only a cache of bf16 is multiplied in pairs.
    pub fn fastest_kernels(problem: &Problem) -> &'static dyn Kernels {
        kernels::fastest(if problem.k.dtype == DType::BF16 { DType::BF16 } else { DType::F32 })
    }

    pub fn workspace_size(&self) -> usize {
        Arena::measure(|arena| drop(self.carve(arena)))
    }

    /// # Safety
    ///
    /// The problem's tensors and the workspace must be valid host memory.
    pub unsafe fn run(&self, threads: &dyn Threads, workspace: Workspace) -> Result<()> {
        let Self { problem: problem @ &Problem { kv_heads, .. }, pitch, .. } = *self;
        // SAFETY: the caller's promise.
        let (mut workers, mut parts) =
            unsafe { Arena::carve(workspace, |arena| self.carve(arena))? };
        let taken = |&index: &usize| {
            takes(problem, index) && !Sequence::new(problem, index).queries.is_empty()
        };
        let indices = (0..problem.sequences.count).filter(taken);
        let mut sequences = host_memory::room_for(problem.sequences.count)?;
        sequences.extend(indices.map(|index| (index, self.splits_of(index))));

        let splits = || sequences.iter().flat_map(|(_, splits)| splits.clone());
        let (keys, split_count) = (splits().map(|keys| keys.len()).sum(), splits().count());
        let work = [keys, kv_heads, pitch.max(4), problem.head_dim + problem.value_dim];
        let workers = &mut workers[..worth_waking(threads, &work).min(self.threads)];
        // Fewer heads at a time, if threads would otherwise go without work.
        let heads_per_run =
            self.heads_per_item.min(kv_heads.div_ceil(workers.len().div_ceil(split_count.max(1))));

        let parts = parts.dense_words();
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.attend_splits(threads, workers, &sequences, heads_per_run, parts);
            self.merge_splits(threads, &sequences, heads_per_run, parts);
        }
        Ok(())
    }

    /// Fills `parts`. Each of `sequences` is an index, with the keys of each split.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    unsafe fn attend_splits(
        &self,
        threads: &dyn Threads,
        workers: &mut [Worker],
        sequences: &[(usize, impl Iterator<Item = Range<usize>> + Clone + Send + Sync)],
        heads_per_run: usize,
        parts: &mut [f32],
    ) {
        let Self { problem: &Problem { kv_heads, .. }, pitch, value_width, .. } = *self;
        let [words_per_head, words_per_split, words_per_sequence] = self.part_sizes();
        let sequences = sequences.iter().zip(parts.chunks_mut(words_per_sequence));
        let splits = sequences.flat_map(|((sequence, splits), words)| {
            let splits = splits.clone().zip(words.chunks_mut(words_per_split));
            splits.map(move |(keys, words)| (*sequence, keys, words))
        });
        let runs = splits.flat_map(|(sequence, keys, words)| {
            let words = words.chunks_mut(heads_per_run * words_per_head);
            let runs = cut(0..kv_heads, heads_per_run).zip(words);
            runs.map(move |(heads, words)| (sequence, keys.clone(), heads, words))
        });
        share(threads, workers, runs, |worker, (sequence, keys, heads, words)| {
            let (out, softmax) = words.split_at_mut(heads.len() * pitch * value_width);
            let out = ViewMut::new(out, heads.len() * pitch, value_width, value_width);
            let results = SplitResults { out, softmax: cast_slice_mut(softmax) };
            // SAFETY: the caller's promise.
            unsafe { worker.attend(self, sequence, &keys, heads, results) };
        });
    }

    /// Writes the results from what [`attend_splits`](Self::attend_splits) left in `parts`.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    unsafe fn merge_splits(
        &self,
        threads: &dyn Threads,
        sequences: &[(usize, impl ExactSizeIterator + Sync)],
        heads_per_run: usize,
        parts: &[f32],
    ) {
        let Self { problem: problem @ &Problem { kv_heads, .. }, pitch, value_width, .. } = *self;
        let [words_per_head, words_per_split, words_per_sequence] = self.part_sizes();
        let split_count = sequences.iter().map(|(_, splits)| splits.len()).sum();
        let work = [split_count, kv_heads, words_per_head, WORK_PER_MERGED];
        let workers = &mut vec![(); worth_waking(threads, &work)];

        let sequences = sequences.iter().zip(parts.chunks(words_per_sequence));
        let heads = sequences.flat_map(|((sequence, splits), words)| {
            let splits = words.chunks(words_per_split).take(splits.len());
            (0..kv_heads).map(move |key_head| (*sequence, key_head, splits.clone()))
        });
        share(threads, workers, heads, |(), (sequence, key_head, splits)| {
            let first_of_run = key_head / heads_per_run * heads_per_run;
            let rows_in_run = heads_per_run.min(kv_heads - first_of_run) * pitch;
            let own_row = (key_head - first_of_run) * pitch;
            let parts = splits.map(|words| {
                let run = &words[first_of_run * words_per_head..];
                let (out, softmax) = run.split_at(rows_in_run * value_width);
                let softmax = &softmax[own_row * RowSoftmax::WORDS..][..pitch * RowSoftmax::WORDS];
                (&out[own_row * value_width..], cast_slice(softmax))
            });
            // SAFETY: the caller's promise, and each head is finished once.
            unsafe { self.finish(&Head::of_group(problem, sequence, key_head), parts) };
        });
    }

    /// The words of one head over one split, of all heads over one, and of all over all splits.
    fn part_sizes(&self) -> [usize; 3] {
        let head = self.pitch * (self.value_width + RowSoftmax::WORDS);
        let split = self.problem.kv_heads * head;
        [head, split, self.splits * split]
    }

    /// The workers, and room for the *parts*: the results of every head over every split.
    ///
    /// The parts are ordered by sequence, split and run of heads. A run has the output rows of all
    /// its heads, and then their [`RowSoftmax`]es.
    fn carve<'w>(&self, arena: &mut Arena<'w>) -> (Vec<Worker<'w>>, ViewMut<'w>) {
        let factors =
            [self.problem.sequences.count, self.splits, self.problem.kv_heads, self.pitch];
        let (rows, words) = (
            factors.into_iter().fold(1, usize::saturating_mul),
            self.value_width + RowSoftmax::WORDS,
        );
        (
            arena.each(0..self.threads, |arena, _| Worker::new(self, arena)),
            arena.matrix(rows, words, words),
        )
    }

    /// The keys that a sequence's queries see, in parts of whole tiles.
    fn splits_of(
        &self,
        sequence: usize,
    ) -> impl ExactSizeIterator<Item = Range<usize>> + Clone + use<> {
        let head = Head::of_group(self.problem, sequence, 0);
        let keys = head.keys_seen_exactly(&(0..head.rows()));
        let size = keys.len().div_ceil(self.splits).max(self.keys_per_split);
        cut(keys, size.next_multiple_of(DECODE_TILE))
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
        let Self { problem, kernels, value_width, .. } = *self;
        let (factor, descale) =
            (log2_factor(problem.score_unit()), head.descale(&problem.descales.v));
        for (row, (_, query_head)) in head.select_scores(&(0..head.rows())).places().enumerate() {
            // SAFETY: the caller's promise.
            let sink = problem
                .sinks
                .map_or(f32::NEG_INFINITY, |x| unsafe { element(&x, [0, 0, query_head, 0]) });
            let sink_score = sink_score(problem, sink);
            let maximum =
                parts.clone().map(|(_, softmax)| softmax[row].maximum).fold(sink_score, f32::max);
            let weight = |own: f32| {
                if own == f32::NEG_INFINITY { 0.0 } else { ((own - maximum) * factor).exp2() }
            };

            let (mut merged, mut sum) = ([0.0; MAX_HEAD_DIM], weight(sink_score));
            let mut merged = ViewMut::new(&mut merged, 1, value_width, value_width);
            for (out, softmax) in parts.clone() {
                let weight = weight(softmax[row].maximum);
                sum += weight * softmax[row].sum;
                kernels.add_rows(
                    merged.view_mut(),
                    View::new(&out[row * value_width..], 1, value_width, value_width),
                    weight,
                );
            }
            let selection = head.select_rows(&(row..row + 1));
            let gain = if sum == 0.0 { 0.0 } else { descale / sum };
            // SAFETY: the caller's promise.
            unsafe {
                kernels.store(merged.view(), &[gain], &Rows::new(&self.results.out, &selection));
                self.results.write_softmax(problem, &selection, |_| [maximum, sum, sink]);
            }
        }
    }
}
