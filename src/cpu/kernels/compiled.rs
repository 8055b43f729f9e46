//! The kernels of each instruction set.

use std::marker::PhantomData;

use super::format::{Floats, Format};
use super::{
    Alibi, CachedRows, Counters, DeltaTerms, Groups, Kernels, Left, MatrixKernels, Rescale,
    RowSoftmax, RunningSoftmax, SavedSoftmax, Softcap, Update, arrange, carry, convert, decode,
    dropout, logits, product, row_wise, softmax,
};
use crate::bf16;
use crate::cpu::lookahead::Lookahead;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::rows::Rows;
use crate::cpu::simd::Simd;
use crate::cpu::sizes::{BLOCK, PerRow};
use crate::problem::scaled_fp8::BYTES;

/// The generic kernels, compiled for the instruction set `S` and operands in the format `F`.
pub struct Compiled<S, F>(S, Option<&'static dyn MatrixKernels>, PhantomData<F>);

impl<S: Simd, F: Format<S>> Compiled<S, F> {
    pub fn new(simd: S, matrix_unit: Option<&'static dyn MatrixKernels>) -> Self {
        Self(simd, matrix_unit, PhantomData)
    }
}

/// Calls a generic kernel, inlined into a function that may use the instruction set.
macro_rules! compiled {
    ($self:ident, $kernel:expr, $($argument:expr),*) => {
        $self.0.enter(#[inline(always)] || $kernel($self.0, $($argument),*))
    };
}

impl<S: Simd, F: Format<S>> Kernels for Compiled<S, F> {
    fn name(&self) -> &'static str {
        self.1.map_or(S::NAME, MatrixKernels::name)
    }

    fn lanes(&self) -> usize {
        S::LANES
    }

    fn panel_width(&self) -> usize {
        S::LANES * S::TILE_VECTORS
    }

    fn values_per_word(&self) -> usize {
        if F::PAIRED { 2 } else { 1 }
    }

    fn matrix_unit(&self) -> Option<&'static dyn MatrixKernels> {
        self.1
    }

    fn load(&self, from: &Rows, to: ViewMut) {
        compiled!(self, convert::load, from, to);
    }

    fn load_operand(&self, from: &Rows, to: ViewMut) {
        if F::PAIRED { compiled!(self, convert::load_pairs, from, to) } else { self.load(from, to) }
    }

    fn widen_token(&self, token: &[u8; BYTES], to: &mut [bf16], later: &[u8; BYTES]) {
        compiled!(self, convert::widen_token, token, to, later);
    }

    fn store(&self, from: View, factors: &[f32], to: &Rows) {
        compiled!(self, convert::store, from, factors, to);
    }

    fn transpose(&self, from: View, to: ViewMut) {
        compiled!(self, arrange::transpose, from, to);
    }

    fn pack_rows(&self, matrix: ViewMut) {
        compiled!(self, arrange::pack_rows::<S, F>, matrix);
    }

    fn pack_columns(&self, matrix: ViewMut) {
        compiled!(self, arrange::pack_columns::<S, F>, matrix);
    }

    fn clear(&self, matrix: ViewMut) {
        compiled!(self, row_wise::clear, matrix);
    }

    fn scale(&self, matrix: ViewMut, factor: f32) {
        compiled!(self, row_wise::scale, matrix, factor);
    }

    fn row_bounds(&self, matrix: View, bounds: &mut PerRow) {
        compiled!(self, row_wise::bounds, matrix, bounds);
    }

    fn row_dots(&self, a: View, b: View, dots: &mut PerRow) {
        compiled!(self, row_wise::dots, a, b, dots);
    }

    fn product(
        &self,
        target: ViewMut,
        update: Update,
        left: Left,
        right: View,
        ahead: &mut Lookahead,
    ) {
        if let (Some(unit), Left::Plain(left)) = (self.1, left) {
            return unit.product(target, update, left, &[right], ahead);
        }
        compiled!(self, product::product::<S, F>, target, update, left, right, ahead);
    }

    fn float_product(
        &self,
        target: ViewMut,
        update: Update,
        left: Left,
        right: View,
        ahead: &mut Lookahead,
    ) {
        Compiled::<S, Floats>::new(self.0, None).product(target, update, left, right, ahead);
    }

    fn spin(&self, steps: usize) -> usize {
        if let Some(unit) = self.1 {
            return unit.spin(steps / 8);
        }
        let mut vectors = 0;
        compiled!(self, product::spin::<S, F>, steps, &mut vectors);
        2 * vectors * S::LANES * self.values_per_word()
    }

    fn softmax_step(&self, scores: ViewMut, factor: f32, softmax: &mut RunningSoftmax) {
        compiled!(self, softmax::step::<S, F>, scores, factor, softmax);
    }

    fn probabilities(
        &self,
        scores: ViewMut,
        factor: f32,
        softmax: &SavedSoftmax,
        dp: View,
        dots: &PerRow,
        correction: &mut [f64; BLOCK],
    ) {
        compiled!(self, softmax::probabilities, scores, factor, softmax, dp, dots, correction);
    }

    fn score_gradients(&self, dp: ViewMut, p: View, delta: &DeltaTerms) {
        compiled!(self, softmax::score_gradients, dp, p, delta);
    }

    fn copy_weights(&self, p: ViewMut, copy: ViewMut, holds_slopes: bool) {
        compiled!(self, softmax::copy_weights, p, copy, holds_slopes);
    }

    fn add_rows(&self, sums: ViewMut, rows: View, factor: f32) {
        compiled!(self, row_wise::add_rows, sums, rows, factor);
    }

    fn carry(&self, totals: ViewMut, rescale: Rescale, recent: ViewMut) {
        compiled!(self, carry::carry, totals, rescale, recent);
    }

    fn cap(&self, scores: ViewMut, softcap: Softcap, slopes: Option<ViewMut>) {
        compiled!(self, logits::cap, scores, softcap, slopes);
    }

    fn add_alibi(&self, scores: ViewMut, alibi: &Alibi, first_key: isize) {
        compiled!(self, logits::add_alibi, scores, alibi, first_key);
    }

    fn add_bias(&self, scores: ViewMut, bias: View) {
        compiled!(self, logits::add_bias, scores, bias);
    }

    fn hide_by_bits(&self, scores: ViewMut, bits: &[u64; BLOCK], first_bit: usize) {
        compiled!(self, logits::hide_by_bits, scores, bits, first_bit);
    }

    fn draw(&self, counters: &Counters, first_key: usize, kept: ViewMut) {
        compiled!(self, dropout::draw, counters, first_key, kept);
    }

    fn drop_values(&self, values: ViewMut, kept: View, gain: f32) {
        compiled!(self, dropout::drop_floats, values, kept, gain);
    }

    fn drop_weights(&self, weights: ViewMut, kept: View) {
        if F::PAIRED {
            compiled!(self, dropout::drop_pairs, weights, kept);
        } else {
            self.drop_values(weights, kept, 1.0);
        }
    }

    fn score_cached(&self, scores: ViewMut, queries: View, groups: Groups, keys: &CachedRows) {
        compiled!(self, decode::score::<S, F>, scores, queries, groups, keys);
    }

    fn absorb_rows(
        &self,
        scores: ViewMut,
        groups: Groups,
        factor: f32,
        softmax: &mut [RowSoftmax],
        out: ViewMut,
    ) {
        compiled!(self, decode::absorb::<S, F>, scores, groups, factor, softmax, out);
    }

    fn add_cached(&self, out: ViewMut, weights: View, groups: Groups, values: &CachedRows) {
        compiled!(self, decode::add::<S, F>, out, weights, groups, values);
    }
}
