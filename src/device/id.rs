//! The name and the description of a device.

use std::fmt;
use std::str::FromStr;

use crate::gpu::table::Vendor;
use crate::{Error, Result};

/// The name of a device. It parses from, and prints as, `cpu`, `hip:N` or `cuda:N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// The host's processors.
    Cpu,
    /// An AMD GPU, by its index in the HIP runtime.
    Hip(u32),
    /// An NVIDIA GPU, by its index in the CUDA driver.
    Cuda(u32),
}

impl DeviceId {
    pub(crate) fn of(vendor: Vendor, index: u32) -> Self {
        match vendor {
            Vendor::Amd => Self::Hip(index),
            Vendor::Nvidia => Self::Cuda(index),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Hip(index) => f.pad(&format!("hip:{index}")),
            Self::Cuda(index) => f.pad(&format!("cuda:{index}")),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let hip = || name.strip_prefix("hip:")?.parse().ok().map(Self::Hip);
        let cuda = || name.strip_prefix("cuda:")?.parse().ok().map(Self::Cuda);
        (name == "cpu").then_some(Self::Cpu).or_else(hip).or_else(cuda).ok_or_else(|| {
            let reason = format!("{name:?} names no device of this library");
            Error::invalid("device", reason, "use `cpu`, `hip:N` or `cuda:N`, such as `hip:0`")
        })
    }
}

/// What a device is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name to open it by.
    pub id: DeviceId,
    /// The product name.
    pub name: String,
    /// A GPU's architecture (`gfx90a`, `sm_90`), or the instruction set that the CPU kernels use (`avx2`).
    pub arch: String,
    /// The runtime's count of multiprocessors, or the CPU's threads.
    pub processors: usize,
}
