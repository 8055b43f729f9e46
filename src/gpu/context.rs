//! One GPU with its kernels loaded.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use super::catalog::{self, CodeObject, KernelInfo};
use super::discover;
use super::hip::api::Handle;
use super::hip::{Hip, call};
use super::table::{COPY_KERNEL, Family, Unit};
use crate::{DeviceInfo, Error, Result, Workload};

/// A GPU. There is one context for each, and it lives as long as the process.
pub(crate) struct Context {
    pub info: DeviceInfo,
    pub(super) hip: &'static Hip,
    index: u32,
    /// Or why this build has none for this GPU.
    kernels: Result<Kernels>,
    /// Held while a call orders its stream after others and queues its work.
    pub(super) queueing: Mutex<()>,
}

struct Kernels {
    attention: Vec<(Unit, AttentionKernels)>,
    copy: Kernel,
}

/// The kernels of one dtype and head-dim bucket.
#[derive(Clone, Copy)]
pub(crate) struct AttentionKernels {
    pub(super) forward: Kernel,
    pub(super) query_phase: Kernel,
    pub(super) key_value_phase: Kernel,
}

#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub function: Handle,
    pub info: &'static KernelInfo,
}

// SAFETY: HIP's function handles are immutable and may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Context {
    pub fn open(index: u32) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<u32, Arc<Context>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = open.get(&index) {
            return Ok(context.clone());
        }
        let hip = discover::runtime_with(index)?;
        let info = hip.describe(index)?;
        let kernels = match catalog::for_gpu(&info) {
            Ok(objects) => Ok(hip.on_device(index, || Kernels::load(hip, &info, &objects))?),
            Err(none_built) => Err(none_built),
        };
        let context = Arc::new(Self { info, hip, index, kernels, queueing: Mutex::default() });
        open.insert(index, context.clone());
        Ok(context)
    }

    /// The kernels that run `workload`. `supports()` and dispatch both ask here.
    pub fn kernels_for(&self, workload: Workload) -> Result<AttentionKernels> {
        let fits = |unit: &Unit| {
            matches!(*unit, Unit::Attention { dtype, head_dim }
                if dtype == workload.dtype.name() && head_dim >= workload.head_dim)
        };
        let found = self.kernels()?.attention.iter().find(|(unit, _)| fits(unit));
        found.map(|&(_, kernels)| kernels).ok_or_else(|| {
            let reason = format!("there are no {} kernels for {}", workload.dtype, self.info.arch);
            Error::unsupported(self.info.id, reason, "use fp16 or bf16, or the device `cpu`")
        })
    }

    pub(super) fn copy_kernel(&self) -> Result<Kernel> {
        Ok(self.kernels()?.copy)
    }

    /// Runs `work` with this GPU as the thread's current device.
    pub(super) fn enter<T>(&self, work: impl FnOnce(&Hip) -> Result<T>) -> Result<T> {
        self.hip.on_device(self.index, || work(self.hip))
    }

    fn kernels(&self) -> Result<&Kernels> {
        self.kernels.as_ref().map_err(Error::clone)
    }
}

impl Kernels {
    fn load(hip: &'static Hip, gpu: &DeviceInfo, objects: &[&'static CodeObject]) -> Result<Self> {
        let modules = objects
            .iter()
            .map(|object| Module::load(hip, object).map_err(|error| explain(error, gpu, object)))
            .collect::<Result<Vec<_>>>()?;
        let kernel = |symbol: &str| {
            let found = modules.iter().find_map(|module| module.kernel(symbol));
            found.expect("build.rs checks that every symbol of the table was built")
        };
        let mut attention = Vec::new();
        for unit in Unit::all() {
            if let [forward, query_phase, key_value_phase] = &unit.symbols()[..] {
                let kernels = AttentionKernels {
                    forward: kernel(forward)?,
                    query_phase: kernel(query_phase)?,
                    key_value_phase: kernel(key_value_phase)?,
                };
                attention.push((unit, kernels));
            }
        }
        let copy = kernel(COPY_KERNEL)?;
        // From here on the modules belong to the process, like the context.
        modules.into_iter().for_each(std::mem::forget);
        Ok(Self { attention, copy })
    }
}

/// A generic target is the one refusal to load that the user can fix.
fn explain(error: Error, gpu: &DeviceInfo, object: &CodeObject) -> Error {
    match Family::of(object.arch) {
        Some(family) if family.generic == Some(object.arch) => Error::unsupported(
            gpu.id,
            format!("{error}; {} code needs ROCm 6.4 or later", object.arch),
            catalog::rebuild_advice(&gpu.arch, family),
        ),
        _ => error,
    }
}

struct Module {
    hip: &'static Hip,
    handle: Handle,
    object: &'static CodeObject,
}

impl Module {
    fn load(hip: &'static Hip, object: &'static CodeObject) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the bytes are a whole, static ELF file.
        unsafe { call!(hip, hipModuleLoadData(&mut handle, object.bytes.as_ptr().cast()))? };
        Ok(Self { hip, handle, object })
    }

    /// `None` if the symbol belongs to another module.
    fn kernel(&self, symbol: &str) -> Option<Result<Kernel>> {
        let info = self.object.kernels.iter().find(|kernel| kernel.symbol == symbol)?;
        let name = CString::new(symbol).ok()?;
        let mut function = null_mut();
        // SAFETY: the module is loaded and the name is a C string.
        let found = unsafe {
            call!(self.hip, hipModuleGetFunction(&mut function, self.handle, name.as_ptr()))
        };
        Some(found.map(|()| Kernel { function, info }))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: a module is dropped only when loading fails, before any of its kernels has run.
        let _ = unsafe { call!(self.hip, hipModuleUnload(self.handle)) };
    }
}
