//! What DLPack does not tell about the arrays of other libraries.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyMemoryView, PyType};

use crate::errors::invalid;

/// The packages whose arrays never change, though their DLPack capsules do not say so.
const IMMUTABLE: [&str; 3] = ["jax", "jaxlib", "tensorflow"];

/// Whether the array's library relies on nobody writing it. Capsules from before DLPack 1.0 have no
/// flag for that, so this goes by the library, and by what Python's buffer protocol says.
pub fn is_immutable(array: &Bound<PyAny>) -> PyResult<bool> {
    if descends_from(array, |package, _| IMMUTABLE.contains(&package))? {
        return Ok(true);
    }
    PyMemoryView::from(array).map_or(Ok(false), |buffer| buffer.getattr("readonly")?.is_truthy())
}

/// The error for an object that lacks a method of DLPack.
pub fn not_an_array(name: &str, object: &Bound<PyAny>) -> PyResult<PyErr> {
    if descends_from(object, |package, class| (package, class) == ("jax", "Tracer"))? {
        let reason =
            "it is traced by `jax.jit`, `jax.grad` or `jax.vmap`, and has no memory to read";
        let fix = "make the call outside them, or through `jax.pure_callback`; for gradients, use \
                   `forward` and `backward`";
        return Ok(invalid::<PyTypeError>(name, reason, fix));
    }
    let reason = format!("it is a {}", object.get_type().name()?);
    let fix = "pass a PyTorch tensor, a NumPy array, or an array with `__dlpack__` and \
               `__dlpack_device__`";
    Ok(invalid::<PyTypeError>(name, reason, fix))
}

/// Asks `matches` about the package and the name of each class of `object`, which imports nothing.
fn descends_from(object: &Bound<PyAny>, matches: impl Fn(&str, &str) -> bool) -> PyResult<bool> {
    for class in object.get_type().mro() {
        let class = class.cast_into::<PyType>()?;
        let module = class.module()?;
        let package = module.to_str()?.split('.').next().unwrap_or_default();
        if matches(package, class.name()?.to_str()?) {
            return Ok(true);
        }
    }
    Ok(false)
}
