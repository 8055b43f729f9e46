//! Products and softmax for a few queries. A row is a query, and a column a key or a dimension.
//!
//! A tile's keys come in steps of a few, and each step is taken for all the heads.

#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast_slice};
use half::{bf16, f16};

use super::cached_rows::{CachedRows, DECODE_TILE, Heads, Run, STEP_KEYS};
use super::convert::Widen;
use super::exp::exp2;
use super::format::Format;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::{DType, F8E4M3, F8E4M3Fnuz};

/// The most rows, and vectors of each, that are summed in registers at once.
const ABREAST: usize = 4;

/// The rows that the kernels touch for so many: a run of three counts as four.
pub fn padded_rows(rows: usize) -> usize {
    rows + usize::from(rows % ABREAST == 3)
}

/// Each head has `pitch` rows of a matrix, and uses the first `rows`.
#[derive(Clone, Copy)]
pub struct Groups {
    pub rows: usize,
    pub pitch: usize,
}

/// One row's online softmax.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowSoftmax {
    pub maximum: f32,
    pub sum: f32,
}

impl RowSoftmax {
    pub const EMPTY: Self = Self { maximum: f32::NEG_INFINITY, sum: 0.0 };
    pub const WORDS: usize = size_of::<Self>() / size_of::<f32>();
}

/// What a product does with one step of one head, for `ROWS` rows from `row` on.
trait StepProduct {
    /// # Safety
    ///
    /// Those rows must be in its matrices, and `step` must be readable rows of its `width`.
    unsafe fn run<T: Widen, const ROWS: usize>(
        &self,
        row: usize,
        key: usize,
        step: [*const T; STEP_KEYS],
        ahead: Run,
    );
}

/// `rows` is the least that the matrices of `product` have.
#[inline(always)]
fn for_each_step<S: Simd, F: Format<S>>(
    simd: S,
    product: impl StepProduct,
    rows: usize,
    groups: Groups,
    cached: &CachedRows,
) {
    #[inline(always)]
    fn of<T: Widen>(
        simd: impl Simd,
        product: impl StepProduct,
        rows: usize,
        groups: Groups,
        cached: &CachedRows,
    ) {
        let CachedRows { steps, ref ahead, width, heads, .. } = *cached;
        assert!(padded_rows(groups.rows) <= groups.pitch && heads.count * groups.pitch <= rows);
        // With one row, the loops over heads and rows would take as long as the arithmetic.
        if heads.count == 1 && groups.rows == 1 && ahead.has_runs {
            let heads = Heads { count: 1, ..heads };
            for (step, addresses) in steps.iter().enumerate() {
                let later = ahead.step(step).unwrap_or(addresses);
                let ahead = ahead.share(simd, later, 0, heads, width * size_of::<T>());
                // SAFETY: the assertion above, and the promise of `CachedRows::new`.
                unsafe {
                    product.run::<T, 1>(0, step * STEP_KEYS, heads.rows(addresses, 0), ahead)
                };
            }
            return;
        }
        for (step, addresses) in steps.iter().enumerate() {
            // At the split's end there is nothing left to prefetch but this very step.
            let later = ahead.step(step).unwrap_or(addresses);
            for head in 0..heads.count {
                let ahead = ahead.share(simd, later, head, heads, width * size_of::<T>());
                let rows = heads.rows(addresses, head);
                let (mut row, key) = (head * groups.pitch, step * STEP_KEYS);
                let end = row + groups.rows;
                // SAFETY: the assertion above, and the promise of `CachedRows::new`.
                unsafe {
                    while row + 2 < end {
                        product.run::<T, ABREAST>(row, key, rows, ahead);
                        row += ABREAST;
                    }
                    match end.saturating_sub(row) {
                        0 => {}
                        1 => product.run::<T, 1>(row, key, rows, ahead),
                        _ => product.run::<T, 2>(row, key, rows, ahead),
                    }
                }
            }
        }
    }
    assert!(cached.width.is_multiple_of(elements_per_vector::<S, F>()));
    match cached.dtype {
        DType::BF16 => of::<bf16>(simd, product, rows, groups, cached),
        DType::F8E4M3 => of::<F8E4M3>(simd, product, rows, groups, cached),
        DType::F8E4M3Fnuz => of::<F8E4M3Fnuz>(simd, product, rows, groups, cached),
        _ if F::PAIRED => unreachable!("only what bf16 holds is multiplied in pairs"),
        DType::F16 => of::<f16>(simd, product, rows, groups, cached),
        DType::F32 => of::<f32>(simd, product, rows, groups, cached),
        other => unreachable!("no cache holds {other}"),
    }
}

