//! What all splits of a call have in common.

use crate::cpu::kernels::Kernels;
use crate::problem::Problem;

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub problem: &'a Problem<'a>,
    pub kernels: &'static dyn Kernels,
    /// The head dims, padded to whole vectors.
    pub key_width: usize,
    pub value_width: usize,
    /// The most rows of the heads that a thread takes together.
    pub rows_per_item: usize,
}
