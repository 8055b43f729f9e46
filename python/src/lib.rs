//! `flash_attn_hip._native`: hands Python's arrays to the Rust API. `_native.pyi` has the
//! signatures.
//!
//! The Python package allocates all results, and nothing else may call this module.

mod call;
mod device_array;
mod dlpack;
mod eager;
mod errors;
mod foreign;
mod inference;
mod latent;
mod operand;
mod own_stream;
mod partial;
mod passes;
mod queue;
mod residual;
mod settings;
mod support;
mod threads;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::device_array::DeviceArray;
    #[pymodule_export]
    use crate::eager::eager_output;
    #[pymodule_export]
    use crate::inference::infer;
    #[pymodule_export]
    use crate::latent::latent;
    #[pymodule_export]
    use crate::operand::describe;
    #[pymodule_export]
    use crate::partial::{key_value_phase, merge, query_phase};
    #[pymodule_export]
    use crate::passes::{backward, dropout_mask, forward};
    #[pymodule_export]
    use crate::residual::wants_residual;
    #[pymodule_export]
    use crate::settings::{set_batch_invariant, set_workspace_limit};
    #[pymodule_export]
    use crate::support::refusal;

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        crate::threads::note_import();
        module.add("MAX_AXIS", flash_attn_hip::MAX_SEQUENCE)?;
        module.add("MAX_HEAD_DIM", flash_attn_hip::table::MAX_HEAD_DIM)?;
        module.add("MAX_LATENT_DIM", flash_attn_hip::table::MAX_LATENT_DIM)?;
        module.add("MAX_ROWS", flash_attn_hip::MAX_ROWS)?;
        module.add("SMALL", crate::eager::SMALL)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }

    /// Runs the `flash-attn-hip` command, and returns its exit code.
    #[pyfunction]
    fn command(py: Python, words: Vec<OsString>) -> PyResult<u8> {
        crate::errors::without_panic(|| Ok(py.detach(|| flash_attn_hip::cli::main(words))))
    }
}
