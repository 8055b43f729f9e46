//! One thread's work in decoding: a few heads of a sequence, over one split of its keys.

use std::mem;
use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::job::Job;
use super::logits;
use super::tile::{Side, Tile, is_in_place};
use crate::cpu::arena::Arena;
use crate::cpu::cache::widened::Widened;
use crate::cpu::head::Head;
use crate::cpu::kernels::{DECODE_TILE, Groups, Rescale, RowSoftmax, carry_one, rescale_between};
use crate::cpu::matrix::ViewMut;
use crate::cpu::rows::{Rows, Selection};
use crate::cpu::sequences::Sequence;
use crate::cpu::sizes::KEYS_ABREAST;
use crate::cpu::sparse::Survey;
use crate::problem::{Problem, logit_scale_log2};

/// A tile makes eight additions to each output. These are [long sums](crate::cpu::long_sum), whose
/// recent parts are in [`Worker::out`].
const TILES_PER_CARRY: usize = 8;

/// The results of one head's rows over one split.
#[derive(Clone, Copy)]
pub struct Part<'w> {
    /// Row after row, and not yet divided by the softmax's sum.
    pub out: &'w [f32],
    pub softmax: &'w [RowSoftmax],
}

/// Scratch memory. The sums are here too, so that no two threads keep writing one cache line.
pub struct Worker<'w> {
    out: ViewMut<'w>,
    /// A [`RowSoftmax`] for each row.
    softmax: ViewMut<'w>,
    queries: ViewMut<'w>,
    scores: ViewMut<'w>,
    spare: ViewMut<'w>,
    widened: Option<Widened<'w>>,
    /// The totals of the outputs.
    carried_out: ViewMut<'w>,
    /// A [`RowSoftmax`] for each of their rows: the maximum at the last carry, and the sum's total.
    carried_softmax: ViewMut<'w>,
}

impl<'w> Worker<'w> {
    pub fn new(job: &Job, arena: &mut Arena<'w>) -> Self {
        let rows = job.rows_per_item.next_multiple_of(KEYS_ABREAST);
        let widened = Widened::new(job.problem, arena, DECODE_TILE);
        let is_in_place = widened.is_some()
            || (is_in_place(&job.problem.k, job.key_width)
                && is_in_place(&job.problem.v, job.value_width));
        Self {
            out: arena.matrix(rows, job.value_width, job.value_width),
            softmax: arena.matrix(rows, RowSoftmax::WORDS, RowSoftmax::WORDS),
            queries: arena.spread(rows, job.key_width),
            scores: arena.matrix(rows, DECODE_TILE, DECODE_TILE),
            spare: arena.spread(
                if is_in_place { 0 } else { DECODE_TILE },
                job.key_width.max(job.value_width),
            ),
            widened,
            carried_out: arena.matrix(rows, job.value_width, job.value_width),
            carried_softmax: arena.matrix(rows, RowSoftmax::WORDS, RowSoftmax::WORDS),
        }
    }

    /// The heads are neighbours in one sequence. Each has `pitch` rows in every matrix.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    pub unsafe fn attend(&mut self, job: &Job, heads: &[Head], pitch: usize, keys: &Range<usize>) {
        let Job { problem, kernels, key_width, value_width, .. } = *job;
        let key_heads = heads[0].key_head..heads[0].key_head + heads.len();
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
        let rows = heads.len() * pitch;
        self.out.top_mut(rows).clear();
        softmaxes(&mut self.softmax).fill(RowSoftmax::EMPTY);

