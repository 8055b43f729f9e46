//! The operations on tiles.

mod arrange;
mod cached_rows;
mod carry;
mod choice;
mod compiled;
mod convert;
mod decode;
mod dropout;
mod exp;
mod format;
mod logits;
mod matrix_unit;
mod product;
mod row_wise;
mod softmax;

pub use cached_rows::{Ahead, CachedRows, DECODE_TILE, Heads, STEP_KEYS, Step};
pub use carry::{Rescale, carry_one, rescale_between};
pub use choice::{available, fastest, for_decoding};
pub use decode::{Groups, RowSoftmax, padded_rows};
pub use dropout::Counters;
pub use logits::{Alibi, Softcap};
pub use matrix_unit::{MatrixKernels, SIDE};
pub use product::{Left, Update};
pub use softmax::{DeltaTerms, RunningSoftmax, SavedSoftmax};

use super::lookahead::Lookahead;
use super::matrix::{View, ViewMut};
use super::rows::Rows;
use super::sizes::{BLOCK, PerRow};
use crate::problem::scaled_fp8::BYTES;
use crate::{DType, bf16};

/// One instruction set's kernels. A call does a tile's worth of work, which hides its dispatch.
///
/// Matrices hold fp32 values, except that an *operand* holds the words that [`product`] takes.
/// Where those are fp32 values too, packing does nothing.
///
/// [`product`]: Self::product
pub trait Kernels: Sync {
    fn name(&self) -> &'static str;
    fn lanes(&self) -> usize;
    /// The columns of a product's register tile.
    fn panel_width(&self) -> usize;
    fn values_per_word(&self) -> usize;
    /// What computes the products, if vectors do not. Then their left operand must be plain.
    fn matrix_unit(&self) -> Option<&'static dyn MatrixKernels>;
    /// For when this thread's products end, or pause for long.
    fn release(&self) {
        self.matrix_unit().inspect(|unit| unit.release());
    }
    /// Kernels that multiply pairs take only bf16.
    fn takes(&self, dtype: DType) -> bool {
        self.values_per_word() == 1 || dtype == DType::BF16
    }

    /// Widens `from` into `to`, and fills what is left of `to` with zeros. A mask becomes 0 and -inf.
    fn load(&self, from: &Rows, to: ViewMut);
    /// Like [`load`](Self::load), into a left operand for sums over the head dim.
    fn load_operand(&self, from: &Rows, to: ViewMut);
    /// Widens a token of a latent cache in fp8, and prefetches a `later` one.
    fn widen_token(&self, token: &[u8; BYTES], to: &mut [bf16], later: &[u8; BYTES]);
    /// Multiplies each row by its factor and rounds it once, to nearest even.
    fn store(&self, from: View, factors: &[f32], to: &Rows);

    /// Both sides must be whole vectors.
    fn transpose(&self, from: View, to: ViewMut);
    /// Makes the top of `matrix` an operand for sums over its rows.
    fn pack_rows(&self, matrix: ViewMut);
    /// Makes the left of `matrix` an operand for sums over its columns.
    fn pack_columns(&self, matrix: ViewMut);

    /// Here and below, rows are whole vectors.
    fn clear(&self, matrix: ViewMut);
    fn scale(&self, matrix: ViewMut, factor: f32);
    /// The largest magnitude in each row, or NaN.
    fn row_bounds(&self, matrix: View, bounds: &mut PerRow);
    fn row_dots(&self, a: View, b: View, dots: &mut PerRow);

    /// Updates `target`, an even number of rows of whole vectors, with `left · right`, and
    /// advances `ahead` meanwhile.
    fn product(
        &self,
        target: ViewMut,
        update: Update,
        left: Left,
        right: View,
        ahead: &mut Lookahead,
    );
    /// The same for matrices of fp32 values.
    fn float_product(
        &self,
        target: ViewMut,
        update: Update,
        left: Left,
        right: View,
        ahead: &mut Lookahead,
    );

    /// Does nothing but the multiply-adds of a product, `steps` times over. Returns how many
    /// operations that was.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    fn spin(&self, steps: usize) -> usize;

    /// Takes `scores` into `softmax`, and makes their top an operand of weights for sums over the
    /// keys. Here and below a row is a key, and `factor` takes scores to powers of two.
    fn softmax_step(&self, scores: ViewMut, factor: f32, softmax: &mut RunningSoftmax);
    /// Turns `scores` into P, and adds the sum of `P·(dP - dots)` to `correction`.
    fn probabilities(
        &self,
        scores: ViewMut,
        factor: f32,
        softmax: &SavedSoftmax,
        dp: View,
        dots: &PerRow,
        correction: &mut [f64; BLOCK],
    );
    /// Turns dP into dS.
    fn score_gradients(&self, dp: ViewMut, p: View, delta: &DeltaTerms);
    /// Copies P. If `copy` held the slopes of the softcap, `p` is then multiplied by them.
    fn copy_weights(&self, p: ViewMut, copy: ViewMut, holds_slopes: bool);
    /// Adds `rows` times `factor` to `sums`, which has as many rows, or one for them all.
    fn add_rows(&self, sums: ViewMut, rows: View, factor: f32);

    /// [`carry_one`] for each element.
    fn carry(&self, totals: ViewMut, rescale: Rescale, recent: ViewMut);

    /// Scales and caps `scores`. `slopes` gets the slope of the cap at each.
    fn cap(&self, scores: ViewMut, softcap: Softcap, slopes: Option<ViewMut>);
    /// `first_key` is the key of the first row of `scores`, counted from the place of the block's
    /// first query on the diagonal.
    fn add_alibi(&self, scores: ViewMut, alibi: &Alibi, first_key: isize);
    /// `bias` has a row for each column of `scores`, or one for them all, of whole vectors.
    fn add_bias(&self, scores: ViewMut, bias: View);
    /// Sets to -inf the scores whose bits are 0. The first row has bit number `first_bit`.
    fn hide_by_bits(&self, scores: ViewMut, bits: &[u64; BLOCK], first_bit: usize);

    /// Fills `kept` with a word for each two keys from `first_key` on, whose halves are all ones
    /// where dropout keeps the weight. The keys are whole groups of the generator's.
    fn draw(&self, counters: &Counters, first_key: usize, kept: ViewMut);
    /// Multiplies the kept values by `gain`, and makes the others 0.
    fn drop_values(&self, values: ViewMut, kept: View, gain: f32);
    /// The same for an operand for sums over the keys, without a gain.
    fn drop_weights(&self, weights: ViewMut, kept: View);

    /// The products of a few `queries`, an operand, with a tile of keys. Here and below a row is a
    /// query.
    fn score_cached(&self, scores: ViewMut, queries: View, groups: Groups, keys: &CachedRows);
    /// Takes `scores` into `softmax`, makes them an operand of weights, and brings `out` to their
    /// maximum.
    fn absorb_rows(
        &self,
        scores: ViewMut,
        groups: Groups,
        factor: f32,
        softmax: &mut [RowSoftmax],
        out: ViewMut,
    );
    /// Adds `weights · values` to `out`.
    fn add_cached(&self, out: ViewMut, weights: View, groups: Groups, values: &CachedRows);
}
