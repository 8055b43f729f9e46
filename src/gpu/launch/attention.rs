//! The launches of the forward and backward passes.

use smallvec::SmallVec;

use super::cache_params::{CacheLayout, DecodeParams};
use super::decode::Decoding;
use super::estimate::Estimate;
use super::five_products::{Choice, FiveProducts};
use super::grid::{Grid, tile_count};
use super::params::{CHUNK, Params, Splits, or_null};
use super::parts::{Of, Parts};
use super::pieces::BlockTime;
use super::routes::{RoutePlan, Router};
use super::staging::Staging;
use crate::gpu::modules::Kernel;
use crate::gpu::table::{FiveProductRole, Role, Utility};
use crate::gpu::{Context, Stream};
use crate::problem::{KeyGradients, Problem, Saved, Strided, Task, row_terms};
use crate::{DType, Result};

pub(super) struct AttentionPlan<'a> {
    context: &'a Context,
    problem: &'a Problem<'a>,
    estimate: Estimate<'a>,
    pub staging: Staging<'a>,
    params: Params,
    /// If there are any, they come before the other launches.
    five_products: Option<FiveProducts<'a>>,
    /// If any of the launches can pass over tiles.
    router: Option<Router<'a>>,
    launches: SmallVec<[Launch; 4]>,
    /// These come after them.
    decoding: Option<Decoding>,
}

struct Launch {
    kernel: Kernel,
    grid: Grid,
    block_time: BlockTime,
    /// If it is split.
    parts: Option<Parts>,
    routes: Option<RoutePlan>,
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
        let mut plan = Self {
            context,
            problem,
            estimate: Estimate::on(context, &problem.outline).with_visible(problem.listed_share()),
            staging,
            params,
            five_products: None,
            router: None,
            launches: SmallVec::new(),
            decoding: None,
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
        let five_products = self.five_products.iter_mut().map(|pass| &mut pass.parts);
        let parts = self.launches.iter_mut().map(|launch| &mut launch.parts).chain(five_products);
        parts.flatten().for_each(|parts| parts.relocate(workspace));
        let call = &self.params;
        // SAFETY: the plan addresses only those, each within its shape. The kernels clamp every
        // index that they read from the device.
        unsafe {
            self.staging.around(stream, || {
                self.five_products.iter().try_for_each(|pass| pass.launch(stream, call))?;
                self.router.iter_mut().try_for_each(|router| router.survey(stream, workspace))?;
                for &Launch { kernel, grid, block_time, ref parts, routes } in &self.launches {
                    let mut params = parts.as_ref().map_or(*call, |parts| parts.redirect(call));
                    if let Some((router, routes)) = self.router.as_ref().zip(routes) {
                        params.routes = router.find(stream, routes, call, workspace)?;
                    }
                    stream.launch_long(kernel, Params { grid, ..params }, block_time)?;
                    parts.iter().try_for_each(|parts| parts.add_up(stream, call))?;
                }
                self.decoding.iter().try_for_each(|decoding| {
                    let cache = CacheLayout::absent(self.problem);
                    decoding.launch(
                        stream,
                        call,
                        |attention| DecodeParams { attention, cache },
                        workspace,
                    )
                })
            })
        }
    }

    /// The checks let through only the tasks that the unit has kernels for.
    fn kernel(&self, role: Role) -> Result<Kernel> {
        let (problem, workload) = (self.problem, self.problem.workload());
        if problem.has_only_block_lists()
            && let Some(kernels) = self.context.sparse_kernels(workload)?
        {
            return Ok(kernels[role as usize]);
        }
        Ok(self.context.kernels_for(workload, problem.outline.is_general)?[role as usize])
    }

