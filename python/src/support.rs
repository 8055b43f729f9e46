//! What a device can run. Compilers ask this too, and they have no arrays.

use flash_attn_hip::{DType, Device, Result, Workload};
use pyo3::prelude::*;

use crate::errors::without_panic;

/// Why `device` cannot run both passes with this dtype and these head dims, or `None` if it can.
#[pyfunction]
pub fn refusal(
    py: Python,
    device: &str,
    dtype: &str,
    head_dim: usize,
    value_dim: usize,
) -> PyResult<Option<String>> {
    let dtype = match dtype {
        "float16" => DType::F16,
        "bfloat16" => DType::BF16,
        "float32" => DType::F32,
        _ => return Ok(Some(format!("the dtype is {dtype}"))),
    };
    let workload = Workload::new(dtype, head_dim).value_dim(value_dim);
    let ask = || -> Result<()> { Device::open(device.parse()?)?.supports(workload) };
    without_panic(|| Ok(py.detach(ask).err().map(|error| error.to_string())))
}
