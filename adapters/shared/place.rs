//! Where a call runs, and how its kernels are ordered among the framework's own.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::c_void;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use flash_attn_hip::{Attention, DType, Device, DeviceId, Pass, Stream, TensorViewMut};

use super::Error;

/// A device of a framework, for the length of one pass.
pub trait Place {
    /// The framework's own memory, with a dtype and a shape.
    type Buffer;

    fn queue(&self) -> &Queue;

    /// Row-major, with any contents.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Self::Buffer, Error>;

    /// `buffer` is one that [`allocate`](Self::allocate) has just made.
    fn view_mut<'a>(&'a self, buffer: &'a mut Self::Buffer) -> Result<TensorViewMut<'a>, Error>;

    /// Runs the pass after all that the framework has queued, and before all that it will. So once
    /// this returns, the framework may read the results, and drop any tensor.
    fn run(&self, attention: &Attention, pass: impl Pass) -> Result<(), Error> {
        let stream = self.queue().stream();
        if let Queue::Host(_) = self.queue() {
            return Ok(attention.run(stream, pass)?);
        }
        // From the framework's pool, which would not know of memory that this crate kept.
        let mut workspace =
            self.allocate(DType::U8, &[attention.workspace_size(stream, &pass)?])?;
        let workspace = self.view_mut(&mut workspace)?;
        let Queue::Beside { wait_for_framework, .. } = self.queue() else {
            return Ok(attention.run_with_workspace(stream, pass, workspace)?);
        };
        // Only after the last allocation: a pool hands out memory that queued kernels still use.
        wait_for_framework()?;
        let queued = attention.run_with_workspace(stream, pass, workspace);
        // Also after an error, since some of the kernels may have been queued.
        let finished = stream.synchronize();
        Ok(queued.and(finished)?)
    }
}

pub enum Queue {
    /// The CPU, on which a pass is over when it returns.
    Host(Stream),
    /// The framework's own stream. Nothing waits.
    Within(Stream),
    /// A stream of ours, because the framework keeps its own private. The host waits for the
    /// framework's before a pass, and for ours after it.
    Beside { stream: Arc<Stream>, wait_for_framework: Box<dyn Fn() -> Result<(), Error>> },
}

impl Queue {
    pub fn host() -> Result<Self, Error> {
        Ok(Self::Host(Stream::new(&Device::cpu())?))
    }

    /// # Safety
    ///
    /// `handle` must be a stream of `device` that outlives the result. The framework must queue all
    /// its work on the call's tensors there, and free them in the order of that stream.
    pub unsafe fn within(device: DeviceId, handle: *mut c_void) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        Ok(Self::Within(unsafe { Stream::from_raw(&Device::open(device)?, handle)? }))
    }

    /// `wait_for_framework` returns when all has run that one of the framework's own kernels would
    /// come after, if it had the call's tensors.
    pub fn beside(
        device: DeviceId,
        wait_for_framework: impl Fn() -> Result<(), Error> + 'static,
    ) -> Result<Self, Error> {
        static STREAMS: LazyLock<Mutex<HashMap<DeviceId, Arc<Stream>>>> =
            LazyLock::new(Mutex::default);
        let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
        let stream = match streams.entry(device) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(Stream::new(&Device::open(device)?)?.into()).clone(),
        };
        Ok(Self::Beside { stream, wait_for_framework: Box::new(wait_for_framework) })
    }

    pub fn stream(&self) -> &Stream {
        match self {
            Self::Host(stream) | Self::Within(stream) => stream,
            Self::Beside { stream, .. } => stream,
        }
    }
}

/// Refuses a buffer whose bytes could not be addressed.
pub fn element_count(dtype: DType, shape: &[usize]) -> Result<usize, Error> {
    // Even in an empty tensor, the strides must fit.
    let times = |bytes: isize, &size: &usize| bytes.checked_mul(size.max(1).try_into().ok()?);
    let bytes = shape.iter().try_fold(dtype.size().cast_signed(), times);
    bytes.map(|_| shape.iter().product()).ok_or_else(|| Error::out_of_memory(shape))
}
