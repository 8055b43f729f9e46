//! Ownership of a runtime's objects.

use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{MutexGuard, PoisonError};

use super::api::Handle;
use super::{Runtime, call};
use crate::Result;

#[derive(Clone, Copy)]
pub enum Kind {
    Memory,
    Stream,
    Event,
    Module,
}

/// An allocation, stream, event or module, which is released when this is dropped.
pub struct Object {
    runtime: &'static Runtime,
    /// `None` once it has been given up.
    raw: Option<Raw>,
}

pub(super) struct Raw {
    device: u32,
    kind: Kind,
    address: usize,
    /// HIP keeps pointers into a module's image.
    _image: Vec<u64>,
}

impl Object {
    /// Runs `create` with `device` current.
    ///
    /// # Safety
    ///
    /// If `create` succeeds, it must have written the handle of a new object of this kind. Queued
    /// work may use memory or a module only until the result is dropped.
    pub unsafe fn new(
        runtime: &'static Runtime,
        device: u32,
        kind: Kind,
        create: impl FnOnce(&mut Handle) -> Result<()>,
    ) -> Result<Self> {
        Self::owning(runtime, device, kind, Vec::new(), |_, handle| create(handle))
    }

    /// Loads an ELF file or PTX.
    ///
    /// # Safety
    ///
    /// `code` must be a whole one, and its kernels may be queued only until the result is dropped.
    pub unsafe fn module(runtime: &'static Runtime, device: u32, code: &[u8]) -> Result<Self> {
        // A copy, which ends in a NUL for PTX. Given an address in a mapped file, HIP 6 opens that
        // file again, and fails if its path has a space or it has been replaced.
        let mut image = crate::device::host_memory::zeros::<u64>(code.len() / 8 + 1)?;
        bytemuck::cast_slice_mut(&mut image)[..code.len()].copy_from_slice(code);
        Self::owning(runtime, device, Kind::Module, image, |image, handle| {
            // SAFETY: the caller vouches for the code, and the image lives as long as the module.
            unsafe { call!(runtime, module_load(handle, image.as_ptr().cast())) }
        })
    }

    /// Both callers pass on the promises of [`new`](Self::new).
    fn owning(
        runtime: &'static Runtime,
        device: u32,
        kind: Kind,
        image: Vec<u64>,
        create: impl FnOnce(&[u64], &mut Handle) -> Result<()>,
    ) -> Result<Self> {
        // Owned inside, since restoring the caller's device may fail too.
        runtime.on_device(device, || {
            let mut handle = null_mut();
            create(&image, &mut handle)?;
            let raw = Raw { device, kind, address: handle.expose_provenance(), _image: image };
            Ok(Self { runtime, raw: Some(raw) })
        })
    }

    pub fn handle(&self) -> Handle {
        self.raw.as_ref().map_or(null_mut(), Raw::handle)
    }

    /// Leaves it to [`Runtime::release_orphans`], because queued work may still use it.
    pub fn orphan(mut self) {
        self.runtime.orphans().extend(self.raw.take());
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let (runtime, Some(device)) = (self.runtime, self.raw.as_ref().map(|raw| raw.device))
        else {
            return;
        };
        // SAFETY: whoever made the object has promised that no work needs it now.
        let release = || self.raw.take().map_or(Ok(()), |raw| unsafe { raw.release(runtime) });
        let _ = runtime.on_device(device, || runtime.beside_captures(release));
        // A release that failed is not repeated, since its handle may be another object's by now.
        // One that was never reached is.
        if let Some(raw) = self.raw.take() {
            runtime.orphans().push(raw);
        }
    }
}

impl Raw {
    fn handle(&self) -> Handle {
        with_exposed_provenance_mut(self.address)
    }

    /// # Safety
    ///
    /// Its device must be current, and no queued work may use it, unless it is a stream or an event.
    unsafe fn release(self, runtime: &Runtime) -> Result<()> {
        let handle = self.handle();
        // SAFETY: the handle is of this kind, and is released once. Both runtimes keep what pending
        // work needs of a stream or an event.
        unsafe {
            match self.kind {
                Kind::Memory => call!(runtime, free(handle)),
                Kind::Stream => call!(runtime, stream_destroy(handle)),
                Kind::Event => call!(runtime, event_destroy(handle)),
                Kind::Module => call!(runtime, module_unload(handle)),
            }
        }
    }
}

impl Runtime {
    /// Waits for `device` and releases what failures have left on it, if anything.
    pub fn release_orphans(&self, device: u32) -> Result<()> {
        let is_here = |raw: &mut Raw| raw.device == device;
        if !self.orphans().iter_mut().any(is_here) {
            return Ok(());
        }
        self.on_device(device, || {
            // Locked across the wait, which covers only those that are there before it.
            let mut orphans = self.orphans();
            // SAFETY: the device is current, and its work has run before anything is released.
            unsafe {
                call!(self, device_synchronize())?;
                orphans.extract_if(.., is_here).try_for_each(|raw| raw.release(self))
            }
        })
    }

    fn orphans(&self) -> MutexGuard<'_, Vec<Raw>> {
        self.orphans.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
