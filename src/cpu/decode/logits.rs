//! Turns the products `q·k` of a few rows with a tile of keys into the scores that softmax takes.

use std::ops::Range;

use super::job::Job;
use crate::cpu::head::Head;
use crate::cpu::kernels::{DECODE_TILE, Softcap};
use crate::cpu::matrix::ViewMut;
use crate::cpu::rows::{Rows, Selection, per_score};
use crate::cpu::sizes::KEYS_ABREAST;

/// Each head has `pitch` rows of `scores`, whose columns past the `keys` become -inf.
///
/// # Safety
///
/// The problem's tensors must be valid host memory.
pub unsafe fn apply(
    job @ Job { problem, kernels, .. }: &Job,
    heads: &[Head],
    pitch: usize,
    keys: &Range<usize>,
    scores: &mut ViewMut,
) {
    scale_and_cap(job, heads, pitch, scores);
    let (logits, rows) = (&problem.logits, heads[0].rows());
    // Each row of the scores, with its sequence, position and query head.
    let places = || {
        heads.iter().enumerate().flat_map(move |(index, head)| {
            let places = head.select_scores(&(0..rows)).places();
            (index * pitch..).zip(places.map(|(at, own)| [head.sequence.index, at, own]))
        })
    };

    if let Some(slopes) = &logits.alibi_slopes {
        for (row, [sequence, position, head]) in places() {
            // SAFETY: the caller's promise.
            let slope: f32 = unsafe { slopes.element([sequence, 0, head, 0]) };
            let on_diagonal = (heads[0].diagonal + position as isize) as i32;
            for (score, key) in scores.row_mut(row).iter_mut().zip(keys.start as i32..) {
                *score -= slope * (key - on_diagonal).abs() as f32;
            }
        }
    }
    for bias in [&logits.bias, &logits.mask].into_iter().flatten() {
        let bias = per_score(problem, bias, keys);
        // Neighbouring rows often share theirs, as with a mask for padding.
        let (mut loaded, mut addends) = (None, [0.0; DECODE_TILE]);
        let mut addends = ViewMut::new(&mut addends, 1, DECODE_TILE, DECODE_TILE);
        for (row, place) in places() {
            let own = std::array::from_fn(|n| if bias.strides[n] == 0 { 0 } else { place[n] });
            if loaded.replace(own) != Some(own) {
                let selection = Selection::one(own);
                // SAFETY: the caller's promise, and the bias is only read.
                kernels.load(&unsafe { Rows::new(&bias, &selection) }, addends.view_mut());
            }
            for (score, &addend) in scores.row_mut(row).iter_mut().zip(addends.view().row(0)) {
                // It hides any score, even inf or NaN.
                *score = if addend == f32::NEG_INFINITY { addend } else { *score + addend };
            }
        }
    }
    if keys.len() < DECODE_TILE || !heads[0].all_see(keys) {
        for row in 0..rows {
            let seen = heads[0].keys_seen_exactly(&(row..row + 1));
            let [start, end] =
                [seen.start, seen.end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
            for index in 0..heads.len() {
                let scores = scores.row_mut(index * pitch + row);
                scores[..start].fill(f32::NEG_INFINITY);
                scores[end..].fill(f32::NEG_INFINITY);
            }
        }
    }
}

fn scale_and_cap(
    Job { problem, kernels, .. }: &Job,
    heads: &[Head],
    pitch: usize,
    scores: &mut ViewMut,
) {
    let (logits, scale) = (&problem.logits, problem.scale.magnitude);
    let unit = if logits.are_scores() && logits.softcap.is_none() { scale } else { 1.0 };
    if unit != 1.0 || problem.descales.k.is_some() {
        for (head, first) in heads.iter().zip((0..).step_by(pitch)) {
            let own = scores.block_mut(first..first + head.rows(), 0..DECODE_TILE);
            kernels.scale(own, unit * head.descale(&problem.descales.k));
        }
    }
    if let Some(cap) = logits.softcap {
        let scores = scores.top_mut((heads.len() * pitch).next_multiple_of(KEYS_ABREAST));
        kernels.cap(scores, Softcap::new(scale, cap), None);
    }
}
