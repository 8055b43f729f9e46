//! The steps of one block of rows through the backward pass.

use std::ops::Range;

use super::job::{Delta, Job};
use super::key_tile::{KeySums, Operands};
use crate::cpu::arena::Arena;
use crate::cpu::dropout::{self, Kept};
use crate::cpu::head::{Head, Reach};
use crate::cpu::kernels::{Counters, DeltaTerms, Left, SavedSoftmax, Update};
use crate::cpu::logits::{BiasStaging, RowLogits};
use crate::cpu::long_sum::LongSum;
use crate::cpu::lookahead::{Lookahead, Region};
use crate::cpu::matrix::ViewMut;
use crate::cpu::rows::{Rows, Selection};
use crate::cpu::sizes::{BLOCK, PerRow, TILE, relative};
use crate::cpu::sparse::{Route, Visit};
use crate::cpu::tiling::{Dim, Tiling};
use crate::problem::{Strided, logit_scale_log2, row_terms, state};

/// About how many of a block's units its largest element of dO is. The smaller elements then stay
/// normal when multiplied by the least P, which ALiBi reaches in any long row.
const DOUT_IN_UNITS: f32 = 1024.0;
/// The most units that a given term of delta may be. A gradient on the log-sum-exp can be far
/// larger than dO.
const DELTA_IN_UNITS: f32 = (1_u64 << 40) as f32;

pub struct Block<'w> {
    reach: Reach,
    /// Each with its first row in the strips.
    visits: Vec<(Visit, usize)>,
    logits: RowLogits,
    counters: Option<Counters>,
    /// Times the scale's sign.
    queries: Operand<'w>,
    /// In units of `gradient_unit`, as are dP, delta and dS.
    dout: Operand<'w>,
    /// A power of two that follows the largest element of dO. Working in it keeps tiny gradients
    /// from being flushed as subnormal, and huge ones from overflowing on the way.
    gradient_unit: f32,
    dout_bounds: PerRow,
    softmax: SavedSoftmax,
    delta: DeltaTerms,
    /// `dout · out`, which the correction is measured from.
    dots: PerRow,
    /// The correction over the keys and the sink of this call.
    found_correction: [f64; BLOCK],
    /// P times the slope of the softcap. Strips have a row for each key that is visited.
    probabilities: ViewMut<'w>,
    /// P where dropout keeps it, unless `probabilities` is that too.
    weights: Option<ViewMut<'w>>,
    /// dP after the first sweep, and dS during the second.
    score_gradients: ViewMut<'w>,
    /// Transposed, and not yet times the scale.
    dq: Option<LongSum<'w>>,
    /// Likewise.
    mean_key: Option<LongSum<'w>>,
}

/// A block's rows as the right operand of both kinds of product.
struct Operand<'w> {
    /// For sums over the rows.
    plain: ViewMut<'w>,
    /// For sums over the head dim.
    transposed: ViewMut<'w>,
}

/// What a thread's blocks use in turn.
pub struct Scratch<'w> {
    staging: ViewMut<'w>,
    bias: BiasStaging<'w>,
    kept: Kept<'w>,
    /// A tile of dS in two terms, for a matrix unit.
    split: Option<ViewMut<'w>>,
}

impl<'w> Scratch<'w> {
    pub fn new(tiling: &Tiling, arena: &mut Arena<'w>) -> Self {
        Self {
            staging: tiling.staging(arena),
            bias: BiasStaging::new(tiling, arena),
            kept: Kept::new(tiling, arena),
            split: tiling.kernels.matrix_unit().map(|_| tiling.block_wide(arena, TILE)),
        }
    }
}

/// Where a block meets a tile.
struct Overlap {
    visit: Visit,
    /// The visit's, padded.
    keys: Range<usize>,
    /// The rows of those keys.
    in_strips: Range<usize>,
    in_tile: Range<usize>,
    columns: Range<usize>,
}

impl Overlap {
    fn of<'s>(&self, strip: &'s mut ViewMut) -> ViewMut<'s> {
        strip.block_mut(self.in_strips.clone(), self.columns.clone())
    }
}

