#![doc = include_str!("../README.md")]

/// Calls a function that is generic over the backend, for the one that holds the call's queries.
/// For any other it is Flex, which refuses them.
macro_rules! on_backend {
    ($call:expr, $function:ident $arguments:tt) => {
        match &$call.tensors[&Input::Query].kind {
            #[cfg(any(feature = "cuda", feature = "rocm"))]
            q if <burn::backend::Cube as crate::backend::Dispatched>::plain(q).is_some() => {
                $function::<burn::backend::Cube> $arguments
            }
            _ => $function::<burn::backend::Flex> $arguments,
        }
    };
}

mod backend;
mod cache;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod cube;
mod flex;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod fusion;
mod graph;
#[path = "../../shared/mod.rs"]
mod shared;

use burn::backend::DispatchTensor;
use burn::tensor::{Bool, DType, FloatDType, Int, Tensor};
pub use flash_attn_hip::{self, Alignment};
use graph::record;
pub use shared::Error;
use shared::{Call, Input};

/// `softmax(scale · q·kᵀ) · v`, with options in any combination.
///
/// `q` is `(batch, queries, heads, dim)`; `k` is `(batch, keys, kv_heads, dim)`, where `kv_heads`
/// divides `heads`; `v` is like `k`, but may have another head dim. All three are F16, BF16 or F32.
/// [`flash_attn_hip::Attention`] has the details of each option. Indices are I32 or U32.
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    call: Call<DispatchTensor>,
}

impl Attention {
    /// Attention without a mask, scaled by `1 / sqrt(dim)`.
    pub fn new(q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Self {
        Self { call: Call::new(q.into_dispatch(), k.into_dispatch(), v.into_dispatch()) }
    }

    /// Adds a bias to the scaled scores; it gets a gradient. It has the dtype of `q` or F32, and
    /// the shape `(sequences, heads, queries, keys)`, where an axis of 1 is broadcast.
    pub fn bias(self, bias: Tensor<4>) -> Self {
        self.with(Input::Bias, bias.into_dispatch())
    }

    /// Hides the keys where `mask` is false, which is the opposite of burn's own masks. It is
    /// shaped like a [`bias`](Self::bias).
    #[doc(alias = "mask")]
    pub fn visible(self, mask: Tensor<4, Bool>) -> Self {
        self.with(Input::Visible, mask.into_dispatch())
    }

    /// Gives every row one more logit, which has no value; the sinks, `(heads,)`, get a gradient.
    pub fn sinks(self, sinks: Tensor<1>) -> Self {
        // A model in 16 bits has its sinks in 16 bits too.
        let is_narrow = matches!(sinks.dtype(), DType::F16 | DType::BF16);
        let sinks = if is_narrow { sinks.cast(FloatDType::F32) } else { sinks };
        self.with(Input::Sinks, sinks.into_dispatch())
    }

    /// Adds `-slope` times each key's distance from the diagonal. The slopes are F32, `(heads,)` or
    /// `(sequences, heads)`.
    pub fn alibi<const D: usize>(self, slopes: Tensor<D>) -> Self {
        self.with(Input::AlibiSlopes, slopes.into_dispatch())
    }

    /// Says that the batch of 1 holds several sequences, end to end. Both tensors are
    /// `(sequences + 1,)`: where each sequence starts, and where the last one ends.
    pub fn packed(self, cu_seqlens_q: Tensor<1, Int>, cu_seqlens_k: Tensor<1, Int>) -> Self {
        self.with(Input::QueryStarts, cu_seqlens_q.into_dispatch())
            .with(Input::KeyStarts, cu_seqlens_k.into_dispatch())
    }

    /// Uses only the first `lengths[s]` queries of sequence `s`. The results of the rest are zero.
    pub fn used_queries(self, lengths: Tensor<1, Int>) -> Self {
        self.with(Input::UsedQueries, lengths.into_dispatch())
    }

    /// As [`used_queries`](Self::used_queries), for the keys and values.
    pub fn used_keys(self, lengths: Tensor<1, Int>) -> Self {
        self.with(Input::UsedKeys, lengths.into_dispatch())
    }

    /// Hides every block of keys that the lists do not name, at no cost in time. Blocks have 64 or
    /// 128 tokens, and block `b` of the queries sees `indices[offsets[.., b]..offsets[.., b + 1]]`.
    /// `offsets` is `(sequences, heads, blocks + 1)`; see [`flash_attn_hip::BlockLists`].
    pub fn block_lists(
        mut self,
        block_size: usize,
        offsets: Tensor<3, Int>,
        indices: Tensor<1, Int>,
    ) -> Self {
        self.call.settings.block_size = block_size;
        self.with(Input::BlockOffsets, offsets.into_dispatch())
            .with(Input::BlockIndices, indices.into_dispatch())
    }

    /// Hides parts of the [listed blocks](Self::block_lists). `mask_indices` names each entry's bit
    /// mask, or is -1 for a whole block. `bit_masks` is U8, `(masks, block_size, block_size / 8)`.
    pub fn partial_blocks(self, mask_indices: Tensor<1, Int>, bit_masks: Tensor<3, Int>) -> Self {
        self.with(Input::MaskIndices, mask_indices.into_dispatch())
            .with(Input::BitMasks, bit_masks.into_dispatch())
    }

    /// The output: contiguous, and like `q` but with the head dim of `v`.
    ///
    /// burn's backward pass cannot return an error. If it runs out of memory here, the gradients
    /// are NaN, and the reason goes to the standard error.
    pub fn forward(self) -> Result<Tensor<4>, Error> {
        Ok(self.forward_with_lse()?.0)
    }

    /// The output, and each row's log-sum-exp: F32, `(batch, heads, queries)`. Both are
    /// differentiable.
    pub fn forward_with_lse(self) -> Result<(Tensor<4>, Tensor<3>), Error> {
        let [out, lse] = on_backend!(self.call, record(&self.call))?;
        Ok((Tensor::from_dispatch(out), Tensor::from_dispatch(lse)))
    }

    fn with(mut self, input: Input, tensor: DispatchTensor) -> Self {
        self.call.tensors.insert(input, tensor);
        self
    }
}
