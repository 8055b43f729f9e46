//! Cuts a grid into launches that keep within the runtime's limit on blocks, and within the
//! [watchdog](crate::gpu::watchdog)'s on time. No block depends on another of its grid, so the cuts
//! change no bit of a result.

use bytemuck::Pod;

use super::grid::Grid;
use crate::gpu::modules::Kernel;
use crate::gpu::table::speeds;
use crate::gpu::{Context, Stream};
use crate::problem::Problem;
use crate::{DType, Result};

/// The share of its family's rate that every chip is trusted to reach: with low clocks, with
/// kernels that are far from their peak, and beside a desktop.
const TRUSTED_SHARE: f64 = 0.1;
/// HIP on Windows hands the driver so many launches at once, unless an event is recorded sooner.
const LAUNCHES_PER_BATCH: f64 = 256.0;

/// A kernel's argument.
pub(super) trait Argument: Pod {
    fn grid(&mut self) -> &mut Grid;
}

/// Implements [`Argument`] for each `Type => path.to.grid`.
macro_rules! arguments {
    ($($type:ty => $($field:ident).+),* $(,)?) => {$(
        impl $crate::gpu::launch::pieces::Argument for $type {
            fn grid(&mut self) -> &mut $crate::gpu::launch::grid::Grid {
                &mut self.$($field).+
            }
        }
    )*};
}
pub(super) use arguments;

/// A cautious estimate of the time that a kernel's longest block has a processor to itself.
#[derive(Clone, Copy)]
pub(super) struct BlockTime(f64);

impl BlockTime {
    /// For a kernel that passes over its tensors once.
    pub const NEGLIGIBLE: Self = Self(0.0);

    pub fn owning_queries(problem: &Problem, context: &Context, kernel: Kernel) -> Self {
        Self::of_scores(problem, context, kernel, scores(problem, kernel, problem.longest_keys()))
    }

    /// For blocks that stream at most `most_queries` of each head of their group.
    pub fn owning_keys(
        problem: &Problem,
        context: &Context,
        kernel: Kernel,
        most_queries: usize,
    ) -> Self {
        let queries = problem.queries.min(problem.sequences.queries.longest).min(most_queries);
        Self::of_scores(
            problem,
            context,
            kernel,
            scores(problem, kernel, queries) * problem.group() as f64,
        )
    }

    pub fn of_scores(problem: &Problem, context: &Context, kernel: Kernel, scores: f64) -> Self {
        let products = if kernel.info.symbol.starts_with("flash_fwd") { 2 } else { 4 };
        // Narrow heads spend their time on the softmax.
        let width = problem.head_dim.max(problem.value_dim).next_power_of_two().max(64);
        let speeds = context.speeds.filter(|_| problem.dtype != DType::F32);
        let rate =
            speeds.unwrap_or(&speeds::VECTOR).flops(problem.dtype == DType::BF16) * TRUSTED_SHARE;
        Self(scores * (2 * products * width) as f64 / rate)
    }

    /// For one of so many splits of that work.
    pub fn split(self, splits: usize) -> Self {
        Self(self.0 / splits as f64)
    }
}

/// The most scores between a block's rows and so many of the other side.
fn scores(problem: &Problem, kernel: Kernel, streamed: usize) -> f64 {
    let owned = kernel.info.rows_per_block as usize;
    owned as f64 * streamed.min(problem.band.left + problem.band.right + owned) as f64
}

impl Stream {
    /// Queues a kernel whose blocks take little time.
    ///
    /// # Safety
    ///
    /// As for [`launch_blocks`](Self::launch_blocks), under the whole grid of `params`.
    pub(super) unsafe fn launch(&self, kernel: Kernel, params: impl Argument) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_long(kernel, params, BlockTime::NEGLIGIBLE) }
    }

    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub(super) unsafe fn launch_long(
        &self,
        kernel: Kernel,
        mut params: impl Argument,
        BlockTime(seconds): BlockTime,
    ) -> Result<()> {
        let (limit, processors) =
            (self.context().launch_limit, self.context().info.processors.max(1));
        // In a round, each processor runs one block. With a power of two of those, the blocks that
        // share a processor end together.
        let rounds = limit.map_or(usize::MAX, |limit| (limit / seconds) as usize).max(1);
        let (blocks, grids) = params.grid().pieces(processors.saturating_mul(1 << rounds.ilog2()));
        let launch_seconds = seconds * (blocks as usize).div_ceil(processors) as f64;
        for grid in grids {
            *params.grid() = grid;
            // SAFETY: the caller's promise, and a block past the whole grid does nothing.
            unsafe { self.launch_blocks(kernel, blocks, params)? };
            if limit.is_some_and(|limit| launch_seconds * LAUNCHES_PER_BATCH > limit) {
                self.submit()?;
            }
        }
        Ok(())
    }
}
