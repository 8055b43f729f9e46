//! Queues of work on a device.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::Memory;
use crate::{Device, DeviceId, Error, Result, gpu};

/// A queue of work on one device.
///
/// On a GPU, calls return once their kernels are queued. On the CPU they finish before returning.
/// A stream keeps the largest workspace that its calls have needed until it is dropped.
pub struct Stream {
    device: Device,
    gpu: Option<gpu::Stream>,
    /// With its size in bytes.
    workspace: Mutex<Option<(Memory, usize)>>,
}

impl Stream {
    /// A new stream on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self::on(device, device.gpu().map(gpu::Stream::new).transpose()?))
    }

    /// Wraps a framework's `hipStream_t` or `cudaStream_t`; null is the default stream.
    ///
    /// [`Attention::run`](crate::Attention::run) neither allocates nor synchronises on such a
    /// stream, so a call that needs a workspace must be given one. Before you capture a graph
    /// of calls on [`Tensor`](crate::Tensor)s, [`synchronize`](Self::synchronize) the streams that have used
    /// them.
    ///
    /// The per-thread stream is that of whichever thread makes a call. It takes only raw views.
    ///
    /// # Safety
    ///
    /// `handle` must be a stream of `device` in the HIP runtime that this process has loaded, or
    /// in its primary CUDA context. It must stay valid while the result, or any `Tensor` that was
    /// used on it, is alive.
    pub unsafe fn from_raw(device: &Device, handle: *mut c_void) -> Result<Self> {
        let Some(context) = device.gpu() else {
            return Err(Error::invalid(
                "device",
                "the CPU has no raw streams",
                "use `Stream::new`",
            ));
        };
        // SAFETY: the caller's promise is the same.
        Ok(Self::on(device, Some(unsafe { gpu::Stream::borrow(context, handle) })))
    }

    /// The runtime's handle of a GPU stream, to queue other work in order with this library's.
    pub fn as_raw(&self) -> Option<*mut c_void> {
        self.gpu.as_ref().map(gpu::Stream::handle)
    }

    /// The device that runs the work.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for all queued work.
    pub fn synchronize(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), gpu::Stream::synchronize)
    }

    /// Times the work that `queue` puts on this stream: by device events on a GPU, else by the clock.
    pub fn time(&self, queue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        match &self.gpu {
            Some(stream) => stream.time(queue),
            None => {
                let start = Instant::now();
                queue().map(|()| start.elapsed())
            }
        }
    }

    pub(crate) fn gpu(&self) -> Option<&gpu::Stream> {
        self.gpu.as_ref()
    }

    pub(crate) fn check_holds(&self, argument: &'static str, device: DeviceId) -> Result<()> {
        let own = self.device.id();
        if device == own {
            return Ok(());
        }
        let reason = format!("it is on {device} but the stream is on {own}");
        let copy = if device == DeviceId::Cpu { "" } else { "`Tensor::to_array` and " };
        let fix = format!("use a stream of {device}, or copy it with {copy}`Tensor::from_array`");
        Err(Error::invalid(argument, reason, fix))
    }

    /// Lends the stream's own workspace, grown to at least `bytes`.
    pub(crate) fn with_workspace(
        &self,
        bytes: usize,
        call: impl FnOnce(&Memory) -> Result<()>,
    ) -> Result<()> {
        // Taken out rather than locked for the call: a waiting `rayon` thread may start another
        // call on this stream.
        let slot = || self.workspace.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = slot().take();
        let workspace = match kept.filter(|&(_, size)| size >= bytes) {
            Some(kept) => kept,
            None => (Memory::new(self.device.gpu(), bytes)?, bytes),
        };
        let result = call(&workspace.0);
        *slot() = Some(workspace);
        result
    }

    fn on(device: &Device, gpu: Option<gpu::Stream>) -> Self {
        Self { device: device.clone(), gpu, workspace: Mutex::default() }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.device.id())
    }
}
