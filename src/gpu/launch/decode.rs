//! The launches of the decode kernels, with or without a cache.

use bytemuck::Zeroable;

use super::cache_params::CombineParams;
use super::grid::{Grid, tile_count, too_large};
use super::params::{CHUNK, Elements, Params, Splits};
use super::pieces::{Argument, BlockTime};
use super::staging::Staging;
use crate::gpu::modules::Kernel;
use crate::gpu::table::{DecodeRole, Utility};
use crate::gpu::{Context, Stream};
use crate::problem::{MAX_SEQUENCE, MAX_SPLITS, Problem, Strided, state};
use crate::{DType, Result};

/// Up to so many queries, packing the heads of a group gains more than the forward kernel's
/// pipelined loop does.
const MOST_QUERIES: usize = 16;
/// About as many blocks as a compute unit holds, twice over for balance: of four waves, and of one.
const BLOCKS_PER_PROCESSOR: [usize; 2] = [4, 12];
/// The same for wider heads than this, of which a compute unit holds one block.
const BLOCKS_PER_PROCESSOR_ABOVE: (usize, usize) = (256, 2);
/// A shorter split would spend its time on its queries and its result.
const KEYS_PER_SPLIT: usize = 256;
/// A split can tell which of so many keys a mask hides: see `hip/decode/shown_keys.h`.
const SURVEYED_KEYS: usize = 60_000;

/// Which sequences of a forward pass go to the decode kernels.
pub(super) struct Decoding {
    /// The kernel for those that are not left to `few`, unless they take the forward kernel.
    most: Option<DecodeLaunch>,
    /// In a batch that may mix decodes with prefills, the former have a launch of their own. So each
    /// gets the kernel and the splits that suit it.
    few: Option<DecodeLaunch>,
    few_queries: usize,
}

impl Decoding {
    pub fn new(
        context: &Context,
        problem: &Problem,
        staging: &mut Staging,
        out: &Strided,
    ) -> Result<Self> {
        let Problem { sequences, queries, outline, .. } = *problem;
        let longest = sequences.queries.longest.min(queries);
        let is_packed = sequences.queries.starts.is_some();
        // If the rows suffice for all to be the longest, a shorter one is too rare to plan for.
        let may_differ = sequences.queries.used.is_some()
            || (is_packed && (sequences.count * longest > queries || outline.is_batch_invariant));
        let takes_all = problem.cache.is_some() || longest <= MOST_QUERIES;
        let may = problem.may_decode() && !problem.dtype.is_fp8() && !out.shape.contains(&0);
        if !may || !(takes_all || may_differ) {
            return Ok(Self { most: None, few: None, few_queries: 0 });
        }

        let kernels = context.decode_kernels(problem.workload())?;
        let queries_in = |role| {
            let kernel: &Kernel = kernels.get(role as usize)?;
            Some(kernel.info.rows_per_block as usize / problem.group()).filter(|&count| count > 0)
        };
        let (short, few_queries) = match queries_in(DecodeRole::OneWave) {
            Some(count) => (DecodeRole::OneWave, count),
            None => (DecodeRole::FourWaves, queries_in(DecodeRole::FourWaves).unwrap_or(1)),
        };
        let few_queries = few_queries.min(MOST_QUERIES);
        let mut launch = |role: DecodeRole, few_queries| {
            DecodeLaunch::new(
                context,
                problem,
                staging,
                out,
                (role, kernels[role as usize]),
                few_queries,
            )
        };
        if longest <= few_queries {
            return Ok(Self { most: launch(short, None)?, few: None, few_queries: 0 });
        }
        Ok(Self {
            most: if takes_all { launch(DecodeRole::FourWaves, None)? } else { None },
            few: if may_differ { launch(short, Some(few_queries))? } else { None },
            few_queries: if may_differ { few_queries } else { 0 },
        })
    }

    /// Whether the forward kernel has nothing to do.
    pub fn takes_all(&self) -> bool {
        self.most.is_some()
    }

    /// As [`Params::few_queries`].
    pub fn few_queries(&self) -> u32 {
        self.few_queries as u32
    }

