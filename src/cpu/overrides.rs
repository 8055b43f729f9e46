//! The choices of a plan that the conformance cases can make instead.

use super::kernels::{self, Kernels};
use crate::DType;

#[derive(Clone, Copy, Default)]
pub(crate) struct Overrides {
    /// An index into [`instruction_sets`], in place of the fastest.
    pub instruction_set: Option<usize>,
    /// How many threads to divide the work for, however little of it there is.
    pub workers: Option<usize>,
}

impl Overrides {
    /// The kernels for inputs of `dtype`.
    pub(super) fn kernels(self, dtype: DType) -> &'static dyn Kernels {
        let Some(chosen) = self.instruction_set.and_then(|index| instruction_sets().nth(index))
        else {
            return kernels::fastest(dtype);
        };
        if chosen.takes(dtype) {
            return chosen;
        }
        let as_wide = kernels::available(dtype).find(|other| other.lanes() == chosen.lanes());
        as_wide.unwrap_or_else(|| kernels::fastest(dtype))
    }
}

/// The kernels of each instruction set that this processor has. All of them take bf16.
pub(crate) fn instruction_sets() -> impl Iterator<Item = &'static dyn Kernels> {
    kernels::available(DType::BF16)
}