const fn elements_per_vector<S: Simd, F: Format<S>>() -> usize {
    if F::PAIRED { 2 * S::LANES } else { S::LANES }
}

/// Vector number `vector` of a cache's row, as an operand.
///
/// # Safety
///
/// It must be readable.
#[inline(always)]
unsafe fn operand<S: Simd, F: Format<S>, T: Widen>(
    simd: S,
    row: *const T,
    vector: usize,
) -> S::Vector {
    let count = elements_per_vector::<S, F>();
    // SAFETY: the caller's promise.
    let elements = unsafe { std::slice::from_raw_parts(row.add(vector * count), count) };
    F::operand(simd, elements)
}

/// A matrix without its bounds, whose checks would take as long as a step's arithmetic.
#[derive(Clone, Copy)]
struct Unchecked {
    words: *mut f32,
    stride: usize,
}

impl Unchecked {
    #[inline(always)]
    fn reading(matrix: View, columns: usize) -> Self {
        assert!(columns <= matrix.columns());
        Self { words: matrix.as_ptr().cast_mut(), stride: matrix.stride() }
    }

    #[inline(always)]
    fn writing(matrix: &mut ViewMut, columns: usize) -> Self {
        assert!(columns <= matrix.columns());
        Self { words: matrix.as_mut_ptr(), stride: matrix.stride() }
    }

    #[inline(always)]
    fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.words.wrapping_add(row * self.stride + column).cast()
    }
}

#[inline(always)]
pub fn score<S: Simd, F: Format<S>>(
    simd: S,
    mut scores: ViewMut,
    queries: View,
    groups: Groups,
    keys: &CachedRows,
) {
    let (rows, vectors) =
        (scores.rows().min(queries.rows()), keys.width / elements_per_vector::<S, F>());
    let scores = Unchecked::writing(&mut scores, DECODE_TILE);
    let queries = Unchecked::reading(queries, vectors * S::LANES);
    for_each_step::<S, F>(
        simd,
        Score::<S, F> { simd, scores, queries, vectors, format: PhantomData },
        rows,
        groups,
        keys,
    );
}

struct Score<S, F> {
    simd: S,
    scores: Unchecked,
    queries: Unchecked,
    vectors: usize,
    format: PhantomData<F>,
}

impl<S: Simd, F: Format<S>> StepProduct for Score<S, F> {
    #[inline(always)]
    unsafe fn run<T: Widen, const ROWS: usize>(
        &self,
        first: usize,
        key: usize,
        keys: [*const T; STEP_KEYS],
        mut ahead: Run,
    ) {
        let simd = self.simd;
        // As many keys at a time as there are registers for their sums.
        let count = STEP_KEYS.min(ABREAST * S::TILE_VECTORS / ROWS);
        for group in 0..STEP_KEYS / count {
            // By row and then by key, so that one round of `totals` gives them all.
            let (in_step, mut sums) = (group * count, [simd.splat(0.0); ABREAST * ABREAST]);
            for vector in 0..self.vectors {
                ahead.advance(simd, count * elements_per_vector::<S, F>() * size_of::<T>());
                let mut queries = [simd.splat(0.0); ROWS];
                for row in 0..ROWS {
                    let query = self.queries.at::<S::Vector>(first + row, vector * S::LANES);
                    // SAFETY: the caller's promise, and `score` has checked the columns.
                    queries[row] = unsafe { query.read_unaligned() };
                }
                for i in 0..count {
                    // SAFETY: the caller's promise, and a row has so many vectors.
                    let loaded = unsafe { operand::<S, F, T>(simd, keys[in_step + i], vector) };
                    for row in 0..ROWS {
                        let sum = &mut sums[row * count + i];
                        *sum = F::mul_add(simd, queries[row], loaded, *sum);
                    }
                }
            }
            let (mut scores, abreast) = ([0.0; ABREAST * ABREAST], S::LANES.min(ROWS * count));
            for n in 0..ROWS * count / abreast {
                totals(simd, &sums[n * abreast..][..abreast], &mut scores[n * abreast..]);
            }
            for row in 0..ROWS {
                let to = self.scores.at::<f32>(first + row, key + in_step);
                // SAFETY: as above, and the slice has so many.
                unsafe {
                    to.copy_from_nonoverlapping(scores[row * count..][..count].as_ptr(), count)
                };
            }
        }
    }
}

