//! Where a call runs: its stream or threads, and its workspace.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use flash_attn_hip::{Attention, Device, DeviceId, Pass, Plan, Result, Stream};
use pyo3::prelude::*;

use crate::errors::to_python;
use crate::operand::{BYTES, Operand};
use crate::own_stream::own_stream;
use crate::threads;

/// On the CPU, up to so many bytes come sooner from Rust's allocator than through Python.
const SMALL_WORKSPACE: usize = 32 << 10;

/// What PyTorch lends to a call. What it does not lend, the call brings itself.
#[derive(FromPyObject)]
pub struct Queue<'py>(
    /// PyTorch's thread count.
    Option<usize>,
    /// Its current stream on a GPU. Without one, a call waits for its kernels.
    Option<usize>,
    /// A function from a number of bytes to an array of them.
    Option<Bound<'py, PyAny>>,
);

impl Queue<'_> {
    pub fn run(
        &self,
        py: Python,
        device: DeviceId,
        attention: &Attention,
        pass: impl Pass + Send,
    ) -> PyResult<()> {
        let stream = self.stream(py, device)?;
        let Self(.., Some(allocate)) = self else {
            return self.submit(py, &stream, || attention.run(&stream, pass));
        };
        let run = |plan: Plan| {
            let bytes = plan.workspace_size();
            if bytes == 0 || (device == DeviceId::Cpu && bytes <= SMALL_WORKSPACE) {
                return self.submit(py, &stream, || plan.run());
            }
            let workspace = Operand::new("workspace", BYTES, &allocate.call1((bytes,))?)?;
            // SAFETY: the array is new, and only this call has it.
            let view = unsafe { workspace.whole().view_mut()? };
            self.submit(py, &stream, || plan.run_with_workspace(view))
        };
        attention.plan(&stream, pass, run).map_err(to_python)?
    }

    pub fn stream(&self, py: Python, device: DeviceId) -> PyResult<Arc<Stream>> {
        let stream = match (device, self) {
            (DeviceId::Cpu, Self(threads, ..)) => Stream::new(&threads::cpu(py, *threads)),
            (_, Self(_, None, _)) => return own_stream(py, device),
            (_, Self(_, Some(handle), _)) => py.detach(|| {
                let handle = with_exposed_provenance_mut(*handle);
                // SAFETY: this is PyTorch's current stream on that device, which outlives the call,
                // and the library uses the runtime that PyTorch has loaded.
                unsafe { Stream::from_raw(&Device::open(device)?, handle) }
            }),
        };
        stream.map(Arc::new).map_err(to_python)
    }

    /// Runs `work`, which queues on `stream`, without the GIL.
    pub fn submit(
        &self,
        py: Python,
        stream: &Stream,
        work: impl FnOnce() -> Result<()> + Send,
    ) -> PyResult<()> {
        let is_lent = self.1.is_some();
        // A foreign array may be freed once the call returns, even if only a part was queued.
        py.detach(|| work().and(if is_lent { Ok(()) } else { stream.synchronize() }))
            .map_err(to_python)
    }
}
