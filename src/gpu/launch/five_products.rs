//! The five-product backward pass: whether a call takes it, and its launches, band by band.

use super::bands::{Bands, TILE_ROWS};
use super::estimate::{Estimate, Timed, workspace_limit_of};
use super::grid::{Grid, tile_count};
use super::params::{BandParams, CHUNK, Params, Rows, Splits};
use super::parts::{Of, Parts};
use super::pieces::BlockTime;
use super::staging::Staging;
use crate::gpu::modules::Kernel;
use crate::gpu::table::{FiveProductRole, Role};
use crate::gpu::{Context, Stream};
use crate::problem::{Outline, Problem, Strided};
use crate::{BackwardAlgorithm, DType, Error, Result};

/// The fp32 values that `hip/backward/prepare.h` writes for each query.
const PREPARED_TERMS: usize = 8;
/// In fp16 the dK/dV kernel does not carry its sums, so where they drift it takes only so many.
const MOST_FP16_QUERIES: usize = 32_768;
/// So that each line of a patch is one cache line.
const DS_ALIGNMENT: usize = 128;

/// Whether the backward pass of such a call would take five products, if it had a residual.
pub(crate) fn takes_five_products(context: &Context, outline: &Outline) -> Result<bool> {
    Ok(Choice::of(context, outline)?.is_some())
}

/// The kernels of the pass, and the bands that suit a call best.
#[derive(Clone, Copy)]
pub(super) struct Choice<'a> {
    kernels: &'a [Kernel],
    bands: Bands,
    /// Of the dK/dV kernel.
    splits: Splits,
    so_far_bytes: usize,
}

impl<'a> Choice<'a> {
    /// `None` if the call takes two phases.
    pub fn of(context: &'a Context, outline: &Outline) -> Result<Option<Self>> {
        let is_asked_for = outline.algorithm == BackwardAlgorithm::FiveProducts;
        // Without scores there is nothing to multiply, and two phases write the zeros.
        let is_empty = [outline.batch, outline.queries, outline.keys].contains(&0)
            || outline.packed == Some(0);
        let may = outline.algorithm != BackwardAlgorithm::TwoPhases
            && !outline.is_general
            && !outline.is_batch_invariant
            && !outline.has_groups_in_fp16()
            && outline.workload.cache.is_none();
        let Some(speeds) = context.speeds.filter(|_| may && !is_empty) else { return Ok(None) };
        let Some(kernels) = context.five_product_kernels(outline.workload)? else {
            return Ok(None);
        };

        let estimate = Estimate::on(context, outline);
        let so_far_bytes = estimate.so_far_bytes();
        let [dkv, dq] = [FiveProductRole::BandDkv, FiveProductRole::BandDq]
            .map(|role| kernels[role as usize].info);
        let best = estimate.best_bands(dkv, dq);
        let Some((Timed { seconds, splits }, bands)) = best else {
            return if is_asked_for {
                Err(too_little_room(outline, workspace_limit_of(context), so_far_bytes))
            } else {
                Ok(None)
            };
        };

        let phases = context.kernels_for(outline.workload, false)?;
        let [dq, dkv] =
            [Role::QueryPhase, Role::KeyValuePhase].map(|role| phases[role as usize].info);
        let most_keys = speeds.most_keys[usize::from(outline.workload.dtype == DType::BF16)];
        let seen = |rows: usize| rows.min(outline.band.left + outline.band.right + 1);
        let sums_drift = most_keys < usize::MAX;
        let is_precise = seen(outline.keys) <= most_keys
            && !(sums_drift
                && outline.workload.dtype == DType::F16
                && seen(outline.queries) > MOST_FP16_QUERIES);
        let is_better = is_precise && seconds < estimate.two_phases(dq, dkv);
        Ok((is_asked_for || is_better).then_some(Self { kernels, bands, splits, so_far_bytes }))
    }
}

fn too_little_room(outline: &Outline, own_limit: usize, so_far_bytes: usize) -> Error {
    let fewest = Bands::fewest_bytes(outline, so_far_bytes);
    if fewest > own_limit {
        let reason = format!(
            "it is `FiveProducts`, which needs {fewest} bytes here, and this GPU allows {own_limit}"
        );
        return Error::invalid("backward_algorithm", reason, "leave the choice to the plan");
    }
    let reason =
        format!("it is {} bytes, and five products need {fewest} here", outline.workspace_limit);
    Error::invalid(
        "workspace_limit",
        reason,
        "raise it, or leave the choice of algorithm to the plan",
    )
}

/// The launches of one call.
pub(super) struct FiveProducts<'a> {
    choice: Choice<'a>,
    /// The blocks of the dQ kernel for one key head and one tile.
    query_blocks: usize,
    kv_heads: usize,
    /// The blocks of the dK/dV kernel for one key head.
    key_blocks: usize,
    dkv_time: BlockTime,
    dq_time: BlockTime,
    prepare: Grid,
    first_key: Grid,
    /// If the dK/dV kernel is split.
    pub parts: Option<Parts>,
}