    fn add_task(&mut self) -> Result<()> {
        let problem = self.problem;
        match &problem.task {
            Task::Forward { out, lse, state, residual } => {
                (self.params.lse, self.params.state) = (or_null(lse), or_null(state));
                self.add_forward(out, residual.as_ref())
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

    fn add_forward(&mut self, out: &Strided, residual: Option<&Strided>) -> Result<()> {
        self.params.out = self.staging.result(out)?;
        let decoding = Decoding::new(self.context, self.problem, &mut self.staging, out)?;
        self.params.few_queries = decoding.few_queries();
        if self.decoding.insert(decoding).takes_all() {
            return Ok(());
        }
        let kernel = match residual {
            None => self.kernel(Role::Forward)?,
            Some(residual) => {
                self.params.residual =
                    self.staging.result_in_chunks(residual, 2 * CHUNK)?.in_pairs();
                let kernels = self.context.five_product_kernels(self.problem.workload())?;
                let kernels = kernels.expect("the checks admit a residual only beside these");
                kernels[FiveProductRole::ForwardWithResidual as usize]
            }
        };
        self.add_launch_owning(kernel, out, Of::Forward, self.estimate.forward(kernel.info).splits)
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
        let kernel = self.kernel(Role::QueryPhase)?;
        self.add_launch_owning(kernel, dq, Of::Dq, self.estimate.query_phase(kernel.info).splits)
    }

    fn add_key_value_phase(&mut self, results: &KeyGradients) -> Result<()> {
        self.params.dk = self.staging.result(&results.dk)?;
        self.params.dv = self.staging.result(&results.dv)?;
        let kernel = self.kernel(Role::KeyValuePhase)?;
        let splits = self.estimate.key_value_phase(kernel.info).splits;
        self.add_launch_owning(kernel, &results.dk, Of::Dkv, splits)?;
        if let Some(dbias) = &results.dbias {
            self.add_bias_gradient(dbias)?;
        }
        self.add_sink_gradient(results)
    }

    fn add_sink_gradient(&mut self, results: &KeyGradients) -> Result<()> {
        let Some(dsinks) = &results.dsinks else { return Ok(()) };
        self.params.dsinks = dsinks.into();
        let kernel = self.context.utility(Utility::SinkGradient)?;
        self.add_launch(kernel, dsinks, dsinks.shape, BlockTime::NEGLIGIBLE, None, None)
    }

    fn add_bias_gradient(&mut self, dbias: &Strided) -> Result<()> {
        let kernel = self.kernel(Role::BiasGradient)?;
        let [sequences, queries, heads, keys] = dbias.shape;
        let (patch_keys, splits) = self.estimate.bias_gradient(kernel.info, dbias.shape);
        self.params.dbias = dbias.into();
        self.params.bias_shape = dbias.shape.map(|size| size as u32);
        self.params.patch_keys = patch_keys as i32;
        let mut parts = None;
        if splits.count() > 1 {
            let of = Of::Dbias(self.staging.result(dbias)?, dbias.shape);
            parts = Parts::new(self.context, self.problem, &mut self.staging, of, splits)?;
        }
        let tiles = queries.div_ceil(kernel.info.rows_per_block as usize);
        let factors = [splits.count() * sequences, heads, tiles, keys.div_ceil(patch_keys)];
        // Asking for this gradient adds no more than the caller's limit, of which splits have a third.
        let routes = self.plan_routes(kernel, false, self.problem.outline.workspace_limit / 2)?;
        // A block sums its patch over all the sequences and heads that share the bias.
        let sharing =
            self.problem.sequences.count * self.problem.heads / (sequences * heads).max(1);
        let scores = kernel.info.rows_per_block as f64 * patch_keys as f64 * sharing as f64;
        let block_time = BlockTime::of_scores(self.problem, self.context, kernel, scores);
        self.add_launch(kernel, dbias, factors, block_time.split(splits.count()), parts, routes)
    }

    /// Adds a launch whose blocks own the rows of `result`, as `hip/block/work.h` deals them out.
    fn add_launch_owning(
        &mut self,
        kernel: Kernel,
        result: &Strided,
        of: Of,
        splits: Splits,
    ) -> Result<()> {
        let [batch, rows, heads, _] = result.shape;
        let parts = Parts::new(self.context, self.problem, &mut self.staging, of, splits)?;
        let tiles = tile_count(self.problem, rows, kernel);
        let per_tile = kernel.info.slices as usize * splits.count();
        let routes = self.plan_routes(kernel, matches!(of, Of::Dkv), usize::MAX)?;
        let block_time = match of {
            Of::Dkv => BlockTime::owning_keys(self.problem, self.context, kernel, usize::MAX),
            _ => BlockTime::owning_queries(self.problem, self.context, kernel),
        };
        let factors = [batch, heads, tiles, per_tile];
        self.add_launch(kernel, result, factors, block_time.split(splits.count()), parts, routes)
    }

    fn plan_routes(
        &mut self,
        kernel: Kernel,
        owns_keys: bool,
        room: usize,
    ) -> Result<Option<RoutePlan>> {
        if self.router.is_none() {
            self.router = Router::new(self.context, self.problem, &mut self.staging)?;
        }
        let Some(router) = &self.router else { return Ok(None) };
        router.plan(&mut self.staging, kernel, owns_keys, room)
    }

    fn add_launch(
        &mut self,
        kernel: Kernel,
        result: &Strided,
        factors: [usize; 4],
        block_time: BlockTime,
        parts: Option<Parts>,
        routes: Option<RoutePlan>,
    ) -> Result<()> {
        let grid = Grid::of(self.context, factors, result)?;
        self.launches.extend(grid.map(|grid| Launch { kernel, grid, block_time, parts, routes }));
        Ok(())
    }
}
