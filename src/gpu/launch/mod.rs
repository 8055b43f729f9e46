//! From a checked problem to kernel launches.

mod attention;
mod bands;
mod cache;
mod cache_params;
mod decode;
mod dropout;
mod estimate;
mod five_products;
mod grid;
mod merge;
mod params;
mod parts;
mod pieces;
mod route_params;
mod routes;
mod split_params;
mod staging;

pub(crate) use dropout::write_dropout_mask;
pub(crate) use five_products::takes_five_products;
pub(crate) use merge::merge;

use super::{Stream, Use};
use crate::Result;
use crate::problem::{Problem, Workspace};
use attention::AttentionPlan;
use cache::CachePlan;

/// The kernels of a problem, with their grids and arguments.
pub(crate) struct Plan<'a> {
    stream: &'a Stream,
    launches: Launches<'a>,
}

#[expect(clippy::large_enum_variant, reason = "a call makes one, on the stack")]
enum Launches<'a> {
    Attention(AttentionPlan<'a>),
    Cache(CachePlan<'a>),
}

impl<'a> Plan<'a> {
    pub fn new(stream: &'a Stream, problem: &'a Problem<'a>) -> Result<Self> {
        let launches = match &problem.cache {
            Some(cache) => Launches::Cache(CachePlan::new(stream.context(), problem, cache)?),
            None => Launches::Attention(AttentionPlan::new(stream.context(), problem)?),
        };
        Ok(Self { stream, launches })
    }

    pub fn workspace_size(&self) -> usize {
        match &self.launches {
            Launches::Attention(plan) => plan.staging.workspace_size(),
            Launches::Cache(plan) => plan.staging.workspace_size(),
        }
    }

    /// Queues the kernels.
    ///
    /// # Safety
    ///
    /// The problem's tensors and a workspace of [`workspace_size`](Self::workspace_size) bytes must
    /// be valid on the stream's device until the kernels have run.
    pub unsafe fn run(mut self, workspace: Workspace, uses: &[Use]) -> Result<()> {
        let aligned = workspace.data.expose_provenance().next_multiple_of(params::ALIGNMENT) as u64;
        // SAFETY: the caller's promise, and the workspace's size allows for this alignment.
        self.stream.queue(uses, |_| unsafe {
            match &mut self.launches {
                Launches::Attention(plan) => plan.launch(self.stream, aligned),
                Launches::Cache(plan) => plan.launch(self.stream, aligned),
            }
        })
    }
}
