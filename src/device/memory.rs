//! An allocation on any device.

use std::sync::Arc;

use super::host_memory::HostMemory;
use crate::{Result, gpu};

pub(crate) enum Memory {
    Host(HostMemory),
    Gpu(gpu::Memory),
}

impl Memory {
    /// On `gpu`, where it holds whatever was there, or else zeros on the host.
    pub fn new(gpu: Option<&Arc<gpu::Context>>, bytes: usize) -> Result<Self> {
        Ok(match gpu {
            Some(context) => Self::Gpu(gpu::Memory::new(context, bytes)?),
            None => Self::Host(HostMemory::new(bytes)?),
        })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        match self {
            Self::Host(memory) => memory.as_ptr(),
            Self::Gpu(memory) => memory.as_ptr(),
        }
    }

    pub fn on_gpu(&self) -> Option<&gpu::Memory> {
        match self {
            Self::Host(_) => None,
            Self::Gpu(memory) => Some(memory),
        }
    }
}