impl<'a> FiveProducts<'a> {
    /// Takes its share of the workspace, and points `params` at that.
    pub fn new(
        context: &Context,
        problem: &Problem,
        choice: Choice<'a>,
        staging: &mut Staging,
        params: &mut Params,
    ) -> Result<Self> {
        let &Problem { batch, queries, keys, heads, kv_heads, .. } = problem;
        let Choice { kernels, bands, splits, so_far_bytes } = choice;
        params.row_terms =
            (&staging.take(DType::F32, [batch, queries, heads, PREPARED_TERMS])?).into();
        let ds = staging.take(DType::U8, [1, 1, 1, bands.ds_bytes() + DS_ALIGNMENT])?;
        params.band.ds = ds.data.expose_provenance() as u64;
        params.band.shelf_patches = bands.shelf_patches as u32;
        params.band.head_shelves = bands.head_shelves() as u32;
        params.band.folded_strips = if bands.is_folded { 2 * params.band.head_shelves } else { 0 };
        if bands.split_queries() {
            // Only one band's heads need room, unless the batches have to tell splits apart.
            let [batches, heads] = if splits.count() > 1 {
                [splits.count() * batch, kv_heads]
            } else {
                [1, bands.size[0]]
            };
            let shape = [batches, keys, heads, so_far_bytes / 2 / keys / size_of::<f32>()];
            params.band.dk_so_far = staging.stage(DType::F32, shape, CHUNK)?.1;
            params.band.dv_so_far = staging.stage(DType::F32, shape, CHUNK)?.1;
        }

        let kernel = |role: FiveProductRole| kernels[role as usize];
        let grid = |factors, result: &Strided| -> Result<Grid> {
            Ok(Grid::of(context, factors, result)?.expect("an empty call takes two phases"))
        };
        let dkv = kernel(FiveProductRole::BandDkv);
        let key_blocks = tile_count(problem, keys, dkv) * dkv.info.slices as usize * splits.count();
        let query_blocks = problem.group() * kernel(FiveProductRole::BandDq).info.slices as usize;
        // No band has more blocks than the whole call would.
        grid([batch, kv_heads, key_blocks, 1], &problem.k)?;
        grid([batch, kv_heads, bands.all[1], query_blocks], &problem.q)?;
        let query_tiles = tile_count(problem, queries, kernel(FiveProductRole::Prepare));
        let slices = problem
            .head_dim
            .div_ceil(kernel(FiveProductRole::FirstKey).info.rows_per_block as usize);
        let dq = kernel(FiveProductRole::BandDq);
        let band_queries = bands.size[1] * TILE_ROWS;
        Ok(Self {
            dkv_time: BlockTime::owning_keys(problem, context, dkv, band_queries)
                .split(splits.count()),
            dq_time: BlockTime::owning_queries(problem, context, dq),
            choice,
            query_blocks,
            kv_heads,
            key_blocks,
            prepare: grid([batch, heads, query_tiles, 1], &problem.q)?,
            first_key: grid([problem.sequences.count, kv_heads, slices, 1], &problem.k)?,
            parts: Parts::new(context, problem, staging, Of::Dkv, splits)?,
        })
    }

    /// # Safety
    ///
    /// As for [`Stream::launch`], with the parts and the tensors of `call`, all relocated.
    pub unsafe fn launch(&self, stream: &Stream, call: &Params) -> Result<()> {
        let launch = |role: FiveProductRole, grid: Grid, params: Params, block_time| {
            let kernel = self.choice.kernels[role as usize];
            // SAFETY: the caller's promise, and a band lies within what `new` took for one.
            unsafe { stream.launch_long(kernel, Params { grid, ..params }, block_time) }
        };
        launch(FiveProductRole::Prepare, self.prepare, *call, BlockTime::NEGLIGIBLE)?;
        let bands = self.choice.bands;
        let for_dkv = self.parts.as_ref().map_or(*call, |parts| parts.redirect(call));
        for kv_heads in (0..bands.count(0)).map(|index| bands.range(0, index)) {
            let so_far = |sums: Rows| match self.parts {
                Some(_) => sums,
                None => sums.with_first_head(kv_heads.start, self.kv_heads),
            };
            for tiles in (0..bands.count(1)).map(|index| bands.range(1, index)) {
                let band = BandParams {
                    ds: call.band.ds.next_multiple_of(DS_ALIGNMENT as u64),
                    first_kv_head: kv_heads.start as u32,
                    first_tile: tiles.start as u32,
                    tiles: tiles.len() as u32,
                    dk_so_far: so_far(call.band.dk_so_far),
                    dv_so_far: so_far(call.band.dv_so_far),
                    ..call.band
                };
                let grid = Grid::new(kv_heads.len() * self.key_blocks);
                launch(FiveProductRole::BandDkv, grid, Params { band, ..for_dkv }, self.dkv_time)?;
                let grid = Grid::new(kv_heads.len() * self.query_blocks * tiles.len());
                launch(FiveProductRole::BandDq, grid, Params { band, ..*call }, self.dq_time)?;
            }
        }
        if let Some(parts) = &self.parts {
            // SAFETY: the caller's promise.
            unsafe { parts.add_up(stream, call)? };
        }
        launch(FiveProductRole::FirstKey, self.first_key, *call, BlockTime::NEGLIGIBLE)
    }
}
