//! The most operations a second that a dtype's instructions give, which no kernel can exceed.

use std::time::Instant;

use super::kernels;
use crate::DType;

/// A few milliseconds.
const STEPS: usize = 1 << 20;
const ROUNDS: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Peak {
    pub instruction: &'static str,
    pub operations_per_second: f64,
}

impl Peak {
    /// Of the instruction that attention multiplies `dtype` with.
    pub fn instruction_for(dtype: DType) -> &'static str {
        let kernels = kernels::fastest(dtype);
        match (kernels.matrix_unit(), kernels.values_per_word()) {
            (Some(_), _) => "bf16 matrix product",
            (None, 1) => "fp32 multiply-add",
            (None, _) => "bf16 dot product",
        }
    }

    /// On all the threads of the current `rayon` pool at once. The best round counts.
    pub fn measure(dtype: DType) -> Self {
        let kernels = kernels::fastest(dtype);
        let round = |_| {
            let start = Instant::now();
            let operations: usize = rayon::broadcast(|_| kernels.spin(STEPS)).iter().sum();
            operations as f64 / start.elapsed().as_secs_f64()
        };
        let operations_per_second = (0..ROUNDS).map(round).fold(0.0, f64::max);
        Self { instruction: Self::instruction_for(dtype), operations_per_second }
    }
}
