//! The launches that find which tiles an attention kernel can pass over: see `hip/block/route.h`.

use bytemuck::Zeroable;
use half::{bf16, f16};

use super::grid::{Grid, tile_count, too_large};
use super::params::{Elements, Params, Routes};
use super::route_params::{RouteParams, RouteSizes, SurveyParams};
use super::staging::Staging;
use crate::gpu::modules::Kernel;
use crate::gpu::table::RouteRole;
use crate::gpu::{Context, Stream};
use crate::problem::{BlockLists, Problem, Strided};
use crate::{DType, Result};

/// Scores are skipped in squares with this side.
const SQUARE: usize = 64;
/// The keys that one byte of a survey covers.
const SURVEY_KEYS: usize = 8 * SQUARE;
/// The words of a route's header, and the runs that every route has room for.
const HEADER_WORDS: usize = 4;
const LEAST_RUNS: usize = 2;
/// A route's room for runs, where no mask or bias has an element for each query and key. Such a
/// call takes no memory in the square of the length, and its routes must not either.
const RUNS_OF_A_LINE: usize = 64;
/// Kernels number the runs in 32 bits.
const MOST_ROUTES: usize = 1 << 30;
const MOST_SPARE_RUNS: usize = 1 << 30;

/// What hides whole squares of a call's scores.
pub(super) struct Router<'a> {
    context: &'a Context,
    problem: &'a Problem<'a>,
    kernels: &'a [Kernel],
    /// Of the mask, and of the bias. They are launched once, before any routes are found.
    surveys: [Option<SurveyParams>; 2],
}

/// The routes of one attention kernel.
#[derive(Clone, Copy)]
pub(super) struct RoutePlan {
    routes: Routes,
    sizes: RouteSizes,
}

impl<'a> Router<'a> {
    /// `None` if nothing does.
    pub fn new(
        context: &'a Context,
        problem: &'a Problem<'a>,
        staging: &mut Staging,
    ) -> Result<Option<Self>> {
        let mut surveys = [None; 2];
        if problem.outline.surveys_masks && problem.keys >= SQUARE {
            for (survey, tensor) in surveys.iter_mut().zip(per_score(problem)) {
                *survey = tensor.map_or(Ok(None), |x| plan_survey(context, staging, &x))?;
            }
        }
        if problem.block_lists.is_none() && surveys.iter().all(Option::is_none) {
            return Ok(None);
        }
        Ok(Some(Self { context, problem, kernels: context.route_kernels()?, surveys }))
    }

    /// For a kernel whose blocks own queries, or keys. `None` if it has no blocks, or if it can do
    /// without routes and they would take more bytes than `room`.
    pub fn plan(
        &self,
        staging: &mut Staging,
        kernel: Kernel,
        owns_keys: bool,
        room: usize,
    ) -> Result<Option<RoutePlan>> {
        let problem = self.problem;
        let Problem { queries, keys, sequences, .. } = *problem;
        let (owned, streamed) = match owns_keys {
            true => (keys, queries.min(sequences.queries.longest)),
            false => (queries, keys.min(sequences.keys.longest)),
        };
        let (tiles, [batches, heads]) = (tile_count(problem, owned, kernel), self.distinct());
        let count = [batches, heads, tiles].into_iter().fold(1, usize::saturating_mul);
        if count == 0 {
            return Ok(None);
        }
        if count > MOST_ROUTES {
            return Err(too_large(self.context, problem.q.shape));
        }

        let block_rows = kernel.info.rows_per_block as usize;
        let square_rows = match (&problem.block_lists, self.surveys) {
            (Some(lists), [None, None]) => lists.block_size,
            _ => SQUARE,
        };
        let most_of_one = streamed.div_ceil(square_rows);
        let (spare_runs, all_spare_runs) = if let Some(lists) = &problem.block_lists {
            let pieces = lists.block_size / square_rows * lists.block_size.div_ceil(block_rows);
            let runs = lists.indices.shape[0].saturating_mul(pieces * self.readers_of(lists));
            let runs = runs.min(count * most_of_one).min(MOST_SPARE_RUNS);
            (runs, runs)
        } else {
            let is_square = |x: &Strided| x.strides[1] != 0 && x.strides[3] != 0;
            let has_square = per_score(problem).iter().flatten().any(is_square);
            let runs = if has_square { most_of_one } else { most_of_one.min(RUNS_OF_A_LINE) };
            let runs = runs.min(MOST_SPARE_RUNS / count);
            (runs, runs * count)
        };

        // A sparse kernel reads one run past its route.
        let (words, runs) = (HEADER_WORDS * count, LEAST_RUNS * count + all_spare_runs + 1);
        if problem.block_lists.is_none() && 4 * words + 8 * runs > room {
            return Ok(None);
        }

        let mut take = |dtype, length| staging.take(dtype, [1, 1, 1, length]);
        let heads_per_route = problem.heads / heads;
        let routes = Routes {
            headers: Elements::from(&take(DType::I32, words)?).address(),
            runs: Elements::from(&take(DType::U64, runs)?).address(),
            batch_stride: if batches > 1 { heads * tiles } else { 0 } as u32,
            heads_per_route: heads_per_route as u32,
            tiles: tiles as u32,
            padding: 0,
        };
        let heads_per_block = if owns_keys { problem.group() } else { 1 };
        let sizes = RouteSizes {
            block_rows: block_rows as i32,
            owns_keys: owns_keys.into(),
            square_rows: square_rows as i32,
            routes_per_block: heads_per_block.div_ceil(heads_per_route) as u32,
            route_count: count as u32,
            spare_runs: spare_runs as u32,
        };
        Ok(Some(RoutePlan { routes, sizes }))
    }

