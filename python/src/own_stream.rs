//! The streams for arrays that are not PyTorch's.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use flash_attn_hip::{Device, DeviceId, Stream};
use pyo3::prelude::*;

use crate::errors::to_python;

/// There is one for each device.
pub fn own_stream(py: Python, device: DeviceId) -> PyResult<Arc<Stream>> {
    static STREAMS: LazyLock<Mutex<HashMap<DeviceId, Arc<Stream>>>> = LazyLock::new(Mutex::default);
    // Locked only under the GIL, which a fork holds too.
    let streams = || STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(stream) = streams().get(&device) {
        return Ok(stream.clone());
    }
    let stream = py.detach(|| Stream::new(&Device::open(device)?)).map_err(to_python)?;
    Ok(streams().entry(device).or_insert(Arc::new(stream)).clone())
}
