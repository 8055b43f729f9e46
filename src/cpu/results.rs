//! What a forward pass writes.

use super::logits::sink_score;
use super::rows::{Rows, Selection};
use crate::problem::{Problem, Strided, state};

#[derive(Clone, Copy)]
pub struct Results<'a> {
    pub out: Strided<'a>,
    pub lse: Option<Strided<'a>>,
    pub state: Option<Strided<'a>>,
}

impl Results<'_> {
    /// Writes the LSE and the state. `of_row` gives a row's maximum, its sum and its sink.
    ///
    /// # Safety
    ///
    /// The tensors must be valid host memory, and no other thread may touch these rows.
    pub unsafe fn write_softmax(
        &self,
        problem: &Problem,
        rows: &Selection,
        of_row: impl Fn(usize) -> [f32; 3],
    ) {
        // SAFETY: the caller's promise is the same.
        let rows_of = |result| unsafe { Rows::new(result, rows) };
        if let Some(lse) = &self.lse {
            let unit = f64::from(problem.logit_scale());
            for (i, mut row) in rows_of(lse).iter().enumerate() {
                let [maximum, sum, sink] = of_row(i);
                // The way to a score and back would round a sink.
                let is_sink = problem.sinks.is_some() && maximum == sink_score(problem, sink);
                let logit = if is_sink { sink.into() } else { unit * f64::from(maximum) };
                row.set(0, (logit + f64::from(sum).ln()) as f32);
            }
        }
        if let Some(saved) = &self.state {
            for (i, mut row) in rows_of(saved).iter().enumerate() {
                let [maximum, sum, _] = of_row(i);
                row.set(state::MAXIMUM, maximum);
                row.set(state::SUM, sum);
            }
        }
    }
}