/// Writes the sum of each vector's lanes. There are as many vectors as lanes, or half as many, and
/// the order of the additions is the same for both.
#[inline(always)]
fn totals<S: Simd>(simd: S, vectors: &[S::Vector], to: &mut [f32]) {
    let (count, mut sums) = (vectors.len(), [simd.splat(0.0); MAX_LANES]);
    sums[..count].copy_from_slice(vectors);
    for round in 0..count.ilog2() {
        let half = (count / 2) >> round;
        for i in 0..MAX_LANES / 2 {
            if i < half {
                let [low, high] = simd.interleave(sums[i], sums[i + half]);
                sums[i] = simd.add(low, high);
            }
        }
    }
    let lanes: &[f32] = cast_slice(&sums[..1]);
    for i in 0..count {
        to[i] = if count == S::LANES { lanes[i] } else { lanes[i] + lanes[count + i] };
    }
}

/// Turns a tile's scores into weights, and brings `out` to their maximum.
#[inline(always)]
pub fn absorb<S: Simd, F: Format<S>>(
    simd: S,
    mut scores: ViewMut,
    groups: Groups,
    factor: f32,
    softmax: &mut [RowSoftmax],
    mut out: ViewMut,
) {
    for row in (0..softmax.len()).step_by(groups.pitch).flat_map(|first| first..first + groups.rows)
    {
        let (scores, state) = (&mut scores.row_mut(row)[..DECODE_TILE], &mut softmax[row]);
        let mut largest = simd.splat(state.maximum);
        for vector in scores.chunks_exact(S::LANES) {
            largest = simd.max(simd.load(vector), largest);
        }
        let maximum = across_lanes(
            simd,
            largest,
            #[inline(always)]
            |a, b| simd.max(a, b),
        );
        if maximum > state.maximum {
            let rescale = ((state.maximum - maximum) * factor).exp2();
            out.row_mut(row).iter_mut().for_each(|sum| *sum *= rescale);
            *state = RowSoftmax { maximum, sum: state.sum * rescale };
        }

        let (reference, mut sum) = (simd.splat(state.maximum.max(f32::MIN)), simd.splat(0.0));
        for first in (0..DECODE_TILE).step_by(ABREAST * S::LANES) {
            let mut gaps = [simd.splat(0.0); ABREAST];
            for i in 0..ABREAST {
                gaps[i] = simd.mul(
                    simd.sub(simd.load(&scores[first + i * S::LANES..]), reference),
                    simd.splat(factor),
                );
            }
            let weights = exp2(simd, gaps);
            for i in (0..ABREAST).step_by(2) {
                let column = first + i * S::LANES;
                match F::pair_neighbours(simd, weights[i], weights[i + 1]) {
                    Some(pairs) => simd.store(&mut scores[column / 2..], pairs),
                    None => {
                        simd.store(&mut scores[column..], weights[i]);
                        simd.store(&mut scores[column + S::LANES..], weights[i + 1]);
                    }
                }
                sum = simd.add(sum, simd.add(weights[i], weights[i + 1]));
            }
        }
        state.sum += across_lanes(
            simd,
            sum,
            #[inline(always)]
            |a, b| simd.add(a, b),
        );
    }
}