    /// This must follow the forward kernel, whose splits are merged in every row. `argument` adds
    /// what the kernel needs to know of the cache.
    ///
    /// # Safety
    ///
    /// As for [`Stream::launch`], with the workspace and the tensors of `call`, which must have been
    /// relocated to it. `P` must be the kernel's argument.
    pub unsafe fn launch<P: Argument>(
        &self,
        stream: &Stream,
        call: &Params,
        argument: impl Fn(Params) -> P,
        workspace: u64,
    ) -> Result<()> {
        for (launch, takes_few) in [(&self.most, 0), (&self.few, 1)] {
            let Some(DecodeLaunch { kernel, grid, block_time, splits, combine }) = *launch else {
                continue;
            };
            let call = Params { splits, few_queries: self.few_queries(), takes_few, ..*call };
            let mut attention = Params { grid, ..call };
            let combine = combine.map(|(kernel, mut params)| {
                params.parts.relocate(workspace);
                params.part_states.relocate(workspace);
                (attention.out, attention.state) = (params.parts, params.part_states);
                attention.lse = Elements::zeroed();
                (
                    kernel,
                    CombineParams { call: Params { grid: params.call.grid, ..call }, ..params },
                )
            });
            // SAFETY: the caller's promise. The kernels check every index that they read from the
            // device.
            unsafe {
                stream.launch_long(kernel, argument(attention), block_time)?;
                if let Some((kernel, params)) = combine {
                    stream.launch(kernel, params)?;
                }
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct DecodeLaunch {
    kernel: Kernel,
    grid: Grid,
    block_time: BlockTime,
    splits: Splits,
    /// Of its `call`, only the grid is known yet.
    combine: Option<(Kernel, CombineParams)>,
}

impl DecodeLaunch {
    /// For all sequences, or only for those with at most `few_queries`. `None` if there are none.
    fn new(
        context: &Context,
        problem: &Problem,
        staging: &mut Staging,
        out: &Strided,
        (role, kernel): (DecodeRole, Kernel),
        few_queries: Option<usize>,
    ) -> Result<Option<Self>> {
        let [batch, queries, heads, columns] = out.shape;
        if queries.saturating_mul(problem.group()) > MAX_SEQUENCE {
            return Err(too_large(context, problem.q.shape));
        }
        let (batch, queries) =
            few_queries.map_or((batch, queries), |few| (problem.sequences.count, few));
        let tiles = match few_queries {
            Some(few) => (few * problem.group()).div_ceil(kernel.info.rows_per_block as usize),
            None => tile_count(problem, queries * problem.group(), kernel),
        };
        let blocks = [batch, problem.kv_heads, tiles].into_iter().fold(1, usize::saturating_mul);
        let per_processor = match BLOCKS_PER_PROCESSOR_ABOVE {
            (dim, blocks) if problem.head_dim.max(problem.value_dim) > dim => blocks,
            _ => BLOCKS_PER_PROCESSOR[role as usize],
        };
        let wanted_blocks = per_processor * context.info.processors;
        let splits = split_count(problem, wanted_blocks / blocks.max(1));
        let Some(grid) = Grid::of(context, [blocks, splits, 1, 1], out)? else { return Ok(None) };

        let mut combine = None;
        if splits > 1 {
            let shape_of = |columns| [splits * batch, queries, heads, columns];
            let mut params = CombineParams {
                parts: staging.stage(DType::F32, shape_of(columns), CHUNK)?.1,
                part_states: (&staging.take(DType::F32, shape_of(state::LEN))?).into(),
                format: out.dtype.into(),
                ..CombineParams::zeroed()
            };
            params.call.grid = Grid::of(context, [batch, queries, heads, 1], out)?
                .expect("there are blocks, and so rows");
            combine = Some((context.utility(Utility::Combine)?, params));
        }
        let block_time = BlockTime::owning_queries(problem, context, kernel).split(splits);
        Ok(Some(Self { kernel, grid, block_time, splits: Splits::of_rows(splits), combine }))
    }
}

/// `filling` splits would fill the device. The lengths play no part, so that one workspace and one
/// captured graph serve them all.
fn split_count(problem: &Problem, filling: usize) -> usize {
    let Problem { band, queries, .. } = *problem;
    let seen = problem.longest_keys().min(band.left + band.right + queries);
    let chosen = problem.cache.and_then(|cache| cache.splits).or(problem.outline.splits);
    let may_hide = problem.logits.mask.or(problem.logits.bias).is_some();
    let least = if may_hide { seen.div_ceil(SURVEYED_KEYS) } else { 1 };
    chosen.unwrap_or(filling.min(seen / KEYS_PER_SPLIT).max(least)).clamp(1, MAX_SPLITS)
}
