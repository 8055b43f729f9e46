//! The fp32 results that the splits of a launch leave in the workspace, and the launch that adds
//! them up.

use bytemuck::Zeroable;

use super::grid::Grid;
use super::params::{CHUNK, Elements, Params, PerScore, Rows, Splits};
use super::split_params::{MergeSplitsParams, SplitShape, SumSplitsParams};
use super::staging::Staging;
use crate::gpu::modules::Kernel;
use crate::gpu::table::Utility;
use crate::gpu::{Context, Stream};
use crate::problem::{Problem, row_terms, state};
use crate::{DType, Result};

/// The columns that a split of dQ adds to its row terms: `CappedSplitTerm` in
/// `hip/backward/split_terms.h`.
const CAPPED_TERMS: usize = 2;

/// Which kernel is split.
#[derive(Clone, Copy)]
pub(super) enum Of {
    Forward,
    Dq,
    Dkv,
    /// With the result, and its shape.
    Dbias(Rows, [usize; 4]),
}

pub(super) struct Parts {
    of: Of,
    pub splits: Splits,
    /// `out`; `dq` and the mean key; `dk` and `dv`; or `dbias`.
    tensors: [Rows; 2],
    /// The softmax state with the residual's rounding gap, or the row terms.
    numbers: Elements,
    adder: Kernel,
    shape: SplitShape,
}

impl Parts {
    /// `None` if there is only one split.
    pub fn new(
        context: &Context,
        problem: &Problem,
        staging: &mut Staging,
        of: Of,
        splits: Splits,
    ) -> Result<Option<Self>> {
        if splits.count() == 1 {
            return Ok(None);
        }
        let &Problem { batch, queries, keys, heads, kv_heads, head_dim, value_dim, .. } = problem;
        let capped_terms = if problem.logits.softcap.is_some() { CAPPED_TERMS } else { 0 };
        let ([batch, rows, heads], widths, per_row) = match of {
            Of::Forward => ([batch, queries, heads], [value_dim, 0], state::LEN + 1),
            Of::Dq => ([batch, queries, heads], [head_dim; 2], row_terms::LEN + capped_terms),
            Of::Dkv => ([batch, keys, kv_heads], [head_dim, value_dim], 0),
            Of::Dbias(_, [sequences, rows, heads, keys]) => {
                ([sequences, rows, heads], [keys, 0], 0)
            }
        };
        let shape_of = |columns| [splits.count() * batch, rows, heads, columns];
        let mut tensor = |width| staging.stage(DType::F32, shape_of(width), CHUNK);
        let tensors = [tensor(widths[0])?.1, tensor(widths[1])?.1];
        let numbers = match per_row {
            0 => Elements::zeroed(),
            _ => (&staging.take(DType::F32, shape_of(per_row))?).into(),
        };

        let utility =
            if matches!(of, Of::Forward) { Utility::MergeSplits } else { Utility::SumSplits };
        let adder = context.utility(utility)?;
        let row_chunks = widths[0].max(widths[1]).div_ceil(CHUNK);
        // The parts fit the workspace's limit, so this is far below 2^31.
        let chunks = batch * rows * heads * row_chunks;
        let shape = SplitShape {
            grid: Grid::new(chunks.div_ceil(adder.info.rows_per_block as usize)),
            splits: splits.count() as u32,
            batch: batch as u32,
            rows: rows as u32,
            heads: heads as u32,
            row_chunks: row_chunks as u32,
            format: problem.dtype.of_output().into(),
        };
        Ok(Some(Self { of, splits, tensors, numbers, adder, shape }))
    }

    pub fn relocate(&mut self, workspace: u64) {
        self.tensors.iter_mut().for_each(|tensor| tensor.relocate(workspace));
        self.numbers.relocate(workspace);
        if let Of::Dbias(result, _) = &mut self.of {
            result.relocate(workspace);
        }
    }

    /// The argument of the split kernel, which writes the parts in place of the call's results.
    pub fn redirect(&self, call: &Params) -> Params {
        let (call, [first, second]) = (Params { splits: self.splits, ..*call }, self.tensors);
        match self.of {
            Of::Forward => {
                let (lse, residual) = (Elements::zeroed(), Rows::zeroed());
                Params { out: first, state: self.numbers, lse, residual, ..call }
            }
            Of::Dq => Params { dq: first, mean_key: second, row_terms: self.numbers, ..call },
            Of::Dkv => Params { dk: first, dv: second, ..call },
            Of::Dbias(..) => Params { dbias: PerScore::of_f32(first.as_elements()), ..call },
        }
    }

    /// # Safety
    ///
    /// As for [`Stream::launch`], with the parts and the results of `call`, all relocated.
    pub unsafe fn add_up(&self, stream: &Stream, call: &Params) -> Result<()> {
        let Self { tensors: parts, numbers, adder, shape, .. } = *self;
        let sums = match self.of {
            Of::Forward => {
                let Params { out, residual, lse, state, logit_scale, logit_scale_log2, .. } = *call;
                let params = MergeSplitsParams {
                    shape,
                    parts: parts[0],
                    out,
                    residual,
                    part_states: numbers,
                    lse,
                    state,
                    logit_scale,
                    logit_scale_log2,
                };
                // SAFETY: the caller's promise, and the kernel stays within `shape`.
                return unsafe { stream.launch(adder, params) };
            }
            Of::Dq => [call.dq, call.mean_key],
            Of::Dkv => [call.dk, call.dv],
            Of::Dbias(dbias, _) => [dbias, Rows::zeroed()],
        };
        let (row_terms, is_capped) = (call.row_terms, (call.softcap != 0.0).into());
        let params =
            SumSplitsParams { shape, parts, sums, part_terms: numbers, row_terms, is_capped };
        // SAFETY: as above.
        unsafe { stream.launch(adder, params) }
    }
}
