//! Loading code objects onto a GPU.

use std::ffi::CString;
use std::sync::OnceLock;

use super::catalog::{self, CodeObject, KernelInfo};
use super::runtime::{Entry, Object, Runtime, api};
use super::table::{self, Family, Unit};
use crate::{DeviceInfo, Error, Result};

/// The first ROCm that loads code for a generic target.
const FIRST_WITH_GENERIC: [i32; 2] = [6, 4];

#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub entry: Entry,
    pub info: &'static KernelInfo,
}

/// One unit of the kernel table, as it was built for a GPU.
pub(super) struct BuiltUnit {
    pub unit: Unit,
    object: &'static CodeObject,
    loaded: OnceLock<(Object, Vec<Kernel>)>,
}

impl BuiltUnit {
    /// Or why this build has none for the GPU.
    pub fn all_for(gpu: &DeviceInfo) -> Result<Vec<Self>> {
        let objects = catalog::for_gpu(gpu)?;
        let built = |unit: Unit| {
            let object = objects.iter().find(|object| object.name == unit.name());
            let object = object.expect("build.rs builds every unit of the table");
            Self { unit, object, loaded: OnceLock::new() }
        };
        Ok(Family::of(&gpu.arch).into_iter().flat_map(Unit::of).map(built).collect())
    }

    /// In the order of the unit's symbols. The first call loads them.
    pub fn kernels(
        &self,
        runtime: &'static Runtime,
        index: u32,
        gpu: &DeviceInfo,
    ) -> Result<&[Kernel]> {
        if let Some((_, kernels)) = self.loaded.get() {
            return Ok(kernels);
        }
        // SAFETY: the code is the build's. Kernels are queued only through a context that has
        // opened, and so lives for ever.
        let module = unsafe { Object::module(runtime, index, self.object.bytes) };
        let module = module.map_err(|error| self.explain(error, runtime, gpu))?;
        let kernel = |info: &'static KernelInfo| {
            let name = CString::new(info.symbol).expect("the table's symbols have no NUL");
            // SAFETY: the module is loaded, and its device is current.
            let entry = unsafe { runtime.entry(module.handle(), &name, info.lds_bytes)? };
            Ok(Kernel { entry, info })
        };
        let kernels =
            runtime.on_device(index, || self.object.kernels.iter().map(kernel).collect())?;
        // If another thread was faster, its module serves and this one is unloaded.
        Ok(&self.loaded.get_or_init(|| (module, kernels)).1)
    }

    /// Adds what the runtime leaves unsaid about a failure to load.
    fn explain(&self, mut error: Error, runtime: &Runtime, gpu: &DeviceInfo) -> Error {
        let target = self.object.arch;
        let is_too_old = || runtime.version().is_some_and(|x| x < FIRST_WITH_GENERIC);
        match (&mut error, Family::of(target)) {
            (Error::Runtime { .. }, Some(family)) if table::is_generic(target) && is_too_old() => {
                let reason = format!("{error}; {target} code needs ROCm 6.4 or later");
                Error::unsupported(gpu.id, reason, catalog::rebuild_advice(&gpu.arch, family))
            }
            (Error::Runtime { code: api::NO_BINARY_FOR_GPU, description, .. }, _) => {
                *description += &format!(" ({target} code); check that the GPU has free memory");
                error
            }
            _ => error,
        }
    }
}
