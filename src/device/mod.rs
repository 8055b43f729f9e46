//! Finding, opening and questioning devices.

pub(crate) mod float_mode;
pub(crate) mod host_memory;
mod id;
mod memory;
mod stream;
pub(crate) mod threads;
mod workload;

use std::fmt;
use std::sync::Arc;

pub use id::{DeviceId, DeviceInfo};
pub(crate) use memory::Memory;
pub use stream::Stream;
pub use threads::{SpareThreads, Threads};
pub use workload::Workload;

use crate::gpu::table::Vendor;
use crate::{Error, Result, cpu, gpu};
use threads::{Counted, CurrentPool};

/// An open device. Clones are cheap and share it.
#[derive(Clone)]
pub struct Device {
    gpu: Option<Arc<gpu::Context>>,
    threads: Option<Counted>,
    cpu: cpu::Overrides,
}

impl Device {
    /// The CPU. Calls on it use the current `rayon` pool.
    pub fn cpu() -> Self {
        Self { gpu: None, threads: None, cpu: cpu::Overrides::default() }
    }

    /// The CPU, with calls on these threads. Its tensors are those of [`cpu`](Self::cpu).
    pub fn cpu_on(threads: Arc<dyn Threads>) -> Self {
        Self { threads: Some(Counted::new(threads)), ..Self::cpu() }
    }

    /// Opens a device. A GPU's kernels are loaded the first time, and never during a call. One that
    /// this build has no kernels for opens too: it can hold tensors, and calls on it fail.
    ///
    /// NVIDIA is the exception. Its driver compiles what it loads, unless its cache has it, so the
    /// kernels of attention wait for the first call or
    /// [`workspace_size`](crate::Attention::workspace_size) that needs them. Make one of those
    /// before you capture a graph.
    pub fn open(id: DeviceId) -> Result<Self> {
        let gpu = match id {
            DeviceId::Cpu => None,
            DeviceId::Hip(index) => Some(gpu::Context::open(Vendor::Amd, index)?),
            DeviceId::Cuda(index) => Some(gpu::Context::open(Vendor::Nvidia, index)?),
        };
        Ok(Self { gpu, ..Self::cpu() })
    }

    /// The best GPU that this build has kernels for, or the CPU on a machine without a GPU.
    ///
    /// A card comes before an integrated GPU, then matrix instructions count, then compute units.
    /// A machine whose GPUs are all unusable gets an error that says why, never the CPU. To
    /// hide them on purpose, set `HIP_VISIBLE_DEVICES` or `CUDA_VISIBLE_DEVICES` to -1.
    pub fn best() -> Result<Self> {
        Self::open(gpu::best()?.unwrap_or(DeviceId::Cpu))
    }

    /// The CPU and every GPU, with or without kernels in this build. Opens none of them.
    ///
    /// It is an error if the machine has GPUs and no runtime reaches one.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        Ok([Self::cpu().info()].into_iter().chain(gpu::list()?).collect())
    }

    /// The name of this device.
    pub fn id(&self) -> DeviceId {
        self.gpu.as_ref().map_or(DeviceId::Cpu, |gpu| gpu.info.id)
    }

    /// What this device is.
    pub fn info(&self) -> DeviceInfo {
        self.gpu
            .as_ref()
            .map_or_else(|| cpu::info(self.threads(), self.cpu), |gpu| gpu.info.clone())
    }

    /// Whether such calls run here. If not, the error is the one that they would return.
    pub fn supports(&self, workload: Workload) -> Result<()> {
        workload.check_dtypes()?;
        workload.check_dims(self.id())?;
        match &self.gpu {
            Some(gpu) => gpu.supports(workload),
            None if workload.dtype.is_fp8() => Err(Error::no_fp8_forward(self.id(), "the CPU")),
            None => Ok(()),
        }
    }

    pub(crate) fn gpu(&self) -> Option<&Arc<gpu::Context>> {
        self.gpu.as_ref()
    }

    /// The CPU, with choices that its plans would otherwise make.
    #[cfg(any(feature = "cli", test))]
    pub(crate) fn cpu_with(cpu: cpu::Overrides) -> Self {
        Self { cpu, ..Self::cpu() }
    }

    pub(crate) fn cpu_overrides(&self) -> cpu::Overrides {
        self.cpu
    }

    pub(crate) fn threads(&self) -> &dyn Threads {
        self.threads.as_ref().map_or(&CurrentPool, |threads| threads)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}
