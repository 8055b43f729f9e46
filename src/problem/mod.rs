//! The checked description of one call, which is all that a backend sees.
//!
//! Whoever holds a [`Problem`] may rely on this: every [`Strided`] in it has the shape and dtype
//! its field implies and lives on the backend's device, and results overlap nothing.

mod cache;
pub(crate) mod merge;

pub(crate) use cache::{Append, Cache, Lengths, MAX_SPLITS, Rotary, GRANULE};

use crate::{DType, Workload};

/// The largest head dim.
pub(crate) const MAX_HEAD_DIM: usize = 256;
/// The longest sequence, and axis of any kind. Kernels add two positions in 32 bits.
pub(crate) const MAX_SEQUENCE: usize = 1 << 29;
/// The largest product of a tensor's first three axes.
pub(crate) const MAX_ROWS: usize = 1 << 36;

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
/// row. The gradient of a logit is `P·(dP - estimate - residual)`, where a sink has a dP of 0.
pub(crate) mod row_terms {
    /// `dout · out - dlse`. The first term is delta, but for the rounding of `out`.
    pub const DELTA: usize = 0;
    /// The sum of `P·(dP - dout · out)` over the call's keys and its sink.
    pub const DELTA_CORRECTION: usize = 1;
    /// The multiple of the mean key that `dq` holds too much of, if the keys are only a part: the
    /// residual, and whatever the backend has left in `dq` of the rounding of dS.
    pub const DQ_CORRECTION: usize = 2;
    /// The largest magnitude in the row of `dout`.
    pub const DOUT_BOUND: usize = 3;
    pub const LEN: usize = 4;
}

/// A tensor as a backend addresses it. Per-row tensors have their few values along `dim`, and
/// per-score tensors have the keys there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strided {
    pub data: *mut u8,
    pub dtype: DType,
    /// `(batch, seq, heads, dim)`.
    pub shape: [usize; 4],
    /// In elements, in the same order; 0 along an axis of one element.
    pub strides: [isize; 4],
}

// SAFETY: this is only an address; every access through it is `unsafe` and argued there.
unsafe impl Send for Strided {}
// SAFETY: as above.
unsafe impl Sync for Strided {}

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
pub(crate) struct Problem {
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
    pub sequences: Sequences,
    pub band: Band,
    pub scale: Scale,
    pub logits: Logits,
    /// fp32 logits, `(1, 1, heads, 1)`. -inf is no sink.
    pub sinks: Option<Strided>,
    pub dropout: Option<Dropout>,
    pub q: Strided,
    pub k: Strided,
    pub v: Strided,
    pub descales: Descales,
    pub cache: Option<Cache>,
    pub task: Task,
}

impl Problem {
    /// The query heads that read one key head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub fn workload(&self) -> Workload {
        let workload = Workload::new(self.dtype, self.head_dim).value_dim(self.value_dim);
        if self.cache.is_some() { workload.cached(self.k.dtype) } else { workload }
    }

    /// The logit of a score of 1.
    pub fn logit_scale(&self) -> f32 {
        if self.logits.are_scores() { 1.0 } else { self.scale.magnitude }
    }
}

/// What a stored 1 stands for in the fp8 tensors: fp32, `(sequences or 1, 1, kv_heads or 1, 1)`.
/// Those on the CPU are positive and finite.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Descales {
    pub q: Option<Strided>,
    pub k: Option<Strided>,
    pub v: Option<Strided>,
}

/// Which rows of the tensors belong to which sequence. Every position, in masks, biases and
/// dropout, counts from the start of its sequence.
///
/// Rows that no sequence uses are never read, and their results are those of an empty row without
/// a sink. Indices on the CPU have been checked; those on a GPU may hold anything.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sequences {
    pub count: usize,
    pub queries: Side,
    pub keys: Side,
}

