//! One thread's work in decoding: a few heads of a sequence, over one split of its keys.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use smallvec::SmallVec;

use super::tile::{Side, Tile};
use crate::cpu::arena::Arena;
use crate::cpu::head::Head;
use crate::cpu::kernels::{
    DECODE_TILE, Groups, Kernels, Rescale, RowSoftmax, Softcap, carry_one, rescale_between,
};
use crate::cpu::matrix::ViewMut;
use crate::cpu::rows::Rows;
use crate::cpu::sizes::KEYS_ABREAST;
use crate::problem::{Problem, logit_scale_log2};

/// A tile makes eight additions to each output. These are [long sums](crate::cpu::long_sum), whose
/// recent parts are in the [`SplitResults`].
const TILES_PER_CARRY: usize = 8;

/// What all splits of a call have in common.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub problem: &'a Problem<'a>,
    pub kernels: &'static dyn Kernels,
    /// The head dims, padded to whole vectors.
    pub key_width: usize,
    pub value_width: usize,
    /// The most rows of the heads that a thread takes together.
    pub rows_per_item: usize,
}

/// The results of those heads.
pub struct SplitResults<'w> {
    /// Not yet divided by the softmax's sum.
    pub out: ViewMut<'w>,
    pub softmax: &'w mut [RowSoftmax],
}

/// Scratch memory.
pub struct Worker<'w> {
    queries: ViewMut<'w>,
    scores: ViewMut<'w>,
    spare: ViewMut<'w>,
    /// The totals of the outputs.
    carried_out: ViewMut<'w>,
    /// A [`RowSoftmax`] for each of their rows: the maximum at the last carry, and the sum's total.
    carried_softmax: ViewMut<'w>,
}

impl<'w> Worker<'w> {
    pub fn new(job: &Job, arena: &mut Arena<'w>) -> Self {
        let rows = job.rows_per_item.next_multiple_of(KEYS_ABREAST);
        Self {
            queries: arena.spread(rows, job.key_width),
            scores: arena.matrix(rows, DECODE_TILE, DECODE_TILE),
            spare: arena.spread(DECODE_TILE, job.key_width.max(job.value_width)),
            carried_out: arena.matrix(rows, job.value_width, job.value_width),
            carried_softmax: arena.matrix(rows, RowSoftmax::WORDS, RowSoftmax::WORDS),
        }
    }