        let factor = logit_scale_log2(problem.logit_scale());
        // A mask hides whole tiles only if they start where those of every other backend do.
        let origin =
            keys.start - if Survey::is_needed(problem) { keys.start % DECODE_TILE } else { 0 };
        let (tiles, sequence) = ((keys.end - origin).div_ceil(DECODE_TILE), &heads[0].sequence);
        let [mut tile, mut next] = [&mut Tile::empty(), &mut Tile::empty()];
        let start_of = |index: usize| (origin + index * DECODE_TILE).clamp(keys.start, keys.end);
        next.locate(problem, sequence, start_of(0)..start_of(1));
        let mut copies = [std::ptr::null(); DECODE_TILE];
        let is_long = tiles > TILES_PER_CARRY;
        if is_long {
            self.carried_out.top_mut(rows).clear();
            softmaxes(&mut self.carried_softmax).fill(RowSoftmax::EMPTY);
        }
        let (mut survey, mut attended) = (Survey::default(), 0);
        for index in 1..=tiles {
            mem::swap(&mut tile, &mut next);
            next.locate(problem, sequence, start_of(index)..start_of(index + 1));
            // SAFETY: the caller's promise.
            if unsafe { is_hidden(problem, sequence, &mut survey, &tile.keys, keys.end) } {
                continue;
            }
            // SAFETY: the caller's promise.
            unsafe {
                let copy;
                let (mut tensors, mut key_heads) = ([&problem.k, &problem.v], key_heads.clone());
                if let Some(widened) = &mut self.widened {
                    copy = widened.fill(kernels, problem, &heads[0], &tile.keys);
                    (tensors, key_heads) = (copy.each_ref(), 0..1);
                    tile.point_at(tensors, [(0, 0..tile.keys.len())]);
                }
                let spare = (&mut self.spare, &mut copies);
                let k = tile.rows(next, tensors, Side::Keys, &key_heads, key_width, spare);
                kernels.score_cached(self.scores.view_mut(), self.queries.view(), groups, &k);
                logits::apply(job, heads, pitch, &tile.keys, &mut self.scores);
                kernels.absorb_rows(
                    self.scores.view_mut(),
                    groups,
                    factor,
                    &mut softmaxes(&mut self.softmax)[..rows],
                    self.out.view_mut(),
                );
                let spare = (&mut self.spare, &mut copies);
                let v = tile.rows(next, tensors, Side::Values, &key_heads, value_width, spare);
                kernels.add_cached(self.out.view_mut(), self.scores.view(), groups, &v);
            }
            attended += 1;
            if is_long && attended % TILES_PER_CARRY == 0 {
                self.carry(job, factor, rows);
            }
        }
        if is_long {
            if attended % TILES_PER_CARRY != 0 {
                self.carry(job, factor, rows);
            }
            kernels.add_rows(self.out.top_mut(rows), self.carried_out.top(rows), 1.0);
            mem::swap(&mut self.softmax, &mut self.carried_softmax);
        }
    }

    /// What [`attend`](Self::attend) has left for its head number `index`.
    pub fn part(&mut self, index: usize, pitch: usize) -> Part<'_> {
        let words = pitch * self.out.columns();
        Part {
            out: &self.out.dense_words()[index * words..][..words],
            softmax: &softmaxes(&mut self.softmax)[index * pitch..][..pitch],
        }
    }

    /// Brings the totals to each row's present maximum, and carries the recent sums into them.
    fn carry(&mut self, job: &Job, factor: f32, rows: usize) {
        let [totals, recent] = [&mut self.carried_softmax, &mut self.softmax].map(softmaxes);
        for (row, (total, softmax)) in totals.iter_mut().zip(&mut recent[..rows]).enumerate() {
            let rescale = rescale_between(total.maximum, softmax.maximum, factor);
            total.maximum = softmax.maximum;
            carry_one(&mut total.sum, rescale, &mut softmax.sum);
            job.kernels.carry(
                self.carried_out.block_mut(row..row + 1, 0..job.value_width),
                Rescale::All(rescale),
                self.out.block_mut(row..row + 1, 0..job.value_width),
            );
        }
    }
}

/// Whether the mask or the bias hides a tile from all rows. `survey` looks ahead, up to the key `end`.
///
/// # Safety
///
/// The problem's tensors must be valid host memory.
unsafe fn is_hidden(
    problem: &Problem,
    sequence: &Sequence,
    survey: &mut Survey,
    tile: &Range<usize>,
    end: usize,
) -> bool {
    if !Survey::is_needed(problem) {
        return false;
    }
    if !survey.covers(tile) {
        // Over every head, since which ones a thread takes together follows the number of threads.
        let rows = 0..sequence.queries.len() * problem.heads;
        let rows = Selection { batch: sequence.index, heads: 0..problem.heads, rows };
        let origin = tile.start - tile.start % DECODE_TILE;
        let keys = origin..end.min(origin + Survey::KEYS);
        // SAFETY: the caller's promise is the same.
        *survey = unsafe { Survey::new(problem, &rows, keys, false) };
    }
    survey.trim(tile).is_none()
}

fn softmaxes<'m>(matrix: &'m mut ViewMut) -> &'m mut [RowSoftmax] {
    cast_slice_mut(matrix.dense_words())
}
