//! The launches of the forward and backward passes.

use smallvec::SmallVec;

use super::five_products::{Choice, FiveProducts};
use super::grid::{Grid, tile_count};
use super::params::{CHUNK, PATCH_KEYS, Params, or_null};
use super::staging::Staging;
use crate::gpu::modules::Kernel;
use crate::gpu::table::{FiveProductRole, Role, Utility};
use crate::gpu::{Context, Stream};
use crate::problem::{KeyGradients, Problem, Saved, Strided, Task, row_terms};
use crate::{DType, Result};

pub(super) struct AttentionPlan<'a> {
    context: &'a Context,
    problem: &'a Problem<'a>,
    kernels: &'a [Kernel],
    pub staging: Staging<'a>,
    params: Params,
    /// If there are any, they come before the other launches.
    five_products: Option<FiveProducts<'a>>,
    launches: SmallVec<[(Kernel, Grid); 4]>,
}

impl<'a> AttentionPlan<'a> {
    pub fn new(context: &'a Context, problem: &'a Problem<'a>) -> Result<Self> {
        let mut staging = Staging::new(context)?;
        let params = Params {
            q: staging.input(&problem.q)?,
            k: staging.input(&problem.k)?,
            v: staging.input(&problem.v)?,
            ..Params::with_options(problem)
        };
        let kernels = context.kernels_for(problem.workload(), problem.outline.is_general)?;
        let mut plan = Self {
            context,
            problem,
            kernels,
            staging,
            params,
            five_products: None,
            launches: SmallVec::new(),
        };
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
                self.five_products.iter().try_for_each(|pass| pass.launch(stream, &self.params))?;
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
            Task::Forward { out, lse, state, residual } => {
                self.params.out = self.staging.result(out)?;
                (self.params.lse, self.params.state) = (or_null(lse), or_null(state));
                let Some(residual) = residual else {
                    return self.add_launch_owning(self.kernel(Role::Forward), out);
                };
                self.params.residual =
                    self.staging.result_in_chunks(residual, 2 * CHUNK)?.in_pairs();
                let kernels = self.context.five_product_kernels(problem.workload())?;
                let kernels = kernels.expect("the checks admit a residual only beside these");
                self.add_launch_owning(kernels[FiveProductRole::ForwardWithResidual as usize], out)
            }
            Task::Backward { saved, dq, keys } => {
                if let Some(residual) = &saved.residual
                    && let Some(choice) = Choice::of(self.context, &problem.outline)?
                {
                    return self.add_five_products(choice, saved, residual, dq, keys);
                }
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

    fn add_five_products(
        &mut self,
        choice: Choice<'a>,
        saved: &Saved,
        residual: &Strided,
        dq: &Strided,
        results: &KeyGradients,
    ) -> Result<()> {
        let Self { context, problem, staging, params, .. } = self;
        (params.state, params.dlse) = ((&saved.state).into(), or_null(&saved.dlse));
        params.dout = staging.input(&saved.dout)?;
        params.out = staging.input(&saved.out)?;
        params.residual = staging.input_in_chunks(residual, 2 * CHUNK)?.in_pairs();
        params.dq = staging.result(dq)?;
        params.dk = staging.result(&results.dk)?;
        params.dv = staging.result(&results.dv)?;
        self.five_products = Some(FiveProducts::new(context, problem, choice, staging, params)?);
        self.add_sink_gradient(results)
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
        self.add_sink_gradient(results)
    }

    fn add_sink_gradient(&mut self, results: &KeyGradients) -> Result<()> {
        let Some(dsinks) = &results.dsinks else { return Ok(()) };
        self.params.dsinks = dsinks.into();
        self.add_launch(self.context.utility(Utility::SinkGradient)?, dsinks, dsinks.shape)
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
