//! The arguments of the kernels that add up splits. Each struct mirrors its namesake in
//! `hip/base/split_params.h`, field for field.

use bytemuck::{Pod, Zeroable};

use super::grid::Grid;
use super::params::{Elements, Format, Rows};
use super::pieces::arguments;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SplitShape {
    pub grid: Grid,
    pub splits: u32,
    pub batch: u32,
    pub rows: u32,
    pub heads: u32,
    pub row_chunks: u32,
    pub format: Format,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct MergeSplitsParams {
    pub shape: SplitShape,
    pub parts: Rows,
    pub out: Rows,
    pub residual: Rows,
    pub part_states: Elements,
    pub lse: Elements,
    pub state: Elements,
    pub logit_scale: f32,
    pub logit_scale_log2: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SumSplitsParams {
    pub shape: SplitShape,
    pub parts: [Rows; 2],
    pub sums: [Rows; 2],
    pub part_terms: Elements,
    pub row_terms: Elements,
    pub is_capped: u64,
}

arguments!(MergeSplitsParams => shape.grid, SumSplitsParams => shape.grid);

const _: () = assert!(size_of::<MergeSplitsParams>() == 280 && size_of::<SumSplitsParams>() == 280);
