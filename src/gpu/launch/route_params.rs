//! The arguments of the kernels that find routes. Each struct mirrors its namesake in
//! `hip/base/route_params.h`, field for field.

use bytemuck::{Pod, Zeroable};

use super::grid::Grid;
use super::params::{Elements, Params};
use super::pieces::arguments;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SurveyParams {
    pub tensor: Elements,
    pub survey: Elements,
    pub grid: Grid,
    pub heads: u32,
    pub queries: i32,
    pub keys: i32,
    pub element_bytes: u32,
    pub hiding_bits: u32,
    pub padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RouteParams {
    pub call: Params,
    /// Of the mask, and of the bias.
    pub surveys: [Elements; 2],
    pub sizes: RouteSizes,
}

/// The remaining fields of that struct, which differ from kernel to kernel.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RouteSizes {
    pub block_rows: i32,
    pub owns_keys: u32,
    pub square_rows: i32,
    pub routes_per_block: u32,
    pub route_count: u32,
    pub spare_runs: u32,
}

arguments!(SurveyParams => grid, RouteParams => call.grid);

const _: () = assert!(size_of::<SurveyParams>() == 112 && size_of::<RouteParams>() == 1520);
