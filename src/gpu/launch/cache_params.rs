//! The arguments of the kernels that use a cache. Each struct mirrors its namesake in
//! `hip/base/cache_params.h`, field for field.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use super::grid::Grid;
use super::params::{Elements, Format, Indices, Params, Rows, or_null};
use super::pieces::arguments;
use crate::problem::{self, Cache, GRANULE, Latent, Lengths, MAX_SEQUENCE, Problem};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CacheLayout {
    table: Elements,
    lengths: Indices,
    left_padding: Indices,
    lengths_are_starts: u32,
    length: i32,
    appended: i32,
    capacity: i32,
    pages: u32,
    page_size: u32,
    entry_factor: u32,
    entry_shift: u32,
    format: Format,
    is_absent: u32,
}

impl CacheLayout {
    /// For the decode kernels in a call without a cache.
    pub fn absent(problem: &Problem) -> Self {
        let (pages, format) = (problem.batch as u32, problem.dtype.into());
        Self { pages, format, is_absent: 1, ..Self::zeroed() }
    }

    pub fn new(problem: &Problem, cache: &Cache) -> Self {
        let [pages, page_size, ..] = problem.k.shape;
        let (lengths, length) = match &cache.lengths {
            Lengths::Same(length) => (Indices::zeroed(), *length),
            Lengths::Each(lengths) | Lengths::Gaps(lengths) => (lengths.into(), 0),
        };
        // A sequence that would leave the rotary table counts as overflowing.
        let (rotary, appended) = (cache.append.and_then(|append| append.rotary), cache.appended());
        let rotatable = |x: problem::Rotary| {
            (x.cos.shape[1] + appended).saturating_sub(x.reach(problem.queries, appended))
        };
        let capacity = rotary.map_or(usize::MAX, rotatable).min(problem.keys);
        // The latent kernel finds each token by itself, and the pages of its lists have any size.
        let has_granules = capacity > page_size && cache.latent.is_none();
        let (entry_factor, entry_shift) =
            if has_granules { reciprocal(page_size / GRANULE) } else { (0, 0) };
        Self {
            table: or_null(&cache.table),
            lengths,
            left_padding: or_null(&cache.left_padding),
            lengths_are_starts: matches!(cache.lengths, Lengths::Gaps(_)).into(),
            length: length as i32,
            appended: cache.appended() as i32,
            capacity: capacity as i32,
            pages: pages as u32,
            page_size: page_size.min(capacity) as u32,
            entry_factor,
            entry_shift,
            format: if cache.latent.is_some() { problem.dtype } else { problem.k.dtype }.into(),
            is_absent: 0,
        }
    }
}

/// The factor and the shift that divide the number of any granule by `divisor`, since GPUs have no
/// scalar division.
fn reciprocal(divisor: usize) -> (u32, u32) {
    let shift = (MAX_SEQUENCE / GRANULE).ilog2() + divisor.next_power_of_two().ilog2();
    ((1u64 << shift).div_ceil(divisor as u64) as u32, shift)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DecodeParams {
    pub attention: Params,
    pub cache: CacheLayout,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct LatentParams {
    decode: DecodeParams,
    indices: Elements,
    page_size: u32,
    is_scaled: u32,
}

impl LatentParams {
    pub fn new(mut decode: DecodeParams, problem: &Problem, cache: &Cache) -> Self {
        let page_size = problem.k.shape[1] as u32;
        // The kernel divides by the size of a page. Empty ones count as none.
        decode.cache.pages = if page_size == 0 { 0 } else { decode.cache.pages };
        Self {
            decode,
            indices: or_null(&cache.indices),
            page_size: page_size.max(1),
            is_scaled: (cache.latent == Some(Latent::ScaledFp8)).into(),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Rotary {
    cos: Elements,
    sin: Elements,
    format: Format,
    pairs: u32,
    positions: u32,
    is_interleaved: u32,
}

impl From<problem::Rotary<'_>> for Rotary {
    fn from(problem::Rotary { cos, sin, is_interleaved, .. }: problem::Rotary) -> Self {
        Self {
            cos: (&cos).into(),
            sin: (&sin).into(),
            format: cos.dtype.into(),
            pairs: cos.shape[3] as u32,
            positions: cos.shape[1] as u32,
            is_interleaved: is_interleaved.into(),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct AppendParams {
    pub cache: CacheLayout,
    pub rotary: Rotary,
    pub k: Elements,
    pub v: Elements,
    pub k_cache: Elements,
    pub v_cache: Elements,
    pub k_descale: Elements,
    pub v_descale: Elements,
    pub q: Elements,
    pub rotated_q: Elements,
    pub key_rows: u64,
    pub query_rows: u64,
    pub grid: Grid,
    pub format: Format,
    pub queries: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub value_dim: u32,
    pub rotated_columns: u32,
    pub queries_advance: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CombineParams {
    pub call: Params,
    pub parts: Rows,
    pub part_states: Elements,
    pub format: Format,
    pub padding: u32,
}

arguments!(
    DecodeParams => attention.grid,
    LatentParams => decode.attention.grid,
    AppendParams => grid,
    CombineParams => call.grid,
);

const _: () = {
    assert!(size_of::<CacheLayout>() == 112 && size_of::<DecodeParams>() == 1528);
    assert!(offset_of!(AppendParams, k) == 208 && size_of::<AppendParams>() == 584);
    assert!(size_of::<LatentParams>() == 1576 && size_of::<CombineParams>() == 1504);
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reciprocal_divides_every_sheet_exactly() {
        let last = MAX_SEQUENCE / GRANULE - 1;
        for divisor in (1..2000).chain([65_537, last]) {
            let ((factor, shift), top) = (reciprocal(divisor), last / divisor * divisor);
            for granule in [0, divisor - 1, divisor, top - 1, top, last] {
                assert_eq!(
                    (granule as u64 * u64::from(factor)) >> shift,
                    (granule / divisor) as u64
                );
            }
        }
    }
}
