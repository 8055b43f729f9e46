//! An eager call on PyTorch's tensors that wants only its output.
//!
//! Exporting, transposing and allocating tensors from Python would take several times as long as a
//! small call's kernel, so here the native module does all that itself.

use flash_attn_hip::Forward;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::call::{Call, field};
use crate::errors::without_panic;
use crate::inference::Extras;
use crate::operand::{FLOATS, Operand};
use crate::passes::{Array, required, result};
use crate::queue::Queue;

/// Any allocator has room for so many elements. Larger results wait for the checks of their sizes.
pub const SMALL: usize = 1 << 24;

/// `call` holds tensors, which `export` turns into capsules. With `by_heads`, they and the result
/// are `(batch, heads, seq, dim)`. `inference` is the `extras` and the `caches` of
/// [`infer`](crate::inference::infer).
///
/// Returns `None`, with nothing done, for a call that is not of the usual kind. The general path
/// then runs it, or says what is wrong with it.
#[pyfunction]
#[pyo3(signature = (call, by_heads, export, queue, inference = None))]
pub fn eager_output<'py>(
    call: &Bound<'py, PyAny>,
    by_heads: bool,
    export: Bound<'py, PyAny>,
    queue: Queue<'py>,
    inference: Option<(Bound<'py, PyAny>, Bound<'py, PyTuple>)>,
) -> PyResult<Option<Array<'py>>> {
    without_panic(|| {
        let (py, like, heads_first) = (call.py(), field!(call.q), field!(call.heads_first));
        let Ok(call) = &mut Call::exported_by(call, Some(export)) else { return Ok(None) };
        let extras = inference.map(|(extras, caches)| Extras::new(call, &extras, &caches));
        let Ok(extras) = extras.transpose() else { return Ok(None) };
        let rank = if call.is_packed() { 3 } else { 4 };
        let Some([q, _, v]) = call
            .inputs_apart()
            .filter(|x| x.iter().all(|x| x.shape().len() == rank) && !x[0].dtype().is_fp8())
        else {
            return Ok(None);
        };
        let mut shape = SmallVec::<[usize; 4]>::from_slice(q.shape());
        shape[rank - 1] = v.shape()[rank - 1];
        if !(1..=SMALL).contains(&shape.iter().fold(1, |all, &size| size.saturating_mul(all))) {
            return Ok(None);
        }

        let sizes = PyTuple::new(py, &shape)?;
        let tensor = match shape[..] {
            [_, outer, inner, dim] if by_heads != heads_first.extract::<bool>()? => {
                let strides = (outer * inner * dim, dim, outer * dim, 1);
                like.call_method1(intern!(py, "new_empty_strided"), (sizes, strides))?
            }
            _ => like.call_method1(intern!(py, "new_empty"), (sizes,))?,
        };
        let mut out = required(call, "out", FLOATS, &tensor)?;
        if by_heads {
            call.inputs_mut().chain([&mut out]).for_each(Operand::swap_heads_and_seq);
        }
        let forward = Forward::new(result(&out, 4)?);
        match extras {
            Some(extras) => extras.run(call, forward, &queue)?,
            None => queue.run(py, call.device(), &call.attention()?, forward)?,
        }
        Ok(Some(tensor))
    })
}
