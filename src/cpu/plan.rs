//! The choice of a pass and its kernels for a problem.

use super::backward::{self, Backward, Delta, QueryResults};
use super::cache::{append, top_k};
use super::decode::{self, Decode};
use super::forward::Forward;
use super::kernels::{Kernels, for_decoding};
use super::overrides::Overrides;
use super::results::Results;
use super::tiling::Tiling;
use super::{sharing, unused};
use crate::device::float_mode;
use crate::problem::{Problem, Saved, Task, Workspace};
use crate::{DType, DeviceId, Error, Result, Threads};

/// A problem, with its kernels chosen and its work divided.
pub(crate) struct Plan<'a> {
    threads: &'a dyn Threads,
    problem: &'a Problem<'a>,
    workers: usize,
    pass: Pass<'a>,
    workspace_size: usize,
}

#[expect(clippy::large_enum_variant, reason = "a call makes one, on the stack")]
enum Pass<'a> {
    Forward {
        appending: &'static dyn Kernels,
        /// For the sequences with few queries, and for the others.
        few: Option<Decode<'a>>,
        many: Option<Forward<'a>>,
    },
    Backward(Backward<'a>),
}

impl<'a> Plan<'a> {
    pub fn new(
        threads: &'a dyn Threads,
        overrides: Overrides,
        problem: &'a Problem<'a>,
    ) -> Result<Self> {
        let (workers, pass) = float_mode::by_default_on(threads, |threads| {
            let tiling = Tiling::new(problem, overrides.kernels(problem.dtype));
            let dim = problem.head_dim.midpoint(problem.value_dim);
            let work = [problem.heads, tiling.extent.total_work, dim];
            let workers =
                overrides.workers.unwrap_or_else(|| sharing::worth_waking(threads, &work));
            (workers, Pass::new(tiling, overrides, workers))
        });
        let bytes = pass.workspace_size().saturating_add(top_k::workspace_size(problem));
        isize::try_from(bytes).map_err(|_| Error::OutOfMemory { device: DeviceId::Cpu, bytes })?;
        let workspace_size = bytes + append::workspace_size(problem);
        Ok(Self { threads, problem, workers, pass, workspace_size })
    }

    pub fn workspace_size(&self) -> usize {
        self.workspace_size
    }

    /// # Safety
    ///
    /// The problem's tensors and a workspace of [`workspace_size`](Self::workspace_size) bytes must
    /// be in host memory, and nothing else may use that workspace.
    pub unsafe fn run(&self, workspace: Workspace) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        float_mode::by_default_on(self.threads, |threads| unsafe {
            unused::fill(threads, self.workers, self.problem);
            match &self.pass {
                Pass::Backward(pass) => pass.run(threads, workspace),
                Pass::Forward { appending, few, many } => {
                    let (q, rest) = append::run(threads, *appending, self.problem, workspace);
                    let (cache, rest) = top_k::close_gaps(self.problem, rest)?;
                    let prepared = &Problem { q, cache, ..*self.problem };
                    few.iter().try_for_each(|x| x.with_inputs_of(prepared).run(threads, rest))?;
                    many.iter().try_for_each(|x| x.with_inputs_of(prepared).run(threads, rest))
                }
            }
        })
    }
}

impl<'a> Pass<'a> {
    fn new(tiling: Tiling<'a>, overrides: Overrides, workers: usize) -> Self {
        let problem = tiling.problem;
        let backward = |state, dout, delta, query_results, key_results| {
            let tensors = backward::Tensors { state, dout, delta, query_results, key_results };
            Self::Backward(Backward::new(tiling, tensors, workers))
        };
        let from_saved = |Saved { out, state, dout, dlse, .. }, query_results, key_results| {
            backward(state, dout, Delta::Refine { out, dlse }, Some(query_results), key_results)
        };
        match problem.task {
            Task::Forward { out, lse, state, .. } => {
                let results = Results { out, lse, state };
                let forward = || Forward::new(tiling, results, workers);
                Self::Forward {
                    appending: overrides.kernels(DType::F32),
                    few: Decode::new(&tiling.with(for_decoding(tiling.kernels)), results, workers),
                    many: (!decode::takes_all(&tiling)).then(forward),
                }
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
        }
    }

    fn workspace_size(&self) -> usize {
        match self {
            Self::Backward(pass) => pass.workspace_size(),
            Self::Forward { few, many, .. } => (few.as_ref().map_or(0, Decode::workspace_size))
                .max(many.as_ref().map_or(0, Forward::workspace_size)),
        }
    }
}
