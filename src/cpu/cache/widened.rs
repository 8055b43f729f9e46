//! A tile of a latent cache in fp8, widened to bf16. The passes then read it as they would a cache
//! in bf16, once for all heads and for both products.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::slots;
use crate::DType;
use crate::cpu::arena::Arena;
use crate::cpu::head::Head;
use crate::cpu::kernels::Kernels;
use crate::cpu::matrix::ViewMut;
use crate::cpu::rows::address;
use crate::problem::scaled_fp8::{BYTES, HEAD_DIM, VALUE_DIM};
use crate::problem::{Problem, Strided, Workspace};

/// How far ahead tokens are prefetched.
const TOKENS_AHEAD: usize = 4;

pub struct Widened<'w>(ViewMut<'w>);

impl<'w> Widened<'w> {
    /// Room for so many tokens. `None` if the problem has no such cache.
    pub fn new(problem: &Problem, arena: &mut Arena<'w>, tokens: usize) -> Option<Self> {
        let words = HEAD_DIM / 2;
        problem.has_scaled_fp8().then(|| Self(arena.matrix(tokens, words, words)))
    }

    /// Widens some `keys` of a head, and returns them and their values as tensors of one head.
    ///
    /// # Safety
    ///
    /// The problem must be that of [`new`](Self::new), and its tensors valid host memory.
    pub unsafe fn fill(
        &mut self,
        kernels: &dyn Kernels,
        problem: &Problem,
        head: &Head,
        keys: &Range<usize>,
    ) -> [Strided<'_>; 2] {
        let tokens = |keys: Range<usize>| {
            let runs = slots::runs(problem, head.sequence.index, head.select_keys(&keys).rows);
            let places = runs.flat_map(|(page, rows)| rows.map(move |row| (page, row)));
            places.map(|(page, row)| {
                assert!(page < problem.k.shape[0] && row < problem.k.shape[1]);
                // SAFETY: the caller's promise, and a token is so many contiguous bytes.
                unsafe { &*address(&problem.k, page, row, head.key_head).cast::<[u8; BYTES]>() }
            })
        };
        let mut ahead = tokens(keys.start + TOKENS_AHEAD..head.keys().min(keys.end + TOKENS_AHEAD));
        for (index, token) in tokens(keys.clone()).enumerate() {
            let row = cast_slice_mut(self.0.row_mut(index));
            kernels.widen_token(token, row, ahead.next().unwrap_or(token));
        }
        let memory = Workspace::new(self.0.as_mut_ptr().cast(), 0);
        let strides = [0, HEAD_DIM as isize, 0, 1];
        [HEAD_DIM, VALUE_DIM]
            .map(|dim| Strided::within(memory, DType::BF16, [1, keys.len(), 1, dim], strides))
    }
}
