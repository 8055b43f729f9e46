//! Finding, opening and questioning devices.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::gpu::Vendor;
use crate::problem::MAX_HEAD_DIM;
use crate::threads::{Counted, CurrentPool};
use crate::{DType, Error, Result, Threads, cpu, gpu};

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

/// A kind of attention call, for [`Device::supports`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Workload {
    pub(crate) dtype: DType,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) cache: Option<DType>,
}

impl Workload {
    /// Both passes, with inputs of `dtype` and this head dim. A device that runs them does so with
    /// every option of [`Attention`](crate::Attention).
    ///
    /// In fp8 it is the forward pass alone, without softcap, ALiBi, bias, mask or dropout.
    pub fn new(dtype: DType, head_dim: usize) -> Self {
        Self { dtype, head_dim, value_dim: head_dim, cache: None }
    }

    /// With another head dim for `v`.
    pub fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// The forward pass over a [cache](crate::CacheLayout) that holds this dtype.
    pub fn cached(self, dtype: DType) -> Self {
        Self { cache: Some(dtype), ..self }
    }

    /// What is wrong with its dtypes on every device.
    fn check_dtypes(self) -> Result<()> {
        let dtype = self.dtype;
        let is_float = matches!(dtype, DType::F16 | DType::BF16 | DType::F32);
        match self.cache {
            _ if !is_float && !dtype.is_fp8() => {
                let reason = format!("attention is not defined on {dtype}");
                Err(Error::invalid("q", reason, "convert q, k and v to fp16, bf16 or fp32"))
            }
            Some(_) if !is_float => {
                let fix = "convert it to fp16, bf16 or fp32; the cache can stay in fp8";
                Err(Error::invalid("q", format!("it is {dtype}, beside a cache"), fix))
            }
            Some(cache) if cache != dtype && !cache.is_fp8() => {
                let reason = format!("it is {cache}, beside a q of {dtype}");
                Err(Error::invalid("k_cache", reason, format!("make it {dtype} or fp8")))
            }
            _ => Ok(()),
        }
    }
}

/// An open device. Clones are cheap and share it.
#[derive(Clone)]
pub struct Device {
    gpu: Option<Arc<gpu::Context>>,
    threads: Option<Counted>,
}

impl Device {
    /// The CPU. Calls on it use the current `rayon` pool.
    pub fn cpu() -> Self {
        Self { gpu: None, threads: None }
    }

    /// The CPU, with calls on these threads. Its tensors are those of [`cpu`](Self::cpu).
    pub fn cpu_on(threads: Arc<dyn Threads>) -> Self {
        Self { gpu: None, threads: Some(Counted::new(threads)) }
    }

    /// Opens a device. A GPU's kernels are loaded the first time, and never during a call. One that
    /// this build has no kernels for opens too: it can hold tensors, and calls on it fail.
    ///
    /// NVIDIA is the exception in part. Its driver compiles what it loads, unless its cache has it,
    /// so the kernels for fp32, softcap, ALiBi, a bias, a mask, dropout and caches wait for the
    /// first call or [`workspace_size`](crate::Attention::workspace_size) that needs them. Make one
    /// of those before you capture a graph.
    pub fn open(id: DeviceId) -> Result<Self> {
        let gpu = match id {
            DeviceId::Cpu => None,
            DeviceId::Hip(index) => Some(gpu::Context::open(Vendor::Amd, index)?),
            DeviceId::Cuda(index) => Some(gpu::Context::open(Vendor::Nvidia, index)?),
        };
        Ok(Self { gpu, threads: None })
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
        self.gpu.as_ref().map_or_else(|| cpu::info(self.threads()), |gpu| gpu.info.clone())
    }

    /// Whether such calls run here. If not, the error is the one that they would return.
    pub fn supports(&self, workload: Workload) -> Result<()> {
        let Workload { dtype, head_dim, value_dim, .. } = workload;
        workload.check_dtypes()?;
        for (name, dim) in [("the head dim", head_dim), ("the head dim of v", value_dim)] {
            if !(1..=MAX_HEAD_DIM).contains(&dim) {
                let fix = format!("use a head dim from 1 to {MAX_HEAD_DIM}");
                return Err(Error::unsupported(self.id(), format!("{name} is {dim}"), fix));
            }
        }
        match &self.gpu {
            Some(gpu) => gpu.supports(workload),
            None if dtype.is_fp8() => Err(Error::no_fp8_forward(self.id(), "the CPU")),
            None => Ok(()),
        }
    }

    pub(crate) fn gpu(&self) -> Option<&Arc<gpu::Context>> {
        self.gpu.as_ref()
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
