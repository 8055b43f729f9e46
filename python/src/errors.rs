//! The library's errors as Python's.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use flash_attn_hip::Error;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::{PyErr, PyResult, PyTypeInfo};

pyo3::import_exception!(flash_attn_hip._arguments, LengthError);

/// The arguments that have another name in Python.
const RENAMED: [(&str, &str); 9] = [
    ("scale", "softmax_scale"),
    ("dropout", "dropout_p"),
    ("used_queries", "seqused_q"),
    ("used_keys", "seqused_k"),
    ("lengths", "cache_seqlens"),
    ("common_length", "cache_seqlens"),
    ("batch_indices", "cache_batch_idx"),
    ("left_padding", "cache_leftpad"),
    ("max_splits", "num_splits"),
];

pub fn to_python(mut error: Error) -> PyErr {
    let Error::InvalidArgument { argument, .. } = &mut error else {
        return PyRuntimeError::new_err(error.to_string());
    };
    *argument = RENAMED.iter().find(|(rust, _)| rust == argument).map_or(argument, |names| names.1);
    match *argument {
        "cache_seqlens" | "cu_seqlens_k" => LengthError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// An exception in the words of [`Error::InvalidArgument`].
pub fn invalid<E: PyTypeInfo>(argument: &str, reason: impl Display, fix: impl Display) -> PyErr {
    PyErr::new::<E, _>(format!("invalid `{argument}`: {reason}; {fix}"))
}

pub fn missing(argument: &str) -> PyErr {
    invalid::<PyTypeError>(argument, "it is None", "pass an array")
}

/// `pyo3` would raise a panic as a `BaseException`, which `except Exception` lets through.
pub fn without_panic<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(PyRuntimeError::new_err(format!("a bug in flash-attn-hip ({text}); please report it")))
    })
}
