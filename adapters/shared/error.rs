//! Why a call failed.

use std::fmt::{Debug, Display};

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

    /// The framework failed to allocate on its GPU, or reported a failure of its earlier work there.
    #[error("the framework's GPU failed: {message}")]
    #[non_exhaustive]
    Framework {
        /// The framework's own words.
        message: String,
    },
}

impl Error {
    pub(crate) fn tensor(input: Input, reason: String, fix: &str) -> Self {
        Self::Tensor { argument: input.name(), reason, fix: fix.into() }
    }

    pub(crate) fn dtype(input: Input, dtype: impl Debug) -> Self {
        Self::tensor(input, format!("it is {dtype:?}"), &format!("make it {}", input.dtypes()))
    }

    pub(crate) fn elsewhere(input: Input, device: impl Debug, of_queries: impl Debug) -> Self {
        let reason = format!("it is on {device:?}, and `q` is on {of_queries:?}");
        Self::tensor(input, reason, "move them to one device")
    }

    pub(crate) fn gradient_with_cache(input: Input) -> Self {
        let reason = "it requires a gradient, and a cache has no backward pass".into();
        Self::tensor(input, reason, "detach it, or train without the cache")
    }

    pub(crate) fn out_of_memory(shape: &[usize]) -> Self {
        Self::OutOfMemory { shape: shape.into() }
    }

    pub(crate) fn framework(error: impl Display) -> Self {
        Self::Framework { message: error.to_string() }
    }

    pub(crate) fn learned_slopes() -> Self {
        let reason = "they get no gradient, but require one".into();
        Self::tensor(Input::AlibiSlopes, reason, "detach them, or learn a `bias`")
    }
}
