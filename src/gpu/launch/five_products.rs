//! The five-product backward pass: whether a call takes it, and its launches, band by band.

use super::bands::Bands;
use super::estimate::Estimate;
use super::grid::{Grid, tile_count};
use super::params::{BandParams, CHUNK, Params};
use super::staging::Staging;
use crate::gpu::modules::Kernel;
use crate::gpu::table::{FiveProductRole, Role};
use crate::gpu::{Context, Stream};
use crate::problem::{Outline, Problem, Strided};
use crate::{BackwardAlgorithm, DType, Error, Result};

/// The fp32 values that `hip/backward/prepare.h` writes for each query.
const PREPARED_TERMS: usize = 8;
/// The workspace takes at most so many bytes, and this share of the GPU's memory, beyond what is
/// linear in the lengths.
const MOST_BYTES: usize = 1 << 30;
const MOST_OF_MEMORY: usize = 64;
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

        let estimate = Estimate::new(outline, speeds, context.info.processors);
        let so_far_bytes = estimate.so_far_bytes();
        let own_limit = MOST_BYTES.min(context.memory_bytes / MOST_OF_MEMORY);
        let [dkv, dq] = [FiveProductRole::BandDkv, FiveProductRole::BandDq]
            .map(|role| kernels[role as usize].info);
        let best = estimate.best_bands(outline.workspace_limit.min(own_limit), dkv, dq);
        let Some((seconds, bands)) = best else {
            return if is_asked_for {
                Err(too_little_room(outline, own_limit, so_far_bytes))
            } else {
                Ok(None)
            };
        };

        let phases = context.kernels_for(outline.workload, false)?;
        let [dq, dkv] =
            [Role::QueryPhase, Role::KeyValuePhase].map(|role| phases[role as usize].info);
        let most_keys = speeds.most_keys[usize::from(outline.workload.dtype == DType::BF16)];
        let row_keys = outline.keys.min(outline.band.left + outline.band.right + 1);
        let is_better = row_keys <= most_keys && seconds < estimate.two_phases(dq, dkv);
        Ok((is_asked_for || is_better).then_some(Self { kernels, bands, so_far_bytes }))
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
    prepare: Grid,
    first_key: Grid,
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
        let Choice { kernels, bands, so_far_bytes } = choice;
        params.row_terms =
            (&staging.take(DType::F32, [batch, queries, heads, PREPARED_TERMS])?).into();
        let ds = staging.take(DType::U8, [1, 1, 1, bands.ds_bytes() + DS_ALIGNMENT])?;
        params.band.ds = ds.data.expose_provenance() as u64;
        params.band.shelf_patches = bands.shelf_patches as u32;
        params.band.head_shelves = bands.head_shelves() as u32;
        params.band.folded_strips = if bands.is_folded { 2 * params.band.head_shelves } else { 0 };
        if bands.split_queries() {
            let shape = [1, keys, bands.size[0], so_far_bytes / 2 / keys / size_of::<f32>()];
            params.band.dk_so_far = staging.stage(DType::F32, shape, CHUNK)?.1;
            params.band.dv_so_far = staging.stage(DType::F32, shape, CHUNK)?.1;
        }

        let kernel = |role: FiveProductRole| kernels[role as usize];
        let grid = |factors, result: &Strided| -> Result<Grid> {
            Ok(Grid::of(context, factors, result)?.expect("an empty call takes two phases"))
        };
        let dkv = kernel(FiveProductRole::BandDkv);
        let key_blocks = tile_count(problem, keys, dkv) * dkv.info.slices as usize;
        let query_blocks = problem.group() * kernel(FiveProductRole::BandDq).info.slices as usize;
        // No band has more blocks than the whole call would.
        grid([batch, kv_heads, key_blocks, 1], &problem.k)?;
        grid([batch, kv_heads, bands.all[1], query_blocks], &problem.q)?;
        let query_tiles = tile_count(problem, queries, kernel(FiveProductRole::Prepare));
        let slices = problem
            .head_dim
            .div_ceil(kernel(FiveProductRole::FirstKey).info.rows_per_block as usize);
        Ok(Self {
            choice,
            query_blocks,
            kv_heads,
            key_blocks,
            prepare: grid([batch, heads, query_tiles, 1], &problem.q)?,
            first_key: grid([problem.sequences.count, kv_heads, slices, 1], &problem.k)?,
        })
    }

    /// # Safety
    ///
    /// As for [`Stream::launch`], with the tensors of `params`, which must have been relocated.
    pub unsafe fn launch(&self, stream: &Stream, params: &Params) -> Result<()> {
        let launch = |role: FiveProductRole, grid: Grid, band| {
            // SAFETY: the caller's promise, and a band lies within what `new` took for one.
            unsafe {
                stream.launch(
                    self.choice.kernels[role as usize],
                    grid.dimensions(),
                    Params { grid, band, ..*params },
                )
            }
        };
        launch(FiveProductRole::Prepare, self.prepare, params.band)?;
        let bands = self.choice.bands;
        for kv_heads in (0..bands.count(0)).map(|index| bands.range(0, index)) {
            for tiles in (0..bands.count(1)).map(|index| bands.range(1, index)) {
                let band = BandParams {
                    ds: params.band.ds.next_multiple_of(DS_ALIGNMENT as u64),
                    first_kv_head: kv_heads.start as u32,
                    first_tile: tiles.start as u32,
                    tiles: tiles.len() as u32,
                    dk_so_far: params.band.dk_so_far.with_first_head(kv_heads.start, self.kv_heads),
                    dv_so_far: params.band.dv_so_far.with_first_head(kv_heads.start, self.kv_heads),
                    ..params.band
                };
                launch(
                    FiveProductRole::BandDkv,
                    Grid::new(kv_heads.len() * self.key_blocks),
                    band,
                )?;
                launch(
                    FiveProductRole::BandDq,
                    Grid::new(kv_heads.len() * self.query_blocks * tiles.len()),
                    band,
                )?;
            }
        }
        launch(FiveProductRole::FirstKey, self.first_key, params.band)
    }
}
