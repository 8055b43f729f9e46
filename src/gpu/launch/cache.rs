//! The launches of a call with a cache: append, and then those of `decode.rs`.

use bytemuck::Zeroable;

use super::cache_params::{AppendParams, CacheLayout, DecodeParams, LatentParams};
use super::decode::Decoding;
use super::grid::Grid;
use super::params::{CHUNK, FP8_CHUNK, Params, or_null};
use super::staging::Staging;
use crate::Result;
use crate::gpu::modules::Kernel;
use crate::gpu::table::Utility;
use crate::gpu::{Context, Stream};
use crate::problem::{Append, Cache, Latent, Problem, Strided, Task};

pub(super) struct CachePlan<'a> {
    context: &'a Context,
    problem: &'a Problem<'a>,
    cache: &'a Cache<'a>,
    pub staging: Staging<'a>,
    params: Params,
    layout: CacheLayout,
    append: Option<(Kernel, AppendParams)>,
    decoding: Decoding,
}

impl<'a> CachePlan<'a> {
    pub fn new(context: &'a Context, problem: &'a Problem<'a>, cache: &'a Cache) -> Result<Self> {
        let Task::Forward { out, lse, state, .. } = &problem.task else {
            unreachable!("the checks give a cache no other task")
        };
        let mut staging = Staging::new(context)?;
        let decoding = Decoding::new(context, problem, &mut staging, out)?;
        let mut plan = Self {
            context,
            problem,
            cache,
            staging,
            params: Params {
                lse: or_null(lse),
                state: or_null(state),
                ..Params::with_options(problem)
            },
            layout: CacheLayout::new(problem, cache),
            append: None,
            decoding,
        };
        if let Some(append) = &cache.append {
            plan.add_append(append)?;
        }
        if plan.decoding.takes_all() {
            plan.add_tensors(out)?;
        }
        Ok(plan)
    }

    /// # Safety
    ///
    /// As for [`Stream::launch`], with the problem's tensors and the workspace at this address.
    pub unsafe fn launch(&mut self, stream: &Stream, workspace: u64) -> Result<()> {
        self.staging.relocate(workspace);
        self.params.relocate(workspace);
        // SAFETY: the plan addresses only those, each within its shape. The kernels check every
        // index that they read from the device.
        unsafe {
            // First, since a staged cache must hold the new tokens.
            if let Some((kernel, mut params)) = self.append {
                params.rotated_q.relocate(workspace);
                stream.launch(kernel, params)?;
            }
            let decode = |attention| DecodeParams { attention, cache: self.layout };
            let latent = |attention| LatentParams::new(decode(attention), self.problem, self.cache);
            self.staging.around(stream, || match self.cache.latent {
                Some(_) => self.decoding.launch(stream, &self.params, latent, workspace),
                None => self.decoding.launch(stream, &self.params, decode, workspace),
            })
        }
    }

    fn add_append(&mut self, Append { k, v, rotary }: &Append) -> Result<()> {
        let Self { problem, params: attention, layout: cache, .. } = self;
        let rows_of = |tensor: &Strided| tensor.shape[..3].iter().product::<usize>();
        let mut params = AppendParams {
            cache: *cache,
            k: k.into(),
            v: v.into(),
            k_cache: (&problem.k).into(),
            v_cache: (&problem.v).into(),
            k_descale: attention.k_descale,
            v_descale: attention.v_descale,
            key_rows: rows_of(k) as u64,
            format: problem.dtype.into(),
            queries: problem.queries as u32,
            heads: attention.heads,
            kv_heads: attention.kv_heads,
            head_dim: problem.head_dim as u32,
            value_dim: problem.value_dim as u32,
            ..AppendParams::zeroed()
        };
        if let Some(rotary) = *rotary {
            let rotated;
            (rotated, attention.q) = self.staging.stage(problem.dtype, problem.q.shape, CHUNK)?;
            params = AppendParams {
                rotary: rotary.into(),
                q: (&problem.q).into(),
                rotated_q: (&rotated).into(),
                query_rows: rows_of(&rotated) as u64,
                rotated_columns: rotated.shape[3] as u32,
                queries_advance: rotary.queries_advance.into(),
                ..params
            };
        }
        if let rows @ 1.. = (params.key_rows + params.query_rows) as usize {
            let kernel = self.context.utility(Utility::Append)?;
            params.grid = Grid::striding_over(rows, kernel.info.rows_per_block);
            self.append = Some((kernel, params));
        }
        Ok(())
    }

    fn add_tensors(&mut self, out: &Strided) -> Result<()> {
        let Self { problem, cache, params, staging, .. } = self;
        if cache.append.is_none_or(|append| append.rotary.is_none()) {
            params.q = staging.input(&problem.q)?;
        }
        let chunk = if cache.latent == Some(Latent::ScaledFp8) { FP8_CHUNK } else { CHUNK };
        params.k = staging.input_in_chunks(&problem.k, chunk)?;
        if cache.latent.is_none() {
            params.v = staging.input_in_chunks(&problem.v, CHUNK)?;
        }
        params.out = staging.result(out)?;
        Ok(())
    }
}
