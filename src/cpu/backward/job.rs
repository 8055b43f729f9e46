//! What every part of the backward pass works from.

use super::direct_bias::DirectBias;
use crate::cpu::tiling::Tiling;
use crate::problem::{KeyGradients, Strided};

/// What the whole pass, or one of its phases, reads and writes besides `q`, `k` and `v`.
#[derive(Clone, Copy)]
pub struct Tensors<'a> {
    pub state: Strided<'a>,
    pub dout: Strided<'a>,
    pub delta: Delta<'a>,
    pub query_results: Option<QueryResults<'a>>,
    pub key_results: Option<KeyGradients<'a>>,
}

/// Where delta, each row's sum of `P·dP`, comes from.
#[derive(Clone, Copy)]
pub enum Delta<'a> {
    /// `dout · out` estimates it, and the first sweep finds the correction.
    Refine { out: Strided<'a>, dlse: Option<Strided<'a>> },
    /// A query phase has found both.
    Known { row_terms: Strided<'a> },
}

#[derive(Clone, Copy)]
pub struct QueryResults<'a> {
    pub dq: Strided<'a>,
    pub row_terms: Option<Strided<'a>>,
    pub mean_key: Option<Strided<'a>>,
}

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub tiling: Tiling<'a>,
    pub tensors: Tensors<'a>,
    pub direct_bias: Option<DirectBias<'a>>,
}
