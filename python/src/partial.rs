//! The passes over a part of the keys. Each writes fp32 arrays that were just allocated for it.

use flash_attn_hip::{Forward, KeyValuePhase, Partial, QueryPhase};
use pyo3::prelude::*;

use crate::call::Call;
use crate::errors::without_panic;
use crate::operand::{FLOAT32, FLOATS, Operand};
use crate::passes::{Array, SavedArrays, required, result};
use crate::queue::Queue;

/// Merges pairs of an output and a state, from calls with the options of this one.
#[pyfunction]
pub fn merge<'py>(
    call: &Bound<'py, PyAny>,
    parts: Vec<[Array<'py>; 2]>,
    results: [Array<'py>; 3],
    queue: Queue<'py>,
) -> PyResult<()> {
    without_panic(|| {
        let call = Call::new(call)?;
        let attention = call.attention()?;
        let operands = parts.iter().map(|part| in_fp32(&call, ["out", "state"], part));
        let operands = operands.collect::<PyResult<Vec<_>>>()?;
        let parts = operands.iter().map(|[out, state]| {
            Ok(Partial::with_state(&attention, out.whole().view()?, state.whole().view()?))
        });
        let parts = parts.collect::<PyResult<Vec<_>>>()?;

        let [out, lse, state] = &in_fp32(&call, ["out", "lse", "state"], &results)?;
        let results = Forward::new(result(out, 4)?).lse(result(lse, 3)?).state(result(state, 4)?);
        let stream = queue.stream(call.py(), call.device())?;
        queue.submit(call.py(), &stream, || flash_attn_hip::merge(&stream, &parts, results))
    })
}

#[pyfunction]
pub fn query_phase<'py>(
    call: &Bound<'py, PyAny>,
    saved: [Array<'py>; 4],
    results: [Array<'py>; 3],
    queue: Queue<'py>,
) -> PyResult<()> {
    without_panic(|| {
        let call = Call::new(call)?;
        let saved = SavedArrays::new(&call, &saved)?;
        let results = in_fp32(&call, ["dq", "row_terms", "mean_key"], &results)?;
        let [dq, row_terms, mean_key] = results.each_ref().map(|operand| result(operand, 4));
        let phase = QueryPhase::new(saved.view()?, dq?, row_terms?).partial_keys(mean_key?);
        queue.run(call.py(), call.device(), &call.attention()?, phase)
    })
}

#[pyfunction]
pub fn key_value_phase<'py>(
    call: &Bound<'py, PyAny>,
    saved: [Array<'py>; 3],
    results: [Array<'py>; 3],
    queue: Queue<'py>,
) -> PyResult<()> {
    without_panic(|| {
        let call = Call::new(call)?;
        let ([state, dout, row_terms], [dk, dv, dsinks]) = (saved, results);
        let dout = required(&call, "dout", FLOATS, &dout)?;
        let [state, row_terms, dk, dv] =
            &in_fp32(&call, ["state", "row_terms", "dk", "dv"], &[state, row_terms, dk, dv])?;
        let dsinks = Operand::beside(call.q(), "dsinks", FLOAT32, &dsinks)?;

        let [state, dout, row_terms] = [state, &dout, row_terms].map(|x| x.whole().view());
        let mut phase =
            KeyValuePhase::new(state?, dout?, row_terms?, result(dk, 4)?, result(dv, 4)?);
        if let Some(dsinks) = &dsinks {
            phase = phase.dsinks(result(dsinks, 1)?);
        }
        queue.run(call.py(), call.device(), &call.attention()?, phase)
    })
}

fn in_fp32<'py, const N: usize>(
    call: &Call<'py>,
    names: [&'static str; N],
    arrays: &[Array<'py>; N],
) -> PyResult<[Operand<'py>; N]> {
    let operands = names.into_iter().zip(arrays).map(|(name, x)| required(call, name, FLOAT32, x));
    let operands = operands.collect::<PyResult<Vec<_>>>()?;
    Ok(operands.try_into().ok().expect("there is one for each name"))
}
