//! What a device can run. Compilers ask this too, and they have no arrays.

use flash_attn_hip::{Device, Result, Workload};
use pyo3::prelude::*;

use crate::dlpack::Element;
use crate::errors::without_panic;
use crate::operand::FLOATS;

/// Why `device` cannot run both passes with this dtype and these head dims, or `None` if it can.
#[pyfunction]
pub fn refusal(
    py: Python,
    device: &str,
    dtype: &str,
    head_dim: usize,
    value_dim: usize,
) -> PyResult<Option<String>> {
    let float = Element::named(dtype).filter(|element| FLOATS.contains(&element.name));
    let Some(dtype) = float.and_then(|element| element.dtype) else {
        return Ok(Some(format!("the dtype is {dtype}")));
    };
    let workload = Workload::new(dtype, head_dim).value_dim(value_dim);
    let ask = || -> Result<()> { Device::open(device.parse()?)?.supports(workload) };
    without_panic(|| Ok(py.detach(ask).err().map(|error| error.to_string())))
}
