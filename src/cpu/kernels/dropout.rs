//! Dropout on tiles with a row per key and a lane per query.
//!
//! This is integer arithmetic, which the compiler vectorises.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::simd::Simd;
use crate::cpu::sizes::BLOCK;
use crate::problem::philox;

/// All that decides which of a block's weights are kept, but for the key.
pub struct Counters {
    pub seed: u64,
    pub threshold: u32,
    pub sequence: u32,
    pub heads: [u32; BLOCK],
    pub queries: [u32; BLOCK],
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name lanes")]
pub fn draw<S: Simd>(_: S, counters: &Counters, first_key: usize, mut kept: ViewMut) {
    const WORDS: usize = philox::KEYS / 2;
    let &Counters { seed, threshold, sequence, ref heads, ref queries } = counters;
    let columns = kept.columns().min(BLOCK);
    let mut rows = [[0; BLOCK]; WORDS];
    for group in 0..kept.rows() / WORDS {
        let key_group = (first_key / philox::KEYS + group) as u32;
        for lane in 0..columns {
            let words = philox::words(seed, sequence, heads[lane], queries[lane], key_group);
            for i in 0..WORDS {
                rows[i][lane] = philox::kept_halves(words[i], threshold);
            }
        }
        for i in 0..WORDS {
            for (to, from) in kept
                .row_mut(group * WORDS + i)
                .chunks_exact_mut(S::LANES)
                .zip(rows[i].chunks_exact(S::LANES))
            {
                to.copy_from_slice(cast_slice(from));
            }
        }
    }
}

#[inline(always)]
pub fn drop_pairs<S: Simd>(simd: S, mut pairs: ViewMut, kept: View) {
    for row in 0..pairs.rows() {
        for column in (0..pairs.columns()).step_by(S::LANES) {
            let (words, kept) = (pairs.load(simd, row, column), kept.load(simd, row, column));
            pairs.store(simd, row, column, masked::<S>(words, kept, |kept| kept));
        }
    }
}

#[inline(always)]
pub fn drop_floats<S: Simd>(simd: S, mut values: ViewMut, kept: View, gain: f32) {
    for key in 0..values.rows() {
        let shift = if key % 2 == 0 { 16 } else { 0 };
        for column in (0..values.columns()).step_by(S::LANES) {
            let scaled = simd.mul(values.load(simd, key, column), simd.splat(gain));
            let kept = kept.load(simd, key / 2, column);
            let scaled = masked::<S>(scaled, kept, |kept| (kept << shift) >> 31);
            values.store(simd, key, column, scaled);
        }
    }
}

/// Clears the bits of each lane of `vector` that `mask`, given that lane of `kept`, leaves out.
#[inline(always)]
fn masked<S: Simd>(vector: S::Vector, kept: S::Vector, mask: impl Fn(i32) -> i32) -> S::Vector {
    let (mut vector, kept) = ([vector], [kept]);
    let (lanes, kept) = (cast_slice_mut::<_, i32>(&mut vector), cast_slice(&kept));
    for lane in 0..S::LANES {
        lanes[lane] &= mask(kept[lane]);
    }
    vector[0]
}
