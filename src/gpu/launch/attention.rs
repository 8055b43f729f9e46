//! The launches of the forward and backward passes.

use smallvec::SmallVec;

use super::grid::{Grid, tile_count};
use super::params::{PATCH_KEYS, Params, or_null};
use super::staging::Staging;
use crate::gpu::modules::Kernel;
use crate::gpu::table::{Role, Utility};
use crate::gpu::{Context, Stream};
use crate::problem::{KeyGradients, Problem, Saved, Strided, Task, row_terms};
use crate::{DType, Result};

pub(super) struct AttentionPlan<'a> {
    context: &'a Context,
    problem: &'a Problem<'a>,
    kernels: &'a [Kernel],
    pub staging: Staging<'a>,
    params: Params,
    launches: SmallVec<[(Kernel, Grid); 4]>,
}

impl<'a> AttentionPlan<'a> {
    pub fn new(context: &'a Context, problem: &'a Problem<'a>) -> Result<Self> {
        let Problem { logits, dropout, .. } = problem;
        let is_general = logits.are_scores() || logits.mask.is_some() || dropout.is_some();
        let mut staging = Staging::new(context)?;
        let params = Params {
            q: staging.input(&problem.q)?,
            k: staging.input(&problem.k)?,
            v: staging.input(&problem.v)?,
            ..Params::with_options(problem)
        };
        let kernels = context.kernels_for(problem.workload(), is_general)?;
        let mut plan =
            Self { context, problem, kernels, staging, params, launches: SmallVec::new() };
        plan.add_task()?;
        Ok(plan)
    }

    /// # Safety
    ///
    /// As for [`Stream::launch`], with the problem's tensors and the workspace at this address.
    pub unsafe fn launch(&mut self, stream: &Stream, workspace: u64) -> Result<()> {
        self.staging.relocate(workspace);
        self.params.relocate(workspace);
        // SAFETY: the plan addresses only those, each within its shape. The kernels clamp every
        // index that they read from the device.
        unsafe {
            self.staging.around(stream, || {
                self.launches.iter().try_for_each(|&(kernel, grid)| {
                    stream.launch(kernel, grid.dimensions(), Params { grid, ..self.params })
                })
            })
        }
    }

    /// The checks let through only the tasks that the unit has kernels for.
    fn kernel(&self, role: Role) -> Kernel {
        self.kernels[role as usize]
    }

    fn add_task(&mut self) -> Result<()> {
        let problem = self.problem;
        match &problem.task {
            Task::Forward { out, lse, state } => {
                self.params.out = self.staging.result(out)?;
                (self.params.lse, self.params.state) = (or_null(lse), or_null(state));
                self.add_launch_owning(self.kernel(Role::Forward), out)
            }
            Task::Backward { saved, dq, keys } => {
                let shape = [problem.batch, problem.queries, problem.heads, row_terms::LEN];
                let row_terms = self.staging.take(DType::F32, shape)?;
                self.add_query_phase(saved, dq, &row_terms)?;
                self.add_key_value_phase(keys)
            }
            Task::QueryPhase { saved, dq, row_terms, mean_key } => {
                if let Some(mean_key) = mean_key {
                    self.params.mean_key = self.staging.result(mean_key)?;
                }
                self.add_query_phase(saved, dq, row_terms)
            }
            Task::KeyValuePhase { state, dout, row_terms, keys } => {
                self.add_backward_inputs(state, dout, row_terms)?;
                self.add_key_value_phase(keys)
            }
        }
    }

    fn add_backward_inputs(
        &mut self,
        state: &Strided,
        dout: &Strided,
        row_terms: &Strided,
    ) -> Result<()> {
        self.params.state = state.into();
        self.params.dout = self.staging.input(dout)?;
        self.params.row_terms = row_terms.into();
        Ok(())
    }

    fn add_query_phase(&mut self, saved: &Saved, dq: &Strided, row_terms: &Strided) -> Result<()> {
        self.add_backward_inputs(&saved.state, &saved.dout, row_terms)?;
        self.params.dlse = or_null(&saved.dlse);
        self.params.out = self.staging.input(&saved.out)?;
        self.params.dq = self.staging.result(dq)?;
        self.add_launch_owning(self.kernel(Role::QueryPhase), dq)
    }

    fn add_key_value_phase(&mut self, results: &KeyGradients) -> Result<()> {
        self.params.dk = self.staging.result(&results.dk)?;
        self.params.dv = self.staging.result(&results.dv)?;
        self.add_launch_owning(self.kernel(Role::KeyValuePhase), &results.dk)?;
        if let Some(dbias) = &results.dbias {
            self.add_bias_gradient(dbias)?;
        }
        if let Some(dsinks) = &results.dsinks {
            self.params.dsinks = dsinks.into();
            self.add_launch(self.context.utility(Utility::SinkGradient)?, dsinks, dsinks.shape)?;
        }
        Ok(())
    }

    fn add_bias_gradient(&mut self, dbias: &Strided) -> Result<()> {
        let kernel = self.kernel(Role::BiasGradient);
        let [sequences, queries, heads, keys] = dbias.shape;
        let tiles = queries.div_ceil(kernel.info.rows_per_block as usize);
        let blocks = |patch_keys| [sequences, heads, tiles, keys.div_ceil(patch_keys)];
        // Wide patches read Q and dO less often, but a small bias has too few to fill the device.
        let fills = |&patch_keys: &usize| {
            blocks(patch_keys).iter().product::<usize>() >= 2 * self.context.info.processors
        };
        let [.., narrowest] = PATCH_KEYS;
        let patch_keys = PATCH_KEYS.into_iter().find(fills).unwrap_or(narrowest);
        self.params.dbias = dbias.into();
        self.params.bias_shape = dbias.shape.map(|size| size as u32);
        self.params.patch_keys = patch_keys as i32;
        self.add_launch(kernel, dbias, blocks(patch_keys))
    }

    /// Adds a launch whose blocks own the rows of `result`, as `hip/block/work.h` deals them out.
    fn add_launch_owning(&mut self, kernel: Kernel, result: &Strided) -> Result<()> {
        let [batch, rows, heads, _] = result.shape;
        let tiles = tile_count(self.problem, rows, kernel);
        self.add_launch(kernel, result, [batch, heads, tiles, kernel.info.slices as usize])
    }

    fn add_launch(&mut self, kernel: Kernel, result: &Strided, factors: [usize; 4]) -> Result<()> {
        self.launches.extend(Grid::of(self.context, factors, result)?.map(|grid| (kernel, grid)));
        Ok(())
    }
}
