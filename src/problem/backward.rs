//! What a GPU's choice of kernels depends on: which backward pass, and how many splits.

use super::Band;
use crate::{DType, Workload};

/// How a GPU computes the gradients. Both ways keep the same accuracy contract, and each gives the
/// same bits on every run. The CPU has one way of its own, and takes only `Fastest`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackwardAlgorithm {
    /// Whichever is estimated to be faster, of those that can run the call.
    #[default]
    Fastest,
    /// Computes the scores once, and passes their gradients through the workspace. It needs matrix
    /// instructions, bf16 or ungrouped heads in fp16, no softcap, ALiBi, bias, mask, dropout or block lists, no
    /// [batch invariance](crate::Attention::batch_invariant), and the forward pass's
    /// [residual](crate::Forward::residual). On NVIDIA and RDNA it keeps the contract only
    /// for sequences up to a length, past which `Fastest` does not take it; see `docs/numerics.md`.
    FiveProducts,
    /// Computes the scores for `dq`, and again for `dk` and `dv`: eight products. It runs every call.
    TwoPhases,
}

/// A call without its tensors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outline {
    pub workload: Workload,
    /// The sizes of the tensors, as in [`Problem`](super::Problem).
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// How many sequences there are, if they are packed.
    pub packed: Option<usize>,
    /// Whether the device may hold a count of used queries, which can move the diagonal up.
    pub has_used_queries: bool,
    pub band: Band,
    /// Whether it has block lists, or an option that touches every score.
    pub is_general: bool,
    pub algorithm: BackwardAlgorithm,
    /// Whether a sequence must get the same bits in any batch.
    pub is_batch_invariant: bool,
    /// The caller's limit on the part of the workspace that is not linear in the lengths.
    pub workspace_limit: usize,
    /// How many splits each kernel has, unless the plan is to choose. A cache may have its own say.
    pub splits: Option<usize>,
    /// Whether a GPU looks for the tiles that a mask or a bias hides, which takes workspace.
    pub surveys_masks: bool,
}

impl Outline {
    /// In fp16, the heads of a group share the scales that keep dO and dS in range. That suits `dk`
    /// and `dv`, which sum over the heads. But a `dq` from that dS would be wrong in a head whose
    /// gradient is far smaller than its neighbour's.
    pub fn has_groups_in_fp16(&self) -> bool {
        self.workload.dtype == DType::F16 && self.heads != self.kv_heads
    }
}