/// The queries or the keys of [`Sequences`]. Either both sides are packed, or neither.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Side {
    /// i32, `(count + 1, 1, 1, 1)`: where each packed sequence starts, and where the last ends.
    pub starts: Option<Strided>,
    /// i32, `(count, 1, 1, 1)`: how many rows each sequence uses, from its start.
    pub used: Option<Strided>,
    /// No sequence may use more rows than this, or it would leave the bias or the mask.
    pub longest: usize,
}

/// Query `i` sees key `j` if `-left <= j - (i + diagonal) <= right`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Band {
    /// Each is at most [`UNLIMITED`](Self::UNLIMITED).
    pub left: usize,
    pub right: usize,
    /// The diagonal is then the sequence's used keys less its used queries, and otherwise 0.
    pub bottom_right: bool,
}

impl Band {
    /// No key is further from a query's place on the diagonal.
    pub const UNLIMITED: usize = MAX_SEQUENCE;
}

/// What happens to `x = scale · q·k` before softmax, in this order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Logits {
    /// Positive. `x` becomes `softcap · tanh(x / softcap)`.
    pub softcap: Option<f32>,
    /// fp32, `(sequences or 1, 1, heads, 1)`. Adds `-slope · |i + diagonal - j|`.
    pub alibi_slopes: Option<Strided>,
    /// In the dtype or fp32, `(sequences, queries, heads, keys)` with any of them 1 instead.
    pub bias: Option<Strided>,
    /// Bytes, shaped like a bias. A zero makes the logit -inf.
    pub mask: Option<Strided>,
}

impl Logits {
    /// Whether the scores are the logits themselves, and not `sign(scale) · q·k`.
    pub fn are_scores(&self) -> bool {
        self.softcap.is_some() || self.alibi_slopes.is_some() || self.bias.is_some()
    }
}

/// A probability above 0. [`philox`](crate::philox) says which weights are dropped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dropout {
    /// A weight is kept if its 16 random bits are at least this. Up to 65,536.
    pub threshold: u32,
    /// `1 - p`. Kept weights are divided by it.
    pub keep_probability: f32,
    pub seed: Seed,
}

impl Dropout {
    /// The factor of a kept weight; 0 if none is kept.
    pub fn gain(self) -> f32 {
        if self.keep_probability == 0.0 { 0.0 } else { self.keep_probability.recip() }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Seed {
    Value(u64),
    /// One u64, read when the call runs.
    Tensor(Strided),
}

/// What to compute, and where to put it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Task {
    Forward {
        out: Strided,
        lse: Option<Strided>,
        state: Option<Strided>,
    },
    Backward {
        saved: Saved,
        dq: Strided,
        keys: KeyGradients,
    },
    /// With `mean_key` the keys are a part of each row's: it gets `scale · (P·J)·K`, where J
    /// is the slope of the softcap. `dq` is left without the correction
    /// `- rounded_residual · mean_key`, which needs all the parts.
    QueryPhase {
        saved: Saved,
        dq: Strided,
        row_terms: Strided,
        mean_key: Option<Strided>,
    },
    KeyValuePhase {
        state: Strided,
        dout: Strided,
        row_terms: Strided,
        keys: KeyGradients,
    },
}

/// What the backward pass reads besides `q`, `k` and `v`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Saved {
    pub out: Strided,
    pub state: Strided,
    pub dout: Strided,
    /// fp32, one per row: the gradient of the log-sum-exp.
    pub dlse: Option<Strided>,
}

/// The results that need each row's whole delta.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyGradients {
    pub dk: Strided,
    pub dv: Strided,
    /// Shaped like the bias: summed along its axes of 1, and zero where no query sees a key.
    pub dbias: Option<Strided>,
    /// Shaped like the sinks.
    pub dsinks: Option<Strided>,
}

/// Scratch memory for one call, with any alignment and any contents.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workspace {
    pub data: *mut u8,
    pub bytes: usize,
}

impl Workspace {
    pub const EMPTY: Self = Self { data: std::ptr::dangling_mut(), bytes: 0 };
}
