//! The checked description of one call, which is all that a backend sees.
//!
//! Whoever holds a [`Problem`] may rely on this: every [`Strided`] in it has the shape and dtype
//! that its field implies and lives on the backend's device, and results overlap nothing. Its
//! lifetime is that of the borrow of those tensors.

mod backward;
mod block_lists;
mod cache;
mod latent;
pub(crate) mod merge;
pub(crate) mod philox;
mod sequences;
mod strided;

pub use backward::BackwardAlgorithm;
pub(crate) use backward::Outline;
pub(crate) use block_lists::{BLOCK_SIZES, BlockLists, ListBounds, PartialBlocks};
pub(crate) use cache::{Append, Cache, GRANULE, Lengths, MAX_SPLITS, Rotary};
pub(crate) use latent::{Latent, scaled_fp8};
pub use sequences::MAX_SEQUENCE;
pub(crate) use sequences::{Band, Sequences, Side};
pub(crate) use strided::{Access, Strided, Workspace};

use crate::{DType, Workload};

/// The largest product of a tensor's first three axes.
pub const MAX_ROWS: usize = 1 << 36;

/// The fp32 values that the forward pass saves per query row.
///
/// A *logit* is what softmax exponentiates, and a *score* is a logit divided by
/// [`Problem::logit_scale`](super::Problem::logit_scale). A sink counts as one more score.
pub(crate) mod state {
    /// The largest score; -inf for a row that has none.
    pub const MAXIMUM: usize = 0;
    /// The sum of `exp(logit_scale · (score - maximum))`, before dropout; 0 for a row without scores.
    pub const SUM: usize = 1;
    pub const LEN: usize = 2;
}

/// The fp32 values that the dQ phase hands to the dK/dV phase per query row; zeros for an unused
/// row. The gradient of a logit is `P·(dP - delta - correction)`, where a sink has a dP of 0.
pub(crate) mod row_terms {
    /// Delta from the saved output: `dout · out - dlse`.
    pub const DELTA: usize = 0;
    /// What makes that exact: the sum of `P·(dP - dout · out)` over the call's keys and its sink.
    pub const DELTA_CORRECTION: usize = 1;
    /// The multiple of the mean key that `dq` holds too much of, if the keys are only a part: the
    /// correction of delta, and whatever the backend has left in `dq` of the rounding of dS.
    pub const DQ_CORRECTION: usize = 2;
    /// The largest magnitude in the row of `dout`.
    pub const DOUT_BOUND: usize = 3;
    pub const LEN: usize = 4;
}

/// The softmax scale as `sign · magnitude`.
///
/// Softmax subtracts the largest score before it scales, which needs a positive factor: the sign
/// goes into the scores instead. A scale of 0 has the sign 0 and the magnitude 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale {
    pub sign: f32,
    pub magnitude: f32,
}

impl Scale {
    pub fn new(scale: f32) -> Self {
        if scale == 0.0 {
            Self { sign: 0.0, magnitude: 1.0 }
        } else {
            Self { sign: scale.signum(), magnitude: scale.abs() }
        }
    }

    pub fn value(self) -> f32 {
        self.sign * self.magnitude
    }
}

/// The factor that turns a difference of scores into an argument of `exp2`.
pub(crate) fn logit_scale_log2(logit_scale: f32) -> f32 {
    (f64::from(logit_scale) * std::f64::consts::LOG2_E) as f32
}

/// One call. `batch`, `queries` and `keys` may be 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem<'a> {
    /// Of `q`, `k`, `v` and `dout`. Results, and a saved `out`, have this dtype or fp32. In fp8
    /// the task is the forward pass, with no [`Logits`] and no dropout, and bf16 takes its place.
    pub dtype: DType,
    /// The sizes of the tensors. Packed sequences share a batch of 1.
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    /// Query head `h` reads key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Of `q` and `k`.
    pub head_dim: usize,
    /// Of `v` and `out`.
    pub value_dim: usize,
    pub sequences: Sequences<'a>,
    pub band: Band,
    pub block_lists: Option<BlockLists<'a>>,
    pub scale: Scale,
    pub logits: Logits<'a>,
    /// fp32 logits, `(1, 1, heads, 1)`. -inf is no sink.
    pub sinks: Option<Strided<'a>>,
    pub dropout: Option<Dropout<'a>>,
    pub q: Strided<'a>,
    pub k: Strided<'a>,
    pub v: Strided<'a>,
    pub descales: Descales<'a>,
    pub cache: Option<Cache<'a>>,
    pub task: Task<'a>,
    pub outline: Outline,
}