#[inline(always)]
fn across_lanes<S: Simd>(
    simd: S,
    mut vector: S::Vector,
    combine: impl Fn(S::Vector, S::Vector) -> S::Vector,
) -> f32 {
    for _ in 0..S::LANES.ilog2() {
        let [low, high] = simd.interleave(vector, vector);
        vector = combine(low, high);
    }
    cast_slice(std::slice::from_ref(&vector))[0]
}

#[inline(always)]
pub fn add<S: Simd, F: Format<S>>(
    simd: S,
    mut out: ViewMut,
    weights: View,
    groups: Groups,
    values: &CachedRows,
) {
    let (rows, vectors) = (out.rows().min(weights.rows()), values.width / S::LANES);
    let (out, weights) =
        (Unchecked::writing(&mut out, values.width), Unchecked::reading(weights, DECODE_TILE));
    for_each_step::<S, F>(
        simd,
        Add::<S, F> { simd, out, weights, vectors, format: PhantomData },
        rows,
        groups,
        values,
    );
}

struct Add<S, F> {
    simd: S,
    out: Unchecked,
    weights: Unchecked,
    /// Of a row of `out`.
    vectors: usize,
    format: PhantomData<F>,
}

impl<S: Simd, F: Format<S>> StepProduct for Add<S, F> {
    #[inline(always)]
    unsafe fn run<T: Widen, const ROWS: usize>(
        &self,
        row: usize,
        key: usize,
        values: [*const T; STEP_KEYS],
        mut ahead: Run,
    ) {
        let mut vector = 0;
        // SAFETY: the caller's promise, and a row has whole words of vectors.
        unsafe {
            while vector + S::TILE_VECTORS <= self.vectors {
                self.add_vectors::<T, ROWS>(
                    [row, key, vector],
                    S::TILE_VECTORS,
                    values,
                    &mut ahead,
                );
                vector += S::TILE_VECTORS;
            }
            while vector < self.vectors {
                self.add_vectors::<T, ROWS>([row, key, vector], Self::PER_WORD, values, &mut ahead);
                vector += Self::PER_WORD;
            }
        }
    }
}

impl<S: Simd, F: Format<S>> Add<S, F> {
    const PER_WORD: usize = if F::PAIRED { 2 } else { 1 };

    /// # Safety
    ///
    /// As for [`StepProduct::run`], and a row must have `count` vectors from `vector` on.
    #[inline(always)]
    unsafe fn add_vectors<T: Widen, const ROWS: usize>(
        &self,
        [first, key, vector]: [usize; 3],
        count: usize,
        values: [*const T; STEP_KEYS],
        ahead: &mut Run,
    ) {
        let (simd, per_word) = (self.simd, Self::PER_WORD);
        let mut sums = [[simd.splat(0.0); ABREAST]; ROWS];
        // SAFETY: the caller's promise, and `add` has checked the columns.
        unsafe {
            for word in 0..STEP_KEYS / per_word {
                ahead.advance(simd, per_word * count * S::LANES * size_of::<T>());
                let mut loaded = [simd.splat(0.0); ABREAST];
                for i in 0..count / per_word {
                    let rows = &values[word * per_word..];
                    let own = operand::<S, F, T>(simd, rows[0], vector / per_word + i);
                    let partner =
                        operand::<S, F, T>(simd, rows[per_word - 1], vector / per_word + i);
                    loaded[i * per_word..][..per_word]
                        .copy_from_slice(&F::pair_elements(simd, own, partner)[..per_word]);
                }
                for row in 0..ROWS {
                    let weight = simd
                        .splat(self.weights.at::<f32>(first + row, key / per_word + word).read());
                    for i in 0..count {
                        sums[row][i] = F::mul_add(simd, weight, loaded[i], sums[row][i]);
                    }
                }
            }
            for row in 0..ROWS {
                for i in 0..count {
                    let out = self.out.at::<S::Vector>(first + row, (vector + i) * S::LANES);
                    out.write_unaligned(simd.add(out.read_unaligned(), sums[row][i]));
                }
            }
        }
    }
}
