//! The launches of a call with a cache: append, decode and combine.

use bytemuck::Zeroable;

use super::cache_params::{AppendParams, CacheLayout, CombineParams, DecodeParams};
use super::grid::{Grid, tile_count, too_large};
use super::params::{CHUNK, Params, or_null};
use super::staging::Staging;
use crate::gpu::modules::Kernel;
use crate::gpu::table::{Role, Utility};
use crate::gpu::{Context, Stream};
use crate::problem::{Append, Cache, MAX_SEQUENCE, MAX_SPLITS, Problem, Strided, Task, state};
use crate::{DType, Result};

/// About as many blocks of the decode kernel as a compute unit holds, twice over for balance.
const BLOCKS_PER_PROCESSOR: usize = 4;
/// A shorter split would spend its time on its queries and its result.
const KEYS_PER_SPLIT: usize = 256;
/// A batch-invariant call cannot look at its size. A fixed number above 1 would multiply the
/// workspace of a long prefill, so only the caller can choose one.
const INVARIANT_SPLITS: usize = 1;

pub(super) struct CachePlan<'a> {
    context: &'a Context,
    problem: &'a Problem<'a>,
    pub staging: Staging<'a>,
    append: Option<(Kernel, AppendParams)>,
    decode: (Kernel, DecodeParams),
    combine: Option<(Kernel, CombineParams)>,
}

impl<'a> CachePlan<'a> {
    pub fn new(context: &'a Context, problem: &'a Problem<'a>, cache: &Cache) -> Result<Self> {
        let Task::Forward { out, lse, state, .. } = &problem.task else {
            unreachable!("the checks give a cache no other task")
        };
        let kernel = context.kernels_for(problem.workload(), true)?[Role::Forward as usize];
        let group_rows = problem.queries.saturating_mul(problem.group());
        if group_rows > MAX_SEQUENCE {
            return Err(too_large(context, problem.q.shape));
        }
        let attention = Params::with_options(problem);

        let tiles = tile_count(problem, group_rows, kernel);
        let blocks =
            [problem.batch, problem.kv_heads, tiles].into_iter().fold(1, usize::saturating_mul);
        let splits = split_count(problem, cache, blocks, context.info.processors);
        let params = DecodeParams {
            attention: Params { lse: or_null(lse), state: or_null(state), ..attention },
            cache: CacheLayout::new(problem, cache),
            splits: splits as u32,
            padding: 0,
        };
        let staging = Staging::new(context)?;
        let mut plan = Self {
            context,
            problem,
            staging,
            append: None,
            decode: (kernel, params),
            combine: None,
        };
        if let Some(append) = &cache.append {
            plan.add_append(append)?;
        }
        if let Some(grid) = Grid::of(context, [blocks, splits, 1, 1], out)? {
            plan.add_decode(grid, cache, out)?;
        }
        Ok(plan)
    }

    /// # Safety
    ///
    /// As for [`Stream::launch`], with the problem's tensors and the workspace at this address.
    pub unsafe fn launch(&mut self, stream: &Stream, workspace: u64) -> Result<()> {
        self.staging.relocate(workspace);
        self.decode.1.attention.relocate(workspace);
        if let Some((_, append)) = &mut self.append {
            append.rotated_q.relocate(workspace);
        }
        if let Some((_, combine)) = &mut self.combine {
            combine.parts.relocate(workspace);
            combine.part_states.relocate(workspace);
        }
        // SAFETY: the plan addresses only those, each within its shape. The kernels check every
        // index that they read from the device.
        unsafe {
            // First, since a staged cache must hold the new tokens.
            if let Some((kernel, params)) = self.append {
                stream.launch(kernel, params.grid.dimensions(), params)?;
            }
            self.staging.around(stream, || {
                let (kernel, params) = self.decode;
                if !params.attention.grid.is_empty() {
                    stream.launch(kernel, params.attention.grid.dimensions(), params)?;
                }
                self.combine.map_or(Ok(()), |(kernel, params)| {
                    stream.launch(kernel, params.grid.dimensions(), params)
                })
            })
        }
    }

    fn add_append(&mut self, Append { k, v, rotary }: &Append) -> Result<()> {
        let (problem, DecodeParams { attention, cache, .. }) = (self.problem, &mut self.decode.1);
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

    fn add_decode(&mut self, grid: Grid, cache: &Cache, out: &Strided) -> Result<()> {
        let (problem, DecodeParams { attention, splits, .. }) = (self.problem, &mut self.decode.1);
        attention.grid = grid;
        if cache.append.is_none_or(|append| append.rotary.is_none()) {
            attention.q = self.staging.input(&problem.q)?;
        }
        attention.k = self.staging.input_in_chunks(&problem.k, CHUNK)?;
        attention.v = self.staging.input_in_chunks(&problem.v, CHUNK)?;
        if *splits == 1 {
            attention.out = self.staging.result(out)?;
            return Ok(());
        }

        let [batch, queries, heads, columns] = out.shape;
        let parts = batch * *splits as usize;
        (_, attention.out) =
            self.staging.stage(DType::F32, [parts, queries, heads, columns], CHUNK)?;
        let part_states =
            (&self.staging.take(DType::F32, [parts, queries, heads, state::LEN])?).into();
        let params = CombineParams {
            parts: attention.out,
            part_states,
            out: out.into(),
            lse: std::mem::replace(&mut attention.lse, Zeroable::zeroed()),
            state: std::mem::replace(&mut attention.state, part_states),
            grid: Grid::of(self.context, [batch, queries, heads, 1], out)?
                .expect("there are blocks, and so rows"),
            splits: *splits,
            batch: attention.batch,
            queries: queries as u32,
            heads: attention.heads,
            columns: columns as u32,
            format: out.dtype.into(),
            logit_scale: attention.logit_scale,
            logit_scale_log2: attention.logit_scale_log2,
        };
        self.combine = Some((self.context.utility(Utility::Combine)?, params));
        Ok(())
    }
}

/// Enough splits of `blocks` to fill the device. The lengths play no part, so that one workspace
/// and one captured graph serve them all.
fn split_count(problem: &Problem, cache: &Cache, blocks: usize, processors: usize) -> usize {
    let seen = problem.keys.min(problem.band.left + problem.band.right + problem.queries);
    let filling = (BLOCKS_PER_PROCESSOR * processors / blocks.max(1)).min(seen / KEYS_PER_SPLIT);
    let planned = if problem.outline.is_batch_invariant { INVARIANT_SPLITS } else { filling };
    cache.splits.unwrap_or(planned).clamp(1, MAX_SPLITS)
}
