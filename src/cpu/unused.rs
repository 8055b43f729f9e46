//! The results of rows that no sequence uses.

use super::rows::{Rows, Selection};
use super::sequences::Axis;
use super::sharing::share;
use super::sizes::{BLOCK, cut};
use crate::Threads;
use crate::problem::{KeyGradients, Problem, Strided, Task, state};

/// A result, and the one element of each unused row that is -inf instead of 0.
type Target<'a> = (Option<Strided<'a>>, Option<usize>);

/// # Safety
///
/// The problem's tensors must be valid host memory.
pub unsafe fn fill(threads: &dyn Threads, workers: usize, problem: &Problem) {
    fn zeros<'a>(results: &[Option<Strided<'a>>]) -> [Target<'a>; 3] {
        std::array::from_fn(|i| (results.get(i).copied().flatten(), None))
    }
    let of_keys = |KeyGradients { dk, dv, .. }| zeros(&[Some(dk), Some(dv)]);
    let targets = match problem.task {
        Task::Forward { out, lse, state, .. } => {
            [[(Some(out), None), (lse, Some(0)), (state, Some(state::MAXIMUM))], zeros(&[])]
        }
        Task::Backward { dq, keys, .. } => [zeros(&[Some(dq)]), of_keys(keys)],
        Task::QueryPhase { dq, row_terms, mean_key, .. } => {
            [zeros(&[Some(dq), Some(row_terms), mean_key]), zeros(&[])]
        }
        Task::KeyValuePhase { keys, .. } => [zeros(&[]), of_keys(keys)],
    };
    for (axis, targets) in Axis::both(problem).into_iter().zip(targets) {
        let pieces = |(batch, gap)| cut(gap, BLOCK).map(move |positions| (batch, positions));
        let mut pieces = axis.gaps().flat_map(pieces).peekable();
        if targets[0].0.is_none() || pieces.peek().is_none() {
            continue;
        }
        share(threads, &mut vec![(); workers], pieces, |(), (batch, positions)| {
            for (result, lowest) in &targets {
                let Some(result) = result else { continue };
                let heads = result.shape[2];
                let rows = positions.start * heads..positions.end * heads;
                let selection = Selection { batch, heads: 0..heads, rows };
                // SAFETY: the caller's promise, and the pieces are disjoint.
                let rows = unsafe { Rows::new(result, &selection) };
                rows.clear();
                if let Some(index) = *lowest {
                    rows.iter().for_each(|mut row| row.set(index, f32::NEG_INFINITY));
                }
            }
        });
    }
}
