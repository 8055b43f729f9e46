#![doc = include_str!("../README.md")]

mod cache;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod flash_attn;
mod graph;
mod locks;
mod node;
#[path = "../../shared/mod.rs"]
mod shared;
mod storage;

use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Result, Tensor};
pub use flash_attn::*;
pub use flash_attn_hip::Alignment;
use shared::{Call, Error, Input};

const NAME: &str = "flash-attn-hip";

/// `softmax(scale · q·kᵀ) · v`, with options in any combination.
///
/// `q` is `(batch, queries, heads, dim)`; `k` is `(batch, keys, kv_heads, dim)`, where `kv_heads`
/// divides `heads`; `v` is like `k`, but may have another head dim. All three are F16, BF16 or F32.
/// [`flash_attn_hip::Attention`] has the details of each option. Indices are I32 or U32.
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    call: Call<Tensor>,
}

impl Attention {
    /// Attention without a mask, scaled by `1 / sqrt(dim)`.
    pub fn new(q: &Tensor, k: &Tensor, v: &Tensor) -> Self {
        Self { call: Call::new(q.clone(), k.clone(), v.clone()) }
    }

    /// Adds a bias to the scaled scores; it gets a gradient. It has the dtype of `q` or F32, and
    /// the shape `(sequences, heads, queries, keys)`, where an axis of 1 is broadcast.
    pub fn bias(self, bias: &Tensor) -> Self {
        self.with(Input::Bias, bias)
    }

    /// Hides the keys where `mask` is 0. It is U8, and shaped like a [`bias`](Self::bias).
    #[doc(alias = "mask")]
    pub fn visible(self, mask: &Tensor) -> Self {
        self.with(Input::Visible, mask)
    }

    /// Gives every row one more logit, which has no value; the sinks, `(heads,)`, get a gradient.
    pub fn sinks(self, sinks: &Tensor) -> Self {
        self.with(Input::Sinks, sinks)
    }

    /// Adds `-slope` times each key's distance from the diagonal. The slopes are F32, `(heads,)` or
    /// `(sequences, heads)`.
    pub fn alibi(self, slopes: &Tensor) -> Self {
        self.with(Input::AlibiSlopes, slopes)
    }

    /// Says that the batch of 1 holds several sequences, end to end. Both tensors are
    /// `(sequences + 1,)`: where each sequence starts, and where the last one ends.
    pub fn packed(self, cu_seqlens_q: &Tensor, cu_seqlens_k: &Tensor) -> Self {
        self.with(Input::QueryStarts, cu_seqlens_q).with(Input::KeyStarts, cu_seqlens_k)
    }

    /// Uses only the first `lengths[s]` queries of sequence `s`. The results of the rest are zero.
    pub fn used_queries(self, lengths: &Tensor) -> Self {
        self.with(Input::UsedQueries, lengths)
    }

    /// As [`used_queries`](Self::used_queries), for the keys and values.
    pub fn used_keys(self, lengths: &Tensor) -> Self {
        self.with(Input::UsedKeys, lengths)
    }

    /// Hides every block of keys that the lists do not name, at no cost in time. Blocks have 64 or
    /// 128 tokens, and block `b` of the queries sees `indices[offsets[.., b]..offsets[.., b + 1]]`.
    /// `offsets` is `(sequences, heads, blocks + 1)`; see [`flash_attn_hip::BlockLists`].
    pub fn block_lists(mut self, block_size: usize, offsets: &Tensor, indices: &Tensor) -> Self {
        self.call.settings.block_size = block_size;
        self.with(Input::BlockOffsets, offsets).with(Input::BlockIndices, indices)
    }

    /// Hides parts of the [listed blocks](Self::block_lists). `mask_indices` names each entry's bit
    /// mask, or is -1 for a whole block. `bit_masks` is U8, `(masks, block_size, block_size / 8)`.
    pub fn partial_blocks(self, mask_indices: &Tensor, bit_masks: &Tensor) -> Self {
        self.with(Input::MaskIndices, mask_indices).with(Input::BitMasks, bit_masks)
    }

    /// The output: contiguous, and like `q` but with the head dim of `v`.
    pub fn forward(self) -> Result<Tensor> {
        Ok(self.record(false)?.0)
    }

    /// The output, and each row's log-sum-exp: F32, `(batch, heads, queries)`. Both are
    /// differentiable.
    pub fn forward_with_lse(self) -> Result<(Tensor, Tensor)> {
        self.record(true)
    }

    fn record(mut self, wants_lse: bool) -> Result<(Tensor, Tensor)> {
        if self.call.tensors.get(&Input::AlibiSlopes).is_some_and(Tensor::track_op) {
            return Err(Error::learned_slopes().into());
        }
        // A model in 16 bits has its sinks in 16 bits too.
        if let Some(sinks) = self.call.tensors.get_mut(&Input::Sinks)
            && matches!(sinks.dtype(), DType::F16 | DType::BF16)
        {
            *sinks = sinks.to_dtype(DType::F32)?;
        }
        graph::record(self.call, wants_lse)
    }

    fn with(mut self, input: Input, tensor: &Tensor) -> Self {
        self.call.tensors.insert(input, tensor.clone());
        self
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::msg(error)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn out_of_order() -> candle_core::Error {
    let message = format!("a bug in {NAME} (its operations ran out of order); please report it");
    candle_core::Error::msg(message)
}