impl Problem<'_> {
    /// The query heads that read one key head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The most keys that one sequence can have.
    pub fn longest_keys(&self) -> usize {
        if self.cache.is_some() { self.keys } else { self.keys.min(self.sequences.keys.longest) }
    }

    pub fn workload(&self) -> Workload {
        let workload = Workload::new(self.dtype, self.head_dim).value_dim(self.value_dim);
        match self.cache {
            Some(Cache { latent: Some(_), .. }) => workload.latent(self.k.dtype),
            Some(_) => workload.cached(self.k.dtype),
            None => workload,
        }
    }

    pub fn has_scaled_fp8(&self) -> bool {
        matches!(self.cache, Some(Cache { latent: Some(Latent::ScaledFp8), .. }))
    }

    /// Whether its sequences with few queries may take the decode kernels.
    ///
    /// Those add up a score in another order than the backward pass does, and a saved state fits
    /// only scores with the very bits that it was made from.
    pub fn may_decode(&self) -> bool {
        let saves_nothing = matches!(self.task, Task::Forward { state: None, residual: None, .. });
        let has_their_options = self.dropout.is_none() && self.block_lists.is_none();
        self.cache.is_some()
            || (saves_nothing && has_their_options && !self.outline.is_batch_invariant)
    }

    /// Without what only saves time.
    pub fn with_least_workspace(&self) -> Self {
        Self { outline: Outline { splits: Some(1), surveys_masks: false, ..self.outline }, ..*self }
    }

    /// Whether it has block lists, and no option that touches every score.
    pub fn has_only_block_lists(&self) -> bool {
        let has_more =
            self.logits.are_scores() || self.logits.mask.is_some() || self.dropout.is_some();
        self.block_lists.is_some() && !has_more
    }

    /// The most that block lists of this size can show of the scores.
    pub fn listed_share(&self) -> f64 {
        let Some(lists) = &self.block_lists else { return 1.0 };
        let [sequences, offsets, heads, _] = lists.offsets.distinct_shape().map(|size| size as f64);
        let keys = self.keys / self.outline.packed.unwrap_or(1).max(1);
        let blocks = sequences * heads * (offsets - 1.0) * keys.div_ceil(lists.block_size) as f64;
        (lists.indices.shape[0] as f64 / blocks.max(1.0)).min(1.0)
    }

    /// The logit of a score of 1.
    pub fn logit_scale(&self) -> f32 {
        if self.logits.are_scores() { 1.0 } else { self.scale.magnitude }
    }
}

/// What a stored 1 stands for in the fp8 tensors: fp32, `(sequences or 1, 1, kv_heads or 1, 1)`.
/// Those on the CPU are positive and finite.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Descales<'a> {
    pub q: Option<Strided<'a>>,
    pub k: Option<Strided<'a>>,
    pub v: Option<Strided<'a>>,
}

/// What happens to `x = scale · q·k` before softmax, in this order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Logits<'a> {
    /// Positive. `x` becomes `softcap · tanh(x / softcap)`.
    pub softcap: Option<f32>,
    /// fp32, `(sequences or 1, 1, heads, 1)`. Adds `-slope · |i + diagonal - j|`.
    pub alibi_slopes: Option<Strided<'a>>,
    /// In the dtype or fp32, `(sequences, queries, heads, keys)` with any of them 1 instead.
    pub bias: Option<Strided<'a>>,
    /// Bytes, shaped like a bias. A zero makes the logit -inf.
    pub mask: Option<Strided<'a>>,
}

impl Logits<'_> {
    /// Whether the scores are the logits themselves, and not `sign(scale) · q·k`.
    pub fn are_scores(&self) -> bool {
        self.softcap.is_some() || self.alibi_slopes.is_some() || self.bias.is_some()
    }
}

/// A probability above 0. [`philox`] says which weights are dropped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dropout<'a> {
    /// A weight is kept if its 16 random bits are at least this. Up to 65,536.
    pub threshold: u32,
    /// `1 - p`. Kept weights are divided by it.
    pub keep_probability: f32,
    pub seed: Seed<'a>,
}

impl Dropout<'_> {
    /// The factor of a kept weight; 0 if none is kept.
    pub fn scale(self) -> f32 {
        if self.keep_probability == 0.0 { 0.0 } else { self.keep_probability.recip() }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Seed<'a> {
    Value(u64),
    /// One u64, read when the call runs.
    Tensor(Strided<'a>),
}

/// What to compute, and where to put it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Task<'a> {
    Forward {
        out: Strided<'a>,
        lse: Option<Strided<'a>>,
        state: Option<Strided<'a>>,
        /// Bytes, two for each element of `out`. Only if the device has five products for the call.
        residual: Option<Strided<'a>>,
    },
    Backward {
        saved: Saved<'a>,
        dq: Strided<'a>,
        keys: KeyGradients<'a>,
    },
    /// With `mean_key` the keys are a part of each row's: it gets `scale · (P·J)·K`, where J
    /// is the slope of the softcap. `dq` is left without the correction
    /// `- row_terms[DQ_CORRECTION] · mean_key`, which needs all the parts.
    QueryPhase {
        saved: Saved<'a>,
        dq: Strided<'a>,
        row_terms: Strided<'a>,
        mean_key: Option<Strided<'a>>,
    },
    KeyValuePhase {
        state: Strided<'a>,
        dout: Strided<'a>,
        row_terms: Strided<'a>,
        keys: KeyGradients<'a>,
    },
}

/// What the backward pass reads besides `q`, `k` and `v`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Saved<'a> {
    pub out: Strided<'a>,
    pub state: Strided<'a>,
    pub dout: Strided<'a>,
    /// fp32, one per row: the gradient of the log-sum-exp.
    pub dlse: Option<Strided<'a>>,
    /// As in [`Task::Forward`], and only in [`Task::Backward`].
    pub residual: Option<Strided<'a>>,
}

/// The results that need each row's whole delta.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyGradients<'a> {
    pub dk: Strided<'a>,
    pub dv: Strided<'a>,
    /// Shaped like the bias: summed along its axes of 1, and zero where no query sees a key.
    pub dbias: Option<Strided<'a>>,
    /// Shaped like the sinks.
    pub dsinks: Option<Strided<'a>>,
}
