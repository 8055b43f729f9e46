//! Why a call failed.

use super::Input;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library refused the call, or ran out of memory.
    #[error(transparent)]
    Attention(#[from] flash_attn_hip::Error),

    /// A tensor cannot be handed to the library.
    #[error("invalid `{argument}`: {reason}; {fix}")]
    #[non_exhaustive]
    Tensor {
        /// The name of the argument.
        argument: &'static str,
        /// What is wrong, with the offending value.
        reason: String,
        /// What to do about it.
        fix: String,
    },

    /// A result could not be allocated.
    #[error("out of memory for a result of the shape {shape:?}; free some, or use less")]
    #[non_exhaustive]
    OutOfMemory {
        /// The shape of the result.
        shape: Vec<usize>,
    },
}

impl Error {
    pub(crate) fn tensor(input: Input, reason: String, fix: &str) -> Self {
        Self::Tensor { argument: input.name(), reason, fix: fix.into() }
    }

    pub(crate) fn dtype(input: Input, dtype: impl std::fmt::Debug) -> Self {
        let fix = match input {
            Input::Query | Input::Key | Input::Value | Input::Bias => "make it F16, BF16 or F32",
            Input::Sinks | Input::AlibiSlopes => "make it F32",
            Input::Visible => "give it one byte for each element",
            _ => "make it I32 or U32",
        };
        Self::tensor(input, format!("it is {dtype:?}"), fix)
    }

    pub(crate) fn learned_slopes() -> Self {
        let reason = "they get no gradient, but require one".into();
        Self::tensor(Input::AlibiSlopes, reason, "detach them, or learn a `bias`")
    }
}