    /// Each head has `pitch` rows in every matrix.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    pub unsafe fn attend(
        &mut self,
        job: &Job,
        sequence: usize,
        pitch: usize,
        keys: &Range<usize>,
        key_heads: Range<usize>,
        mut results: SplitResults,
    ) {
        let Job { problem, kernels, key_width, value_width, .. } = *job;
        let heads: SmallVec<[Head; 8]> =
            key_heads.clone().map(|index| Head::of_group(problem, sequence, index)).collect();
        let groups = Groups { rows: heads[0].rows(), pitch };
        for (index, head) in heads.iter().enumerate() {
            let selection = head.select_rows(&(0..groups.rows));
            let mut queries =
                self.queries.block_mut(index * pitch..(index + 1) * pitch, 0..key_width);
            // SAFETY: the caller's promise, and this is only read.
            kernels.load(&unsafe { Rows::new(&problem.q, &selection) }, queries.view_mut());
            kernels.scale(queries.view_mut(), problem.scale.sign);
            kernels.pack_columns(queries);
        }
        results.out.clear();
        results.softmax.fill(RowSoftmax::EMPTY);

        let factor = logit_scale_log2(problem.logit_scale());
        let locate = |index| Tile::new(problem, &heads[0].sequence, keys, index);
        let (tiles, mut next) = (keys.len().div_ceil(DECODE_TILE), locate(0));
        let is_long = tiles > TILES_PER_CARRY;
        if is_long {
            self.carried_out.top_mut(results.out.rows()).clear();
            cast_slice_mut(self.carried_softmax.dense_words()).fill(RowSoftmax::EMPTY);
        }
        for index in 1..=tiles {
            let tile = next;
            if index < tiles {
                next = locate(index);
            }
            // SAFETY: the caller's promise.
            unsafe {
                let k =
                    tile.rows(&next, problem, Side::Keys, &key_heads, key_width, &mut self.spare);
                kernels.score_cached(self.scores.view_mut(), self.queries.view(), groups, &k);
                self.make_logits(job, &heads, pitch, &tile, keys);
                kernels.absorb_rows(
                    self.scores.view_mut(),
                    groups,
                    factor,
                    results.softmax,
                    results.out.view_mut(),
                );
                let v = tile.rows(
                    &next,
                    problem,
                    Side::Values,
                    &key_heads,
                    value_width,
                    &mut self.spare,
                );
                kernels.add_cached(results.out.view_mut(), self.scores.view(), groups, &v);
            }
            if is_long && (index % TILES_PER_CARRY == 0 || index == tiles) {
                self.carry(job, factor, &mut results);
            }
        }
        if is_long {
            let totals = self.carried_out.top(results.out.rows());
            kernels.add_rows(results.out, totals, 1.0);
            results.softmax.copy_from_slice(
                &cast_slice_mut(self.carried_softmax.dense_words())[..totals.rows()],
            );
        }
    }

    /// Brings the totals to each row's present maximum, and carries `recent` into them.
    fn carry(&mut self, job: &Job, factor: f32, recent: &mut SplitResults) {
        let totals: &mut [RowSoftmax] = cast_slice_mut(self.carried_softmax.dense_words());
        for (row, (total, softmax)) in totals.iter_mut().zip(&mut *recent.softmax).enumerate() {
            let rescale = rescale_between(total.maximum, softmax.maximum, factor);
            total.maximum = softmax.maximum;
            carry_one(&mut total.sum, rescale, &mut softmax.sum);
            job.kernels.carry(
                self.carried_out.block_mut(row..row + 1, 0..job.value_width),
                Rescale::All(rescale),
                recent.out.block_mut(row..row + 1, 0..job.value_width),
            );
        }
    }

    /// # Safety
    ///
    /// As for [`attend`](Self::attend).
    unsafe fn make_logits(
        &mut self,
        job: &Job,
        heads: &[Head],
        pitch: usize,
        tile: &Tile,
        split: &Range<usize>,
    ) {
        let Job { problem, kernels, .. } = *job;
        let (logits, rows) = (&problem.logits, heads[0].rows());
        let unit = if logits.are_scores() && logits.softcap.is_none() {
            problem.scale.magnitude
        } else {
            1.0
        };
        if unit != 1.0 || problem.descales.k.is_some() {
            for (head, first) in heads.iter().zip((0..).step_by(pitch)) {
                kernels.scale(
                    self.scores.block_mut(first..first + rows, 0..DECODE_TILE),
                    unit * head.descale(&problem.descales.k),
                );
            }
        }
        if let Some(cap) = logits.softcap {
            let scores = self.scores.top_mut((heads.len() * pitch).next_multiple_of(KEYS_ABREAST));
            kernels.cap(scores, Softcap::new(problem.scale.magnitude, cap), None);
        }

        let hides_any = tile.reach().end > split.end || !heads[0].all_see(&tile.reach());
        if !hides_any && logits.alibi_slopes.is_none() {
            return;
        }
        let keys = tile.keys.map(|key| key as i32);
        for (head, first) in heads.iter().zip((0..).step_by(pitch)) {
            for (row, (position, query_head)) in head.select_scores(&(0..rows)).places().enumerate()
            {
                let scores = self.scores.row_mut(first + row);
                if let Some(slopes) = &logits.alibi_slopes {
                    // SAFETY: the caller's promise.
                    let slope: f32 =
                        unsafe { slopes.element([head.sequence.index, 0, query_head, 0]) };
                    let on_diagonal = (head.diagonal + position as isize) as i32;
                    scores
                        .iter_mut()
                        .zip(keys)
                        .for_each(|(x, key)| *x -= slope * (key - on_diagonal).abs() as f32);
                }
                if hides_any {
                    let seen = head.keys_seen_exactly(&(row..row + 1));
                    let seen = seen.start as i32..seen.end.min(split.end) as i32;
                    scores.iter_mut().zip(keys).for_each(|(x, key)| {
                        *x = if seen.contains(&key) { *x } else { f32::NEG_INFINITY }
                    });
                }
            }
        }
    }
}
