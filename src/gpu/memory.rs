//! Owned GPU memory, which knows the streams that are using it.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use super::runtime::{api, call};
use super::{Context, Stream};
use crate::{Error, Result};

/// One allocation.
pub(crate) struct Memory {
    context: Arc<Context>,
    data: *mut u8,
    bytes: usize,
    users: Mutex<Users>,
}

// SAFETY: the host never dereferences the pointer, and the runtime is thread-safe.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

/// The stream of the latest write, and those that have read since.
#[derive(Default)]
struct Users {
    writer: Option<Stream>,
    readers: Vec<Stream>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Memory that queued work will touch, and how.
pub(crate) type Use<'a> = (&'a Memory, Access);

impl Memory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let mut memory =
            Self { context: context.clone(), data: null_mut(), bytes, users: Mutex::default() };
        if bytes == 0 {
            return Ok(memory);
        }
        let data = &raw mut memory.data;
        // SAFETY: `data` points at a live pointer.
        match context.enter(|runtime| unsafe { call!(runtime, allocate(data, bytes)) }) {
            Err(Error::Runtime { code: api::OUT_OF_MEMORY, .. }) => {
                Err(Error::OutOfMemory { device: context.info.id, bytes })
            }
            result => result.map(|()| memory),
        }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.data
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes `stream` wait for the other streams that `access` conflicts with, and records it.
    /// A program with one stream never waits.
    pub(super) fn acquire(&self, stream: &Stream, access: Access) -> Result<()> {
        let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        let is_reader = users.readers.contains(stream);
        // A reader has already waited for the writer.
        if let Some(writer) = users.writer.as_ref().filter(|_| !is_reader) {
            stream.wait_for(writer)?;
        }
        match access {
            Access::Read if is_reader => {}
            Access::Read => users.readers.push(stream.clone()),
            Access::Write => {
                users.readers.iter().try_for_each(|reader| stream.wait_for(reader))?;
                users.readers.clear();
                users.writer = Some(stream.clone());
            }
        }
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.data.is_null() {
            return;
        }
        // SAFETY: the pointer came from the runtime, and the device is idle before it is freed.
        // If waiting fails, the memory leaks rather than vanish under a kernel.
        let _ = self.context.enter(|runtime| unsafe {
            call!(runtime, device_synchronize())?;
            call!(runtime, free(self.data))
        });
    }
}
