//! The one error type of the library.

use crate::DeviceId;
use crate::machine::Trouble;

/// The result of a fallible call into this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Arguments are checked before anything is written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong on every device.
    #[error("invalid `{argument}`: {reason}; {fix}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The name of the argument.
        argument: &'static str,
        /// What is wrong, with the offending value.
        reason: String,
        /// What to do about it.
        fix: String,
    },

    /// The call is well formed, but this build cannot run it on this device.
    #[error("{device} cannot run this: {reason}; {fix}")]
    #[non_exhaustive]
    Unsupported {
        /// The device that was asked.
        device: DeviceId,
        /// What it lacks.
        reason: String,
        /// What to do about it.
        fix: String,
    },

    /// The GPU, its driver or its runtime is missing or cannot be used.
    #[error("no usable GPU: {reason}; {fix}")]
    #[non_exhaustive]
    DeviceUnavailable {
        /// What is missing.
        reason: String,
        /// What to do about it.
        fix: String,
    },

    /// An allocation failed.
    #[error("{device} is out of memory for {bytes} more bytes; free some, or use smaller tensors")]
    #[non_exhaustive]
    OutOfMemory {
        /// The device whose memory ran out.
        device: DeviceId,
        /// The size of the request.
        bytes: usize,
    },

    /// The GPU runtime reported a failure.
    #[error("{call} failed with error {code}: {description}")]
    #[non_exhaustive]
    Runtime {
        /// The runtime function that failed.
        call: &'static str,
        /// Its error code.
        code: i32,
        /// The runtime's own text for the code.
        description: String,
    },
}

impl Error {
    pub(crate) fn invalid(
        argument: &'static str,
        reason: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self::InvalidArgument { argument, reason: reason.into(), fix: fix.into() }
    }

    pub(crate) fn unsupported(
        device: DeviceId,
        reason: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self::Unsupported { device, reason: reason.into(), fix: fix.into() }
    }

    pub(crate) fn no_fp8_forward(device: DeviceId, chip: &str) -> Self {
        let reason = format!("the fp8 forward pass needs gfx942, gfx950 or gfx12, not {chip}");
        let fix = "convert q to bf16 or fp16; k and v can stay in fp8 as a cache, on any device";
        Self::unsupported(device, reason, fix)
    }

    pub(crate) fn of_trouble(Trouble { what, fix }: Trouble) -> Self {
        Self::unavailable(what, fix)
    }

    pub(crate) fn unavailable(reason: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::DeviceUnavailable { reason: reason.into(), fix: fix.into() }
    }
}