    /// Queues the surveys.
    ///
    /// # Safety
    ///
    /// As for [`Stream::launch`], with the problem's tensors and the workspace at this address.
    pub unsafe fn survey(&mut self, stream: &Stream, workspace: u64) -> Result<()> {
        let kernel = self.kernels[RouteRole::Survey as usize];
        self.surveys.iter_mut().flatten().try_for_each(|params| {
            params.survey.relocate(workspace);
            // SAFETY: the caller's promise, and the kernel stays within the shapes in `params`.
            unsafe { stream.launch(kernel, *params) }
        })
    }

    /// Queues the kernels that write the routes, and gives their place.
    ///
    /// # Safety
    ///
    /// As for [`survey`](Self::survey), which must have been called, with the tensors of `call` too.
    pub unsafe fn find(
        &self,
        stream: &Stream,
        RoutePlan { mut routes, sizes }: RoutePlan,
        call: &Params,
        workspace: u64,
    ) -> Result<Routes> {
        routes.relocate(workspace);
        let surveys = self.surveys.map(|survey| survey.map_or(Elements::zeroed(), |x| x.survey));
        let launch = |role: RouteRole, blocks: u32| {
            let grid = Grid::new(blocks as usize);
            let params = RouteParams { call: Params { grid, routes, ..*call }, surveys, sizes };
            // SAFETY: the caller's promise. The kernels clamp every index that they read from the
            // lists, and give no route more runs than it has room for.
            unsafe { stream.launch(self.kernels[role as usize], params) }
        };
        if self.problem.block_lists.is_some() {
            launch(RouteRole::Count, sizes.route_count)?;
            launch(RouteRole::Place, 1)?;
        }
        launch(RouteRole::Write, sizes.route_count)?;
        Ok(routes)
    }

    /// How many batches, and how many heads, need routes of their own.
    fn distinct(&self) -> [usize; 2] {
        let Problem { batch, sequences, block_lists, .. } = *self.problem;
        let surveyed = per_score(self.problem).into_iter().zip(self.surveys);
        let tensors = surveyed.filter_map(|(tensor, survey)| survey.and(tensor));
        let shapes =
            tensors.chain(block_lists.map(|lists| lists.offsets)).map(|x| x.distinct_shape());
        let have_own_lengths = sequences.queries.used.or(sequences.keys.used).is_some();
        let are_alike = !have_own_lengths && shapes.clone().all(|shape| shape[0] == 1);
        [if are_alike { batch.min(1) } else { batch }, shapes.map(|x| x[2]).fold(1, usize::max)]
    }

    /// How many sequences and heads with routes of their own share each list.
    fn readers_of(&self, lists: &BlockLists) -> usize {
        let ([sequences, _, heads, _], distinct) =
            (lists.offsets.distinct_shape(), self.distinct());
        let all_sequences = self.problem.outline.packed.unwrap_or(distinct[0]);
        (all_sequences / sequences.max(1)).max(1) * (distinct[1] / heads)
    }
}

fn per_score<'a>(problem: &Problem<'a>) -> [Option<Strided<'a>>; 2] {
    [problem.logits.mask, problem.logits.bias]
}

/// `None` for an empty tensor.
fn plan_survey(
    context: &Context,
    staging: &mut Staging,
    tensor: &Strided,
) -> Result<Option<SurveyParams>> {
    let [sequences, queries, heads, keys] = tensor.distinct_shape();
    let shape = [sequences, queries.div_ceil(SQUARE), heads, keys.div_ceil(SURVEY_KEYS)];
    let Some(grid) = Grid::of(context, shape, tensor)? else { return Ok(None) };
    let hiding_bits = match tensor.dtype {
        DType::U8 => 0,
        DType::F16 => f16::NEG_INFINITY.to_bits().into(),
        DType::BF16 => bf16::NEG_INFINITY.to_bits().into(),
        _ => f32::NEG_INFINITY.to_bits(),
    };
    Ok(Some(SurveyParams {
        tensor: tensor.into(),
        survey: (&staging.take(DType::U8, shape)?).into(),
        grid,
        heads: heads as u32,
        queries: queries as i32,
        keys: keys as i32,
        element_bytes: tensor.dtype.size() as u32,
        hiding_bits,
        padding: 0,
    }))
}
