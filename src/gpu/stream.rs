//! HIP streams and events.

use std::ffi::{c_uint, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use bytemuck::Pod;

use super::context::Kernel;
use super::hip::api::{self, Handle};
use super::hip::{Hip, call};
use super::{Access, Context, Memory, Use};
use crate::Result;

/// A shared HIP stream, owned or borrowed from a framework.
#[derive(Clone)]
pub(crate) struct Stream(Arc<Inner>);

struct Inner {
    context: Arc<Context>,
    handle: Handle,
    borrowed: bool,
}

// SAFETY: a HIP stream may be used from several threads at once.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `handle` outlives the call that writes it.
        context.enter(|hip| unsafe {
            call!(hip, hipStreamCreateWithFlags(&mut handle, api::STREAM_NON_BLOCKING))
        })?;
        Ok(Self(Arc::new(Inner { context: context.clone(), handle, borrowed: false })))
    }

    /// # Safety
    ///
    /// `handle` must be a stream of this context's device for as long as any clone lives.
    pub unsafe fn borrow(context: &Arc<Context>, handle: Handle) -> Self {
        Self(Arc::new(Inner { context: context.clone(), handle, borrowed: true }))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub fn handle(&self) -> Handle {
        self.0.handle
    }

    pub fn is_borrowed(&self) -> bool {
        self.0.borrowed
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context().enter(|hip| unsafe { call!(hip, hipStreamSynchronize(self.handle())) })
    }

    pub fn time(&self, queue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = Event::record(self, api::EVENT_TIMED)?;
        queue()?;
        let end = Event::record(self, api::EVENT_TIMED)?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and `milliseconds` outlives the call that writes it.
        self.context().enter(|hip| unsafe {
            call!(hip, hipEventSynchronize(end.handle))?;
            call!(hip, hipEventElapsedTime(&mut milliseconds, start.handle, end.handle))
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    pub fn zero(&self, memory: &Memory) -> Result<()> {
        if memory.bytes() == 0 {
            return Ok(());
        }
        // SAFETY: this covers exactly the allocation, which is not freed while work is queued.
        self.queue(&[(memory, Access::Write)], |hip| unsafe {
            call!(hip, hipMemsetAsync(memory.as_ptr().cast(), 0, memory.bytes(), self.handle()))
        })
    }

    /// Fills memory that nothing has used yet, and waits.
    pub fn upload(&self, source: &[u8], memory: &Memory) -> Result<()> {
        let bytes = source.len().min(memory.bytes());
        // SAFETY: both sides hold `bytes`.
        unsafe { self.copy(memory.as_ptr(), source.as_ptr(), bytes, api::HOST_TO_DEVICE) }
    }

    pub fn download(&self, memory: &Memory, target: &mut [u8]) -> Result<()> {
        self.queue(&[(memory, Access::Read)], |_| Ok(()))?;
        let bytes = target.len().min(memory.bytes());
        // SAFETY: both sides hold `bytes`.
        unsafe { self.copy(target.as_mut_ptr(), memory.as_ptr(), bytes, api::DEVICE_TO_HOST) }
    }

    /// Runs `work`, which queues accesses to `uses`, after ordering this stream behind the
    /// streams that conflict with them.
    pub(super) fn queue(&self, uses: &[Use], work: impl FnOnce(&Hip) -> Result<()>) -> Result<()> {
        let context = self.context();
        // Otherwise a second thread could wait for this stream before the work is on it.
        let _queueing = (!uses.is_empty())
            .then(|| context.queueing.lock().unwrap_or_else(PoisonError::into_inner));
        context.enter(|hip| {
            uses.iter().try_for_each(|&(memory, access)| memory.acquire(self, access))?;
            work(hip)
        })
    }

    /// Holds later work on this stream until the work that is now on `other` has run.
    pub(super) fn wait_for(&self, other: &Self) -> Result<()> {
        if self == other {
            return Ok(());
        }
        let event = Event::record(other, api::EVENT_UNTIMED)?;
        // SAFETY: the stream and the event are alive; the wait outlasts the event's destruction.
        unsafe { call!(event.hip, hipStreamWaitEvent(self.handle(), event.handle, 0)) }
    }

    /// # Safety
    ///
    /// This must run inside [`queue`](Self::queue). `params` must be the kernel's argument, and
    /// all that the kernel touches under this grid must be valid until it has run.
    pub(super) unsafe fn launch<P: Pod>(
        &self,
        kernel: Kernel,
        [x, y]: [u32; 2],
        mut params: P,
    ) -> Result<()> {
        let mut size = size_of::<P>();
        let mut extra: [*mut c_void; 5] = [
            without_provenance_mut(api::LAUNCH_BUFFER_POINTER),
            (&raw mut params).cast(),
            without_provenance_mut(api::LAUNCH_BUFFER_SIZE),
            (&raw mut size).cast(),
            without_provenance_mut(api::LAUNCH_END),
        ];
        let (function, threads, stream) = (kernel.function, kernel.info.threads, self.handle());
        let (unused, extra) = (null_mut(), extra.as_mut_ptr());
        // SAFETY: the runtime copies the argument during the call; the caller vouches for the rest.
        unsafe {
            call!(
                self.context().hip,
                hipModuleLaunchKernel(function, x, y, 1, threads, 1, 1, 0, stream, unused, extra)
            )
        }
    }

    /// # Safety
    ///
    /// Both pointers must be valid for `bytes`, on the sides that `kind` names.
    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize, kind: c_uint) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the pointers, and the copy is over before this returns.
        self.context().enter(|hip| unsafe {
            call!(hip, hipMemcpyAsync(to.cast(), from.cast(), bytes, kind, self.handle()))?;
            call!(hip, hipStreamSynchronize(self.handle()))
        })
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.handle() == other.handle()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.borrowed {
            // SAFETY: the stream is ours, and HIP finishes its queued work.
            let _ = self.context.enter(|hip| unsafe { call!(hip, hipStreamDestroy(self.handle)) });
        }
    }
}

struct Event {
    hip: &'static Hip,
    handle: Handle,
}

impl Event {
    /// An event at the present end of `stream`.
    fn record(stream: &Stream, flags: c_uint) -> Result<Self> {
        // SAFETY: the stream is alive, and the event is created before it is recorded.
        stream.context().enter(|hip| unsafe {
            let mut handle = null_mut();
            call!(hip, hipEventCreateWithFlags(&mut handle, flags))?;
            let event = Self { hip: stream.context().hip, handle };
            call!(hip, hipEventRecord(handle, stream.handle())).map(|()| event)
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and HIP keeps what pending waits need.
        let _ = unsafe { call!(self.hip, hipEventDestroy(self.handle)) };
    }
}
