//! Streams and events.

use std::ffi::c_uint;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;

use bytemuck::Pod;

use super::Context;
use super::modules::Kernel;
use super::runtime::api::{self, Handle};
use super::runtime::{Kind, Object, Runtime, call};
use crate::{Error, Result};

/// A shared stream, owned or borrowed from a framework.
#[derive(Clone)]
pub(crate) struct Stream(Arc<Inner>);

struct Inner {
    context: Arc<Context>,
    handle: Handle,
    /// `None` if it is borrowed.
    owned: Option<Object>,
    /// How many calls have queued work on a [`Memory`](super::Memory), and how many are known to have run.
    queued: AtomicU64,
    finished: AtomicU64,
}

// SAFETY: a stream may be used from several threads at once.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

/// A call's place on its stream.
pub(super) struct Ticket {
    pub stream: Stream,
    number: u64,
}

impl Ticket {
    /// Whether its work may still be to run.
    pub fn is_pending(&self) -> bool {
        self.stream.0.finished.load(SeqCst) < self.number
    }
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: this creates a stream.
        let owned = unsafe {
            context.create(Kind::Stream, |runtime, handle| {
                call!(runtime, stream_create(handle, api::STREAM_NON_BLOCKING))
            })?
        };
        Ok(Self::wrap(context, owned.handle(), Some(owned)))
    }

    /// # Safety
    ///
    /// `handle` must be a stream of this context's device for as long as any clone lives.
    pub unsafe fn borrow(context: &Arc<Context>, handle: Handle) -> Self {
        // Another name of the default stream, which HIP 6.3 and older take for an address.
        let handle = if handle.addr() == api::STREAM_LEGACY { null_mut() } else { handle };
        Self::wrap(context, handle, None)
    }

    fn wrap(context: &Arc<Context>, handle: Handle, owned: Option<Object>) -> Self {
        let (context, queued, finished) = (context.clone(), 0.into(), 0.into());
        Self(Arc::new(Inner { context, handle, owned, queued, finished }))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub fn handle(&self) -> Handle {
        self.0.handle
    }

    pub fn is_borrowed(&self) -> bool {
        self.0.owned.is_none()
    }

    /// The place of the call that is in [`enqueue`](Self::enqueue).
    pub(super) fn ticket(&self) -> Ticket {
        Ticket { stream: self.clone(), number: self.0.queued.load(SeqCst) }
    }

    pub fn synchronize(&self) -> Result<()> {
        self.context().enter(|runtime| {
            let queued = {
                let _queueing = self.lock_queueing();
                self.0.queued.load(SeqCst)
            };
            // SAFETY: the stream is alive.
            unsafe { call!(runtime, stream_synchronize(self.handle()))? };
            self.0.finished.fetch_max(queued, SeqCst);
            Ok(())
        })
    }

    pub fn time(&self, queue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = self.record(api::EVENT_TIMED)?;
        queue()?;
        let end = self.record(api::EVENT_TIMED)?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and `milliseconds` outlives the call that writes it.
        self.context().enter(|runtime| unsafe {
            call!(runtime, event_synchronize(end.handle()))?;
            call!(runtime, event_elapsed(&mut milliseconds, start.handle(), end.handle()))
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    /// Runs `work`, which queues on this stream. If it `takes_tickets`, it gets a new place.
    pub(super) fn enqueue(
        &self,
        takes_tickets: bool,
        work: impl FnOnce(&Runtime) -> Result<()>,
    ) -> Result<()> {
        // Another thread could not wait for such a ticket.
        if takes_tickets && self.handle().addr() == api::STREAM_PER_THREAD {
            return Err(Error::invalid(
                "stream",
                "it is the per-thread stream, on which the uses of a `Tensor` cannot be ordered",
                "use raw views and `run_with_workspace`, or a stream that was created",
            ));
        }
        self.context().enter(|runtime| {
            let _queueing = takes_tickets.then(|| {
                let queueing = self.lock_queueing();
                self.0.queued.fetch_add(1, SeqCst);
                queueing
            });
            work(runtime)
        })
    }

    /// Keeps a second thread from waiting for a stream before the work is on it.
    fn lock_queueing(&self) -> MutexGuard<'_, ()> {
        self.context().queueing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Holds later work on this stream until that of `ticket` has run.
    pub(super) fn wait_for(&self, ticket: &Ticket) -> Result<()> {
        // A stream that is being captured may not wait for one that is not.
        if *self == ticket.stream || !ticket.is_pending() {
            return Ok(());
        }
        let event = ticket.stream.record(api::EVENT_UNTIMED)?;
        // SAFETY: the stream and the event are alive; the wait outlasts the event's destruction.
        unsafe { call!(self.context().runtime, stream_wait(self.handle(), event.handle(), 0)) }
    }

    /// Has the runtime hand the driver what is queued, without waiting for it.
    pub(super) fn submit(&self) -> Result<()> {
        self.record(api::EVENT_UNTIMED).map(drop)
    }

    /// An event at the present end of the stream.
    fn record(&self, flags: c_uint) -> Result<Object> {
        let context = self.context();
        // SAFETY: the stream is alive, and the event is created before it is recorded.
        context.enter(|runtime| unsafe {
            let event = context
                .create(Kind::Event, |_, event| call!(runtime, event_create(event, flags)))?;
            call!(runtime, event_record(event.handle(), self.handle())).map(|()| event)
        })
    }

    /// # Safety
    ///
    /// This must run inside [`queue`](Self::queue). `params` must be the kernel's argument, and
    /// all that the kernel touches in these blocks must be valid until it has run.
    pub(super) unsafe fn launch_blocks<P: Pod>(
        &self,
        kernel: Kernel,
        blocks: u32,
        mut params: P,
    ) -> Result<()> {
        let (runtime, argument) = (self.context().runtime, bytemuck::bytes_of_mut(&mut params));
        // SAFETY: `queue` has made the device current, and the caller vouches for the rest.
        unsafe {
            runtime.launch(self.handle(), kernel.entry, blocks, kernel.info.threads, argument)
        }
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.handle() == other.handle()
    }
}
