//! Runs cases on any of the CPU's sets of kernels, and not only on the fastest.

use std::fmt;

use crate::cpu::{self, Overrides};
use crate::{DType, Device};

/// One of the instruction sets that this processor has kernels for.
#[derive(Clone, Copy)]
pub struct InstructionSet {
    index: usize,
    name: &'static str,
    /// Whether it rounds P and dS to bf16 to multiply them. The others multiply in fp32.
    pub multiplies_pairs: bool,
}

impl InstructionSet {
    /// Those that take inputs of `dtype`, widest first.
    pub fn available(dtype: DType) -> impl Iterator<Item = Self> {
        let sets = cpu::instruction_sets().enumerate().filter(move |(_, set)| set.takes(dtype));
        sets.map(|(index, set)| Self {
            index,
            name: set.name(),
            multiplies_pairs: set.values_per_word() > 1,
        })
    }

    /// The CPU with these kernels. It divides every call among `workers`, however small the call is.
    pub fn device(self, workers: usize) -> Device {
        let workers = Some(workers.max(1));
        Device::cpu_with(Overrides { instruction_set: Some(self.index), workers })
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}
