//! Turns a tile of products `q·k` into the scores that softmax takes.

use std::ops::Range;

use super::arena::Arena;
use super::head::Reach;
use super::kernels::{Alibi, Softcap};
use super::matrix::ViewMut;
use super::rows::{Rows, per_score};
use super::sizes::{BLOCK, PerRow, TILE};
use super::sparse::{Visit, row_bits};
use super::tiling::Tiling;
use crate::problem::{Logits, Problem, Strided};

/// What one block's rows add to their scores.
pub struct RowLogits {
    alibi: Alibi,
    /// The position of the first row.
    position: usize,
    /// -inf where there is none.
    pub sinks: PerRow,
}

/// Room for a tile of the bias or the mask, with a row per query.
pub struct BiasStaging<'w>(pub ViewMut<'w>);

impl<'w> BiasStaging<'w> {
    pub fn new(tiling: &Tiling, arena: &mut Arena<'w>) -> Self {
        let Logits { bias, mask, .. } = tiling.problem.logits;
        Self(arena.spread(if bias.or(mask).is_some() { BLOCK } else { 0 }, TILE))
    }
}

impl RowLogits {
    pub const NONE: Self =
        Self { alibi: Alibi::FLAT, position: 0, sinks: [f32::NEG_INFINITY; BLOCK] };

    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    pub unsafe fn start(&mut self, problem: &Problem, Reach { head, rows, .. }: &Reach) {
        let selection = head.select_scores(rows);
        // SAFETY: the caller's promise.
        let of_head =
            |tensor: &Strided, head| unsafe { tensor.element([selection.batch, 0, head, 0]) };
        if let Some(slopes) = &problem.logits.alibi_slopes {
            (self.alibi, self.position) = (Alibi::FLAT, rows.start / selection.heads.len());
            for (i, (position, head)) in selection.places().enumerate() {
                self.alibi.slopes[i] = of_head(slopes, head);
                self.alibi.positions[i] = (position - self.position) as f32;
            }
        }
        if let Some(sinks) = &problem.sinks {
            for (sink, (_, head)) in self.sinks.iter_mut().zip(selection.places()) {
                *sink = of_head(sinks, head);
            }
        }
    }

    pub fn sink_score(&self, problem: &Problem, row: usize) -> f32 {
        sink_score(problem, self.sinks[row])
    }

    /// `scores` has a row for each padded key. `cap_slopes` gets the slope of the softcap, if any.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    pub unsafe fn apply(
        &self,
        tiling @ Tiling { problem, kernels, .. }: &Tiling,
        reach: &Reach,
        visit: &Visit,
        mut scores: ViewMut,
        cap_slopes: Option<ViewMut>,
        staging: &mut BiasStaging,
    ) {
        let (logits, scale, keys) =
            (&problem.logits, problem.scale.magnitude, &visit.padded_keys());
        if let Some(cap) = logits.softcap {
            kernels.cap(scores.view_mut(), Softcap::new(scale, cap), cap_slopes);
        } else if logits.are_scores() {
            kernels.scale(scores.view_mut(), scale);
        }
        if logits.alibi_slopes.is_some() {
            let first_key = keys.start as isize - reach.head.diagonal - self.position as isize;
            kernels.add_alibi(scores.view_mut(), &self.alibi, first_key);
        }
        for bias in logits.bias.iter().chain(logits.mask.iter().filter(|_| visit.is_masked)) {
            // SAFETY: the caller's promise is the same.
            unsafe { add_bias(tiling, reach, keys, bias, scores.view_mut(), staging) };
        }
        if let Some((lists, mask)) = problem.block_lists.as_ref().zip(visit.bit_mask) {
            // SAFETY: the caller's promise is the same.
            let bits = unsafe { row_bits(lists, mask, reach, keys.start) };
            kernels.hide_by_bits(scores.view_mut(), &bits, keys.start % tiling.tile);
        }
        reach.mask(&mut scores, keys);
    }
}

/// Finite if the sink is.
pub fn sink_score(problem: &Problem, sink: f32) -> f32 {
    if sink.is_finite() { (sink / problem.logit_scale()).clamp(f32::MIN, f32::MAX) } else { sink }
}

/// # Safety
///
/// `bias`, which may be a mask, must be valid host memory.
unsafe fn add_bias(
    tiling @ Tiling { problem, kernels, .. }: &Tiling,
    Reach { head, rows, .. }: &Reach,
    keys: &Range<usize>,
    bias: &Strided,
    scores: ViewMut,
    BiasStaging(staging): &mut BiasStaging,
) {
    let bias = per_score(problem, bias, &(keys.start..keys.end.min(head.keys())));
    let all = head.select_scores(rows);
    let distinct = all.distinct_in(&bias);
    // One row may serve them all.
    let (selection, height) =
        if distinct.rows.len() == 1 { (distinct, 1) } else { (all, scores.columns()) };
    let mut staged = staging.block_mut(0..height, 0..tiling.columns(keys));
    // SAFETY: the caller's promise, and the bias is only read.
    kernels.load(&unsafe { Rows::new(&bias, &selection) }, staged.view_mut());
    kernels.add_bias(scores, staged.view());
}
