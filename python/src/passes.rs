//! The passes. Each writes arrays that the Python package has just allocated for it.

use flash_attn_hip::{Backward, Forward, Saved, TensorViewMut};
use pyo3::prelude::*;

use crate::call::{Call, Inputs, Seed};
use crate::errors::{missing, without_panic};
use crate::operand::{BYTES, FLOAT32, FLOATS, INDICES, Kind, Operand};
use crate::queue::Queue;

pub type Array<'py> = Bound<'py, PyAny>;

#[pyfunction]
#[pyo3(signature = (call, results, queue, residual = None))]
pub fn forward<'py>(
    call: &Bound<'py, PyAny>,
    results: (Array<'py>, Array<'py>, Array<'py>),
    queue: Queue<'py>,
    residual: Option<Array<'py>>,
) -> PyResult<()> {
    without_panic(|| {
        let (call, (out, lse, state)) = (Call::new(call)?, results);
        let out = required(&call, "out", FLOATS, &out)?;
        let lse = Operand::beside(call.q(), "lse", FLOAT32, &lse)?;
        let state = Operand::beside(call.q(), "state", FLOAT32, &state)?;
        let residual = residual.map(|x| required(&call, "residual", BYTES, &x)).transpose()?;
        let mut pass = Forward::new(result(&out, 4)?);
        if let Some(residual) = &residual {
            pass = pass.residual(result(residual, 4)?);
        }
        if let Some(lse) = &lse {
            pass = pass.lse(result(lse, 3)?);
        }
        if let Some(state) = &state {
            pass = pass.state(result(state, 4)?);
        }
        queue.run(call.py(), call.device(), &call.attention()?, pass)
    })
}

/// `out`, `state` and `dout`, and perhaps `dlse`.
pub struct SavedArrays<'py>([Operand<'py>; 3], Option<Operand<'py>>);

impl<'py> SavedArrays<'py> {
    pub fn new(call: &Call<'py>, [out, state, dout, dlse]: &[Array<'py>; 4]) -> PyResult<Self> {
        let out = required(call, "out", FLOATS, out)?;
        let state = required(call, "state", FLOAT32, state)?;
        let dout = required(call, "dout", FLOATS, dout)?;
        Ok(Self([out, state, dout], Operand::beside(call.q(), "dlse", FLOAT32, dlse)?))
    }

    pub fn view(&self) -> PyResult<Saved<'_>> {
        let [out, state, dout] = self.0.each_ref().map(|x| x.whole().raised_to(4).view());
        let saved = Saved::new(out?, state?, dout?);
        Ok(match &self.1 {
            Some(dlse) => saved.dlse(dlse.whole().raised_to(3).view()?),
            None => saved,
        })
    }
}

#[pyfunction]
#[pyo3(signature = (call, saved, gradients, queue, residual = None))]
pub fn backward<'py>(
    call: &Bound<'py, PyAny>,
    saved: [Array<'py>; 4],
    gradients: [Array<'py>; 5],
    queue: Queue<'py>,
    residual: Option<Array<'py>>,
) -> PyResult<()> {
    without_panic(|| {
        let call = Call::new(call)?;
        let saved = SavedArrays::new(&call, &saved)?;
        let [dq, dk, dv, dbias, dsinks] = gradients;
        let inputs = Inputs::new([dq, dk, dv], None)?;
        let dbias = Operand::beside(call.q(), "dbias", FLOATS, &dbias)?;
        let dsinks = Operand::beside(call.q(), "dsinks", FLOAT32, &dsinks)?;
        // SAFETY: these arrays are new, and the parts of a stack are disjoint.
        let [dq, dk, dv] = inputs.parts()?.map(|part| unsafe { part.view_mut() });
        let residual = residual.map(|x| required(&call, "residual", BYTES, &x)).transpose()?;
        let mut saved = saved.view()?;
        if let Some(residual) = &residual {
            saved = saved.residual(residual.whole().raised_to(4).view()?);
        }
        let mut pass = Backward::new(saved, dq?, dk?, dv?);
        if let Some(dbias) = &dbias {
            pass = pass.dbias(result(dbias, 4)?);
        }
        if let Some(dsinks) = &dsinks {
            pass = pass.dsinks(result(dsinks, 1)?);
        }
        queue.run(call.py(), call.device(), &call.attention()?, pass)
    })
}

/// With `cu_seqlens_q`, the mask is `(heads, total_q, keys)`.
#[pyfunction]
pub fn dropout_mask<'py>(
    dropout_p: f64,
    seed: Array<'py>,
    cu_seqlens_q: Array<'py>,
    mask: Array<'py>,
    queue: Queue<'py>,
) -> PyResult<()> {
    without_panic(|| {
        let operand = Operand::new("mask", BYTES, &mask)?;
        let seed = Seed::new(&operand, &seed)?.ok_or_else(|| missing("seed"))?;
        let (dropout, view) = (seed.dropout(dropout_p)?, result(&operand, 4)?);
        let starts = Operand::beside(&operand, "cu_seqlens_q", INDICES, &cu_seqlens_q)?;
        let starts = starts.as_ref().map(|starts| starts.whole().view()).transpose()?;
        let stream = queue.stream(mask.py(), operand.device)?;
        queue.submit(mask.py(), &stream, || match starts {
            Some(starts) => dropout.write_packed_mask(&stream, starts, view),
            None => dropout.write_mask(&stream, view),
        })
    })
}

pub fn required<'py>(
    call: &Call<'py>,
    name: &'static str,
    kind: Kind,
    array: &Array<'py>,
) -> PyResult<Operand<'py>> {
    Operand::beside(call.q(), name, kind, array)?.ok_or_else(|| missing(name))
}

pub fn result<'a>(operand: &'a Operand, rank: usize) -> PyResult<TensorViewMut<'a>> {
    // SAFETY: results are new arrays, and each is viewed once.
    unsafe { operand.whole().raised_to(rank).view_mut() }
}
