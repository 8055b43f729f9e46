//! The choice of a pass and its kernels for a problem.

use super::backward::{self, Backward, Delta, QueryResults};
use super::cache::decode::{self, Decode};
use super::forward::{self, Forward};
use super::kernels::{self, Kernels};
use super::tiling::Tiling;
use super::{sharing, unused};
use crate::problem::{Problem, Saved, Task, Workspace};
use crate::{DeviceId, Error, Result, Threads};

/// A problem, with its kernels chosen and its work divided.
pub struct Plan<'a> {
    tiling: Tiling<'a>,
    workers: usize,
    pass: Pass<'a>,
}

#[expect(clippy::large_enum_variant, reason = "a call makes one, on the stack")]
enum Pass<'a> {
    Forward(Forward<'a>),
    Backward(Backward<'a>),
    /// A cache's sequences with few queries, and the others.
    Cached(Option<Decode<'a>>, Option<Forward<'a>>),
}

impl<'a> Plan<'a> {
    pub fn fastest(threads: &dyn Threads, problem: &'a Problem) -> Self {
        let tiling = Tiling::new(problem, kernels::fastest(problem.dtype));
        let dim = problem.head_dim.midpoint(problem.value_dim);
        let work = [problem.heads, tiling.extent.total_work, dim];
        let workers = sharing::worth_waking(threads, &work);
        match problem.cache {
            Some(_) => Self::cached(tiling, workers, Decode::fastest_kernels(problem)),
            None => Self::new(tiling, workers),
        }
    }

    pub fn cached(tiling: Tiling<'a>, workers: usize, decoding: &'static dyn Kernels) -> Self {
        let problem @ &Problem {
            cache: Some(cache), task: Task::Forward { out, lse, state }, ..
        } = tiling.problem
        else {
            unreachable!("the checks give a cache no other task")
        };
        let results = forward::Results { out, lse, state };
        let decode = Decode::new(problem, &cache, results, decoding, workers);
        let takes_all = decode::takes_queries(problem, tiling.extent.queries);
        let forward = (!takes_all).then(|| Forward::new(tiling, results, workers));
        Self { tiling, workers, pass: Pass::Cached(decode, forward) }
    }

    pub fn new(tiling: Tiling<'a>, workers: usize) -> Self {
        let backward = |state, dout, delta, query_results, key_results| {
            let tensors = backward::Tensors { state, dout, delta, query_results, key_results };
            Pass::Backward(Backward::new(tiling, tensors, workers))
        };
        let from_saved = |Saved { out, state, dout, dlse }, query_results, key_results| {
            backward(state, dout, Delta::Refine { out, dlse }, Some(query_results), key_results)
        };
        let pass = match tiling.problem.task {
            Task::Forward { out, lse, state } => {
                Pass::Forward(Forward::new(tiling, forward::Results { out, lse, state }, workers))
            }
            Task::Backward { saved, dq, keys } => {
                from_saved(saved, QueryResults { dq, row_terms: None, mean_key: None }, Some(keys))
            }
            Task::QueryPhase { saved, dq, row_terms, mean_key } => {
                from_saved(saved, QueryResults { dq, row_terms: Some(row_terms), mean_key }, None)
            }
            Task::KeyValuePhase { state, dout, row_terms, keys } => {
                backward(state, dout, Delta::Known { row_terms }, None, Some(keys))
            }
        };
        Self { tiling, workers, pass }
    }

    pub fn workspace_size(&self) -> Result<usize> {
        let bytes = match &self.pass {
            Pass::Forward(pass) => pass.workspace_size(),
            Pass::Backward(pass) => pass.workspace_size(),
            Pass::Cached(few, many) => (few.as_ref().map_or(0, Decode::workspace_size))
                .max(many.as_ref().map_or(0, Forward::workspace_size)),
        };
        let fits = isize::try_from(bytes).is_ok();
        fits.then_some(bytes).ok_or(Error::OutOfMemory { device: DeviceId::Cpu, bytes })
    }

    /// # Safety
    ///
    /// As for [`run`](super::run).
    pub unsafe fn run(&self, threads: &dyn Threads, workspace: Workspace) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            unused::fill(threads, self.workers, self.tiling.problem);
            match &self.pass {
                Pass::Forward(pass) => pass.run(threads, workspace),
                Pass::Backward(pass) => pass.run(threads, workspace),
                Pass::Cached(few, many) => {
                    few.iter().try_for_each(|pass| pass.run(threads, workspace))?;
                    many.iter().try_for_each(|pass| pass.run(threads, workspace))
                }
            }
        }
    }
}
