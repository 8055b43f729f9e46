//! The gradient of the sinks. Blocks write each row's share, and one thread adds them up in order.

use crate::DType;
use crate::cpu::arena::Arena;
use crate::cpu::matrix::ViewMut;
use crate::cpu::rows::{Rows, Selection};
use crate::cpu::sizes::{BLOCK, cut};
use crate::problem::{Problem, Strided, Workspace};

pub struct SinkGradient<'a, 'w> {
    dsinks: Strided<'a>,
    /// A row for each query of the tensors, and a column for each head.
    shares: ViewMut<'w>,
}

impl<'a, 'w> SinkGradient<'a, 'w> {
    pub fn new(problem: &Problem, dsinks: Strided<'a>, arena: &mut Arena<'w>) -> Self {
        let Problem { batch, queries, heads, .. } = *problem;
        Self { dsinks, shares: arena.matrix(batch * queries, heads, heads) }
    }

    /// The shares, all zero, as a result with one value per row.
    pub fn start(&mut self, problem: &Problem) -> Strided<'_> {
        let Problem { batch, queries, heads, .. } = *problem;
        self.shares.clear();
        let words = self.shares.dense_words();
        let memory = Workspace::new(words.as_mut_ptr().cast(), size_of_val(words));
        let strides = [queries.wrapping_mul(heads), heads, 1, 0].map(|stride| stride as isize);
        Strided::within(memory, DType::F32, [batch, queries, heads, 1], strides)
    }

    /// # Safety
    ///
    /// The gradient must be valid host memory.
    pub unsafe fn finish(&self) {
        for heads in cut(0..self.shares.columns(), BLOCK) {
            let mut sums = [0.0; BLOCK];
            for row in 0..self.shares.rows() {
                for (sum, &share) in sums.iter_mut().zip(&self.shares.row(row)[heads.clone()]) {
                    *sum += f64::from(share);
                }
            }
            let selection = Selection { batch: 0, rows: 0..heads.len(), heads };
            // SAFETY: the caller's promise, and no other thread is at work.
            let results = unsafe { Rows::new(&self.dsinks, &selection) };
            results.iter().zip(sums).for_each(|(mut result, sum)| result.set(0, sum as f32));
        }
    }
}
