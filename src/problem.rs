//! The checked description of one call, which is all that a backend sees.
//!
//! Whoever holds a [`Problem`] may rely on this: every [`Strided`] in it has the shape and dtype
//! its field implies and lives on the backend's device, and results overlap nothing.

use crate::DType;

/// The largest head dim.
pub(crate) const MAX_HEAD_DIM: usize = 256;
/// The longest sequence. Kernels add two positions in 32 bits.
pub(crate) const MAX_SEQUENCE: usize = 1 << 29;

/// The fp32 values that the forward pass saves per query row.
pub(crate) mod state {
    /// The largest score, where a score is `q·k` times [`Scale::sign`](super::Scale::sign).
    /// It is -inf for a row that sees no key.
    pub const MAXIMUM: usize = 0;
    /// The sum of `exp(magnitude · (score - maximum))`; 0 for a row that sees no key.
    pub const SUM: usize = 1;
    pub const LEN: usize = 2;
}

/// The fp32 values that the dQ phase hands to the dK/dV phase per query row.
pub(crate) mod row_terms {
    /// `dout · out`: delta, but for the rounding of `out`.
    pub const ESTIMATE: usize = 0;
    /// The sum of `P·(dP - estimate)` over the call's keys. Delta is `estimate + residual`.
    pub const RESIDUAL: usize = 1;
    /// The same sum over the terms as they were rounded for the product with K.
    pub const ROUNDED_RESIDUAL: usize = 2;
    /// The largest magnitude in the row of `dout`.
    pub const DOUT_BOUND: usize = 3;
    pub const LEN: usize = 4;
}

/// A tensor as a backend addresses it. Per-row tensors have their few values along `dim`.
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

    /// The factor that turns a difference of scores into an argument of `exp2`.
    pub fn log2_factor(self) -> f32 {
        (f64::from(self.magnitude) * std::f64::consts::LOG2_E) as f32
    }
}

/// One call. `batch`, `queries` and `keys` may be 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    /// Of `q`, `k`, `v` and `dout`. Results, and a saved `out`, have this dtype or fp32.
    pub dtype: DType,
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    /// Query head `h` reads key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Query `i` sees the keys up to `i + keys - queries`.
    pub causal: bool,
    pub scale: Scale,
    pub q: Strided,
    pub k: Strided,
    pub v: Strided,
    pub task: Task,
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
        dk: Strided,
        dv: Strided,
    },
    /// With `mean_key` the keys are a part of each row's: it gets `scale · P·K`, and `dq` is left
    /// without the correction `- rounded_residual · mean_key`, which needs all the parts.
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
        dk: Strided,
        dv: Strided,
    },
}

/// What the backward pass reads besides `q`, `k` and `v`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Saved {
    pub out: Strided,
    pub state: Strided,
    pub dout: Strided,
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
