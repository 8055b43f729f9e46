//! Owned GPU memory, which knows the streams that are using it.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use super::runtime::api::{self, Handle};
use super::runtime::{Kind, Object, Runtime, call};
use super::stream::Ticket;
use super::{Context, Stream};
use crate::problem::Access;
use crate::{Error, Result};

/// HIP 5.7 and 6.0 fill with a 32-bit grid, which falls short of 32 GiB.
const LONGEST_FILL: usize = 1 << 30;

type CopyFunction =
    api::Function<unsafe extern "C" fn(*mut u8, *const u8, usize, Handle) -> api::Status>;

/// One allocation.
pub(crate) struct Memory {
    context: Arc<Context>,
    /// `None` for no bytes.
    allocation: Option<Object>,
    bytes: usize,
    users: Mutex<Users>,
}

/// The latest write, and each stream's latest read since.
#[derive(Default)]
struct Users {
    writer: Option<Ticket>,
    readers: Vec<Ticket>,
}

/// Memory that queued work will touch, and how.
pub(crate) type Use<'a> = (&'a Memory, Access);

impl Memory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let allocate = || {
            context.runtime.release_orphans(context.index)?;
            // SAFETY: this allocates, and `drop` waits for the work that uses the memory.
            unsafe {
                context.create(Kind::Memory, |runtime, data| call!(runtime, allocate(data, bytes)))
            }
        };
        let allocation = (bytes > 0).then(allocate).transpose().map_err(|error| match error {
            Error::Runtime { code: api::OUT_OF_MEMORY, .. } => {
                Error::OutOfMemory { device: context.info.id, bytes }
            }
            other => other,
        })?;
        Ok(Self { context: context.clone(), allocation, bytes, users: Mutex::default() })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.allocation.as_ref().map_or(null_mut(), Object::handle).cast()
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes `stream` wait for the other streams that `access` conflicts with, and records it.
    /// A program with one stream never waits.
    fn acquire(&self, stream: &Stream, access: Access) -> Result<()> {
        let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        let Users { writer, readers } = &mut *users;
        // A reader has already waited for the writer.
        if readers.iter().all(|reader| reader.stream != *stream) {
            writer.iter().try_for_each(|writer| stream.wait_for(writer))?;
        }
        match access {
            Access::Read => {
                readers.retain(|reader| reader.stream != *stream && reader.is_pending());
                readers.push(stream.ticket());
            }
            Access::Write => {
                readers.iter().try_for_each(|reader| stream.wait_for(reader))?;
                readers.clear();
                *writer = Some(stream.ticket());
            }
        }
        Ok(())
    }
}

/// The work that touches a [`Memory`].
impl Stream {
    pub fn zero(&self, memory: &Memory) -> Result<()> {
        self.queue(&[(memory, Access::Write)], |runtime| {
            (0..memory.bytes()).step_by(LONGEST_FILL).try_for_each(|offset| {
                let start = memory.as_ptr().wrapping_add(offset);
                let bytes = LONGEST_FILL.min(memory.bytes() - offset);
                // SAFETY: this is a part of the allocation, which is not freed while work is queued.
                unsafe { call!(runtime, fill(start, 0, bytes, self.handle())) }
            })
        })
    }

    pub fn upload(&self, source: &[u8], memory: &Memory) -> Result<()> {
        let (function, bytes) = (self.context().runtime.api.upload, source.len());
        // SAFETY: the source has these bytes.
        unsafe {
            self.copy(function, (memory, Access::Write), memory.as_ptr(), source.as_ptr(), bytes)
        }
    }

    pub fn download(&self, memory: &Memory, target: &mut [u8]) -> Result<()> {
        let (function, bytes) = (self.context().runtime.api.download, target.len());
        // SAFETY: the target has these bytes.
        unsafe {
            self.copy(function, (memory, Access::Read), target.as_mut_ptr(), memory.as_ptr(), bytes)
        }
    }

    /// Runs `work`, which queues accesses to `uses`, after ordering this stream behind the
    /// streams that conflict with them.
    pub(super) fn queue(
        &self,
        uses: &[Use],
        work: impl FnOnce(&Runtime) -> Result<()>,
    ) -> Result<()> {
        self.enqueue(!uses.is_empty(), |runtime| {
            uses.iter().try_for_each(|&(memory, access)| memory.acquire(self, access))?;
            work(runtime)
        })
    }

    /// Copies as many of `bytes` as the memory holds, and waits.
    ///
    /// # Safety
    ///
    /// The end that `function` takes for the device's must be the memory's start, and the other
    /// must be valid for `bytes`.
    unsafe fn copy(
        &self,
        function: CopyFunction,
        used @ (memory, _): Use,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
    ) -> Result<()> {
        let bytes = bytes.min(memory.bytes());
        if bytes == 0 {
            return Ok(());
        }
        // Apart from the copy, which may block, and would then hold up every other thread.
        self.queue(&[used], |_| Ok(()))?;
        // SAFETY: the caller vouches for the pointers, and the copy is over before this returns.
        self.context().enter(|runtime| unsafe {
            call!(runtime, function, to, from, bytes, self.handle())?;
            self.synchronize()
        })
    }
}

impl Drop for Memory {
    /// Waits for its own streams only: a wait for the device spoils every capture of a graph.
    fn drop(&mut self) {
        let Some(allocation) = self.allocation.take() else { return };
        let Users { writer, readers } =
            self.users.get_mut().unwrap_or_else(PoisonError::into_inner);
        let mut pending = writer.iter().chain(&*readers).filter(|user| user.is_pending());
        let wait = || pending.try_for_each(|user| user.stream.synchronize());
        if self.context.enter(|runtime| runtime.beside_captures(wait)).is_err() {
            allocation.orphan();
        }
    }
}
