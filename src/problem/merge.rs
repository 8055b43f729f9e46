//! The checked description of one [`merge`](crate::merge), which is all that a backend sees.
//!
//! In each row, a part has a [`state`](crate::problem::state). One whose sum is 0 is empty and is
//! passed over. Over the others, in their order and in fp32:
//!
//! ```text
//! maximum = max(part.maximum)
//! weight  = part.sum · exp(logit_scale · (part.maximum - maximum))
//! sum     = Σ weight
//! out     = Σ (weight / sum) · part.out
//! ```

use crate::problem::Strided;

/// With this many, a kernel's argument stays within the 4 KB that every runtime takes.
pub(crate) const MAX_PARTS: usize = 32;

/// Every tensor has the shape and dtype that its field implies and lives on the backend's device,
/// and the results overlap nothing.
pub(crate) struct Merger<'a> {
    /// From 1 to [`MAX_PARTS`].
    pub parts: &'a [Part<'a>],
    pub logit_scale: f32,
    pub out: Strided<'a>,
    pub lse: Option<Strided<'a>>,
    pub state: Option<Strided<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    /// Shaped like the result, in any of the three float dtypes.
    pub out: Strided<'a>,
    pub state: Strided<'a>,
    /// Whether `state` is one log-sum-exp. It counts as the maximum, with a sum of 1, or of 0 if it
    /// is infinite.
    pub is_lse: bool,
    /// Brings the maximum to the merger's logit scale.
    pub score_factor: f32,
}

impl Merger<'_> {
    /// Over all batches and heads.
    pub fn rows(&self) -> usize {
        self.out.shape[..3].iter().product()
    }
}
