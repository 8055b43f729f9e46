//! The kernels of each instruction set, and the choice between them.

use std::marker::PhantomData;

use super::format::{Floats, Format};
use super::{
    Alibi, CachedRows, Counters, DeltaTerms, Groups, Kernels, Left, Rescale, RowSoftmax,
    RunningSoftmax, SavedSoftmax, Softcap, Update, arrange, carry, convert, decode, dropout,
    logits, product, row_wise, softmax,
};
use crate::DType;
use crate::bf16;
use crate::cpu::lookahead::Lookahead;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::rows::Rows;
use crate::cpu::simd::{self, Simd};
use crate::cpu::sizes::{BLOCK, PerRow};
use crate::problem::scaled_fp8::BYTES;

pub fn fastest(dtype: DType) -> &'static dyn Kernels {
    let pays = |kernels: &&dyn Kernels| kernels.values_per_word() == 1 || has_fast_dot_product();
    available(dtype).find(pays).expect("the portable kernels run anywhere")
}

/// AMD's processors issue `vdpbf16ps` as often as a multiply-add, for twice the operations. Intel's
/// take four times as long over it, so widening is faster there.
fn has_fast_dot_product() -> bool {
    #[cfg(target_arch = "x86_64")]
    return simd::avx512::is_amd();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// The kernels that this processor can run on inputs of `dtype`, widest first.
pub fn available(dtype: DType) -> impl Iterator<Item = &'static dyn Kernels> {
    let candidates = [
        #[cfg(target_arch = "x86_64")]
        Compiled::<simd::avx512::Avx512<true>, super::format::Pairs>::detect(),
        #[cfg(target_arch = "x86_64")]
        Compiled::<simd::avx512::Avx512<false>, Floats>::detect(),
        #[cfg(target_arch = "x86_64")]
        Compiled::<simd::avx2::Avx2, Floats>::detect(),
        #[cfg(target_arch = "aarch64")]
        Compiled::<simd::neon::Neon, Floats>::detect(),
        Compiled::<simd::portable::Portable, Floats>::detect(),
        #[cfg(test)]
        Compiled::<simd::model::Avx512Model, super::format::Pairs>::detect(),
    ];
    candidates.into_iter().flatten().filter(move |kernels| kernels.takes(dtype))
}

/// The generic kernels, compiled for the instruction set `S` and operands in the format `F`.
struct Compiled<S, F>(S, PhantomData<F>);

impl<S: Simd, F: Format<S>> Compiled<S, F> {
    fn detect() -> Option<&'static dyn Kernels> {
        // Instruction sets are types without data, so nothing is allocated or leaked.
        const { assert!(size_of::<Self>() == 0) };
        Some(Box::leak(Box::new(Self(S::detect()?, PhantomData))))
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
        S::NAME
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
        Compiled::<S, Floats>(self.0, PhantomData).product(target, update, left, right, ahead);
    }

    fn spin(&self, steps: usize) -> usize {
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