impl<'w> Block<'w> {
    pub fn new(Job { tiling, tensors, .. }: &Job, arena: &mut Arena<'w>) -> Self {
        let Tiling { problem, key_dim, value_dim, .. } = *tiling;
        let operand = |arena: &mut Arena<'w>, dim: Dim| Operand {
            plain: arena.spread(BLOCK, dim.width),
            transposed: tiling.block_wide(arena, dim.width),
        };
        // Whole vectors of keys, from wherever a tile starts, can be transposed.
        let keys = tiling.keys_per_block() + tiling.kernels.lanes();
        let strip = |arena: &mut Arena<'w>| tiling.block_wide(arena, keys);
        let (results, is_capped) = (tensors.query_results, problem.logits.softcap.is_some());
        // The bias's gradient alone needs P as it is.
        let has_weights = match tensors.key_results {
            Some(_) => is_capped || problem.dropout.is_some(),
            None => is_capped && results.is_some(),
        };
        Self {
            reach: Reach::default(),
            visits: arena.each(0..tiling.tiles_per_block(), |_, _| Default::default()),
            logits: RowLogits::NONE,
            counters: None,
            queries: operand(arena, key_dim),
            dout: operand(arena, value_dim),
            gradient_unit: 1.0,
            dout_bounds: [0.0; BLOCK],
            softmax: SavedSoftmax::EMPTY,
            delta: DeltaTerms::ZERO,
            dots: [0.0; BLOCK],
            found_correction: [0.0; BLOCK],
            probabilities: strip(arena),
            weights: has_weights.then(|| strip(arena)),
            score_gradients: strip(arena),
            dq: results.map(|_| tiling.sums_over_keys(arena, key_dim.width)),
            mean_key: results
                .and_then(|x| x.mean_key)
                .map(|_| tiling.sums_over_keys(arena, key_dim.width)),
        }
    }

    pub fn start(&mut self, job: &Job, head: &Head, rows: Range<usize>, scratch: &mut Scratch) {
        let Job { tiling: tiling @ Tiling { problem, kernels, .. }, tensors, .. } = job;
        let (selection, columns) = (head.select_rows(&rows), tiling.columns(&rows));
        self.reach = Reach::new(head, rows);
        self.list_visits(tiling);
        // SAFETY: see the module `cpu`; these are only read.
        let [q, dout, saved] = unsafe {
            self.logits.start(problem, &self.reach);
            self.counters = dropout::counters(problem, &self.reach);
            [&problem.q, &tensors.dout, &tensors.state].map(|input| Rows::new(input, &selection))
        };

        let mut queries = self.queries.plain.top_mut(columns);
        kernels.load(&q, queries.view_mut());
        kernels.scale(queries, problem.scale.sign);
        kernels.load(&dout, self.dout.plain.top_mut(columns));

        self.softmax = SavedSoftmax::EMPTY;
        for (i, saved) in saved.iter::<f32>().enumerate() {
            self.softmax.set(i, saved.get(state::MAXIMUM), saved.get(state::SUM));
        }
        self.start_delta(job, &selection, &mut scratch.staging);
        self.found_correction = [0.0; BLOCK];
        if problem.sinks.is_some() {
            for i in 0..q.len() {
                self.found_correction[i] -=
                    f64::from(self.sink_probability(tiling, i) * self.dots[i]);
            }
        }
        for Operand { plain, transposed } in [&mut self.queries, &mut self.dout] {
            tiling.transpose_operand(plain.top(columns), transposed);
            kernels.pack_rows(plain.top_mut(columns));
        }
        for sums in self.dq.iter_mut().chain(&mut self.mean_key) {
            sums.start(*kernels, tiling.key_dim.width, columns);
        }
    }

    fn list_visits(&mut self, tiling: &Tiling) {
        let (mut route, mut rows) = (Route::new(tiling, &self.reach), 0);
        self.visits.clear();
        while let Some(visit) = route.next(tiling, &self.reach) {
            let first = rows;
            rows += visit.padded_keys().len();
            self.visits.push((visit, first));
        }
    }

    pub fn visit_from(&self, key: usize) -> Option<&Visit> {
        self.visit_and_row_from(key).map(|(visit, _)| visit)
    }

    pub fn end_of_visits(&self) -> usize {
        self.visits.last().map_or(0, |(visit, _)| visit.keys.end)
    }

    /// Chooses the unit, and brings dO and what is known of delta into it.
    fn start_delta(&mut self, job: &Job, selection: &Selection, staging: &mut ViewMut) {
        let Job { tiling: tiling @ Tiling { kernels, .. }, tensors, .. } = job;
        // SAFETY: see the module `cpu`; these are only read.
        let rows_of = |input| unsafe { Rows::new(input, selection) };
        let columns = tiling.columns(&selection.rows);

        self.delta = DeltaTerms::ZERO;
        let DeltaTerms { from_output, correction } = &mut self.delta;
        match &tensors.delta {
            Delta::Refine { dlse: None, .. } => {}
            Delta::Refine { dlse: Some(dlse), .. } => {
                for (i, dlse) in rows_of(dlse).iter::<f32>().enumerate() {
                    if !self.softmax.is_empty(i) {
                        from_output[i] = -dlse.get(0);
                    }
                }
            }
            Delta::Known { row_terms } => {
                for (i, terms) in rows_of(row_terms).iter::<f32>().enumerate() {
                    from_output[i] = terms.get(row_terms::DELTA);
                    correction[i] = terms.get(row_terms::DELTA_CORRECTION);
                }
            }
        }

        let mut dout = self.dout.plain.top_mut(columns);
        kernels.row_bounds(dout.view(), &mut self.dout_bounds);
        let given = largest_finite(&from_output[..columns]) / DELTA_IN_UNITS;
        let wanted = largest_finite(&self.dout_bounds[..columns]) / DOUT_IN_UNITS;
        self.gradient_unit = power_of_two_below(wanted.max(given));
        let per_unit = self.gradient_unit.recip();
        kernels.scale(dout.view_mut(), per_unit);

        if let Delta::Refine { out, .. } = &tensors.delta {
            let mut staged = staging.block_mut(0..columns, 0..dout.columns());
            kernels.load(&rows_of(out), staged.view_mut());
            kernels.row_dots(dout.view(), staged.view(), &mut self.dots);
        }
        for i in 0..columns {
            from_output[i] = from_output[i] * per_unit + self.dots[i];
            correction[i] *= per_unit;
        }
    }

    /// The first sweep: P and dP for `tile`, and their share of the correction.
    pub fn fill_strips(
        &mut self,
        job: &Job,
        tile: &Operands,
        Scratch { bias, kept, .. }: &mut Scratch,
        ahead: &mut Lookahead,
    ) {
        let tiling @ &Tiling { problem, kernels, key_dim, value_dim, .. } = &job.tiling;
        let Some(overlap) = self.overlap(tiling, &tile.range) else { return };
        let (mut p, mut dp) =
            (overlap.of(&mut self.probabilities), overlap.of(&mut self.score_gradients));
        for (target, left, right, dim) in [
            (&mut p, &tile.keys, &self.queries, key_dim),
            (&mut dp, &tile.values, &self.dout, value_dim),
        ] {
            let words = 0..tiling.words(dim.depth);
            let left = Left::Plain(left.block(overlap.in_tile.clone(), words.clone()));
            let right = right.transposed.block(words, overlap.columns.clone());
            kernels.product(target.view_mut(), Update::Overwrite, left, right, ahead);
        }
        let mut weights = self.weights.as_mut().map(|strip| overlap.of(strip));
        let slopes = weights.as_mut().map(ViewMut::view_mut);
        // SAFETY: see the module `cpu`; the inputs are only read.
        unsafe {
            self.logits.apply(tiling, &self.reach, &overlap.visit, p.view_mut(), slopes, bias)
        };
        let kept = self.counters.as_ref().map(|x| kept.draw(tiling, x, &overlap.keys, p.columns()));
        if let Some(kept) = kept {
            kernels.drop_values(dp.view_mut(), kept, dropout::scale(problem));
        }
        let (factor, correction) =
            (logit_scale_log2(problem.logit_scale()), &mut self.found_correction);
        kernels.probabilities(
            p.view_mut(),
            factor,
            &self.softmax,
            dp.view(),
            &self.dots,
            correction,
        );

        let Some(mut weights) = weights else { return };
        kernels.copy_weights(p, weights.view_mut(), problem.logits.softcap.is_some());
        if let Some(kept) = kept {
            kernels.drop_values(weights, kept, 1.0);
        }
    }

    /// Completes delta, unless it was given or the call has only a part of the keys. In that case
    /// the caller corrects dQ, with the mean key.
    pub fn settle_delta(&mut self, job: &Job) {
        if matches!(job.tensors.delta, Delta::Refine { .. }) && self.mean_key.is_none() {
            self.delta.correction = self.found_correction.map(|correction| correction as f32);
        }
    }

    /// The second sweep's first half: turns dP into dS, and adds the share of `tile` to dQ.
    ///
    /// The rows of dS sum to zero, which cancels whatever the keys have in common, and would not if
    /// dS were rounded to bf16. So this product is in fp32, or on a matrix unit takes dS in two terms.
    pub fn add_query_gradients(
        &mut self,
        job: &Job,
        tile: &Operands,
        Scratch { split, .. }: &mut Scratch,
        ahead: &mut Lookahead,
    ) {
        let tiling @ &Tiling { kernels, key_dim: Dim { depth, .. }, .. } = &job.tiling;
        let Some(overlap) = self.overlap(tiling, &tile.range) else { return };
        let (p, mut ds) =
            (overlap.of(&mut self.probabilities), overlap.of(&mut self.score_gradients));
        kernels.score_gradients(ds.view_mut(), p.view(), &self.delta);
        for (sums, weights, unit) in
            [(&mut self.dq, ds.view(), self.gradient_unit), (&mut self.mean_key, p.view(), 1.0)]
        {
            let Some(sums) = sums else { continue };
            let (keys, mut sums) = (tile.keys_for_dq(), sums.for_addition(kernels));
            let (sums, update) = (sums.top_mut(depth), Update::AddTimes(unit));
            if let Some((matrix_unit, split)) = kernels.matrix_unit().zip(split.as_mut()) {
                let words = tiling.words(overlap.in_tile.start)..tiling.words(overlap.in_tile.end);
                matrix_unit.split(weights, split.view_mut());
                let terms = [0..words.len(), words.len()..2 * words.len()]
                    .map(|rows| split.block(rows, overlap.columns.clone()));
                matrix_unit.product(sums, update, keys.block(0..depth, words), &terms, ahead);
            } else {
                let left = Left::Transposed(keys.block(overlap.in_tile.clone(), 0..depth));
                kernels.float_product(sums, update, left, weights, ahead);
            }
        }
    }

    /// Between the halves, writes dS as the gradient of the bias if it is that.
    pub fn store_bias_gradients(&self, job: &Job, tile: &Range<usize>, scratch: &mut Scratch) {
        let Job { tiling, direct_bias: Some(dbias), .. } = job else { return };
        let Some(Overlap { keys, in_strips, columns, .. }) = self.overlap(tiling, tile) else {
            return;
        };
        let rows = in_strips.start..in_strips.start + tiling.columns(&keys);
        let ds = self.score_gradients.block(rows, columns);
        // SAFETY: see the module `cpu`; each block is in one span only.
        unsafe {
            dbias.store(tiling, &self.reach, &keys, ds, self.gradient_unit, &mut scratch.bias)
        };
    }

    /// The second sweep's second half: adds this block's share to dK and dV.
    pub fn add_key_gradients(
        &mut self,
        job: &Job,
        tile: &Range<usize>,
        sums: &mut KeySums,
        ahead: &mut Lookahead,
    ) {
        let tiling @ Tiling { kernels, .. } = &job.tiling;
        let Some(overlap) = self.overlap(tiling, tile) else { return };
        let words = tiling.words(overlap.columns.len());
        for (sums, strip, right) in [
            (&mut sums.dk, &mut self.score_gradients, &self.queries),
            (&mut sums.dv, self.weights.as_mut().unwrap_or(&mut self.probabilities), &self.dout),
        ] {
            kernels.pack_columns(overlap.of(strip));
            let left = Left::Plain(strip.block(overlap.in_strips.clone(), 0..words));
            let mut sums = sums.for_addition(*kernels);
            let target = sums.block_mut(overlap.in_tile.clone(), 0..sums.columns());
            let update = Update::AddTimes(self.gradient_unit);
            kernels.product(target, update, left, right.plain.top(words), ahead);
        }
    }

    /// A second sweep for the bias: adds dS at `keys` to `sums`, with a row each or one for all.
    pub fn add_bias_gradients(&mut self, job: &Job, keys: &Range<usize>, sums: ViewMut) {
        let tiling @ Tiling { kernels, .. } = &job.tiling;
        let Some(overlap) = self.overlap(tiling, keys) else { return };
        let (p, mut ds) =
            (overlap.of(&mut self.probabilities), overlap.of(&mut self.score_gradients));
        kernels.score_gradients(ds.view_mut(), p.view(), &self.delta);
        kernels.add_rows(sums, ds.top(keys.len()), self.gradient_unit);
    }

    pub fn finish(&mut self, job: &Job, sink_shares: Option<&Strided>, scratch: &mut Scratch) {
        let tiling @ &Tiling { problem, kernels, .. } = &job.tiling;
        let Reach { head, rows, .. } = &self.reach;
        let (selection, columns) = (head.select_rows(rows), tiling.columns(rows));
        // SAFETY: see the module `cpu`; each block is in one span only.
        let rows_of = |result| unsafe { Rows::new(result, &selection) };

        if let Some(dbias) = &job.direct_bias {
            // SAFETY: as above.
            unsafe { dbias.clear_between(&self.reach, self.visits.iter().map(|(x, _)| &x.keys)) };
        }
        if let Some(shares) = sink_shares {
            for (i, mut share) in rows_of(shares).iter().enumerate() {
                let delta = self.delta.from_output[i] + self.delta.correction[i];
                share.set(0, -self.sink_probability(tiling, i) * delta * self.gradient_unit);
            }
        }
        let Some(results) = &job.tensors.query_results else { return };
        for pair in
            [(&mut self.dq, Some(&results.dq)), (&mut self.mean_key, results.mean_key.as_ref())]
        {
            let (Some(sums), Some(result)) = pair else { continue };
            let mut staged = scratch.staging.top_mut(columns);
            kernels.transpose(sums.finish(kernels), staged.view_mut());
            kernels.store(staged.view(), &[problem.scale.value(); BLOCK], &rows_of(result));
        }
        if let Some(result) = &results.row_terms {
            for (i, mut terms) in rows_of(result).iter().enumerate() {
                let correction = self.found_correction[i] as f32 * self.gradient_unit;
                terms.set(row_terms::DELTA, self.delta.from_output[i] * self.gradient_unit);
                terms.set(row_terms::DELTA_CORRECTION, correction);
                terms.set(row_terms::DQ_CORRECTION, correction);
                terms.set(row_terms::DOUT_BOUND, self.dout_bounds[i]);
            }
        }
    }

    /// The parts of the strips that belong to the tile of these keys.
    pub fn regions(&self, job: &Job, tile: &Range<usize>) -> impl Iterator<Item = Region> {
        let rows = self.overlap(&job.tiling, tile).map_or(0..0, |overlap| overlap.in_strips);
        let strips = [&self.probabilities, &self.score_gradients].into_iter().chain(&self.weights);
        strips.map(move |strip| strip.block(rows.clone(), 0..BLOCK).region())
    }

    /// `tile` has all that the block needs of one tile. `None` if that is nothing.
    fn overlap(&self, tiling: &Tiling, tile: &Range<usize>) -> Option<Overlap> {
        let (visit, row) =
            self.visit_and_row_from(tile.start).filter(|(x, _)| x.keys.start < tile.end)?;
        let keys = visit.padded_keys();
        Some(Overlap {
            visit: visit.clone(),
            in_strips: *row..row + keys.len(),
            in_tile: relative(&keys, tile.start),
            columns: 0..tiling.columns(&self.reach.rows),
            keys,
        })
    }

    fn visit_and_row_from(&self, key: usize) -> Option<&(Visit, usize)> {
        self.visits.get(self.visits.partition_point(|(visit, _)| visit.keys.start < key))
    }

    fn sink_probability(&self, Tiling { problem, .. }: &Tiling, row: usize) -> f32 {
        self.softmax.probability(row, self.logits.sink_score(problem, row), problem.logit_scale())
    }
}

fn largest_finite(values: &[f32]) -> f32 {
    // Magnitudes are ordered like their bits, whose maximum the compiler may vectorise.
    let bits = values.iter().map(|value| if value.is_finite() { value.abs().to_bits() } else { 0 });
    f32::from_bits(bits.fold(0, u32::max))
}

/// `bound` rounded down to a power of two whose reciprocal is normal too.
fn power_of_two_below(bound: f32) -> f32 {
    const EXPONENT_BITS: u32 = 0x7f80_0000;
    f32::from_bits(bound.to_bits() & EXPONENT_BITS)
        .clamp(f32::MIN_POSITIVE, f32::MIN_POSITIVE.recip())
}
