//! The launch that merges results over disjoint keys.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use super::grid::Grid;
use super::params::{Elements, Format, or_null};
use super::pieces::arguments;
use crate::Result;
use crate::gpu::table::Utility;
use crate::gpu::{Stream, Use};
use crate::problem::logit_scale_log2;
use crate::problem::merge::{MAX_PARTS, Merger};

/// This and [`MergeParams`] mirror their namesakes in `hip/utility/merge.hip`, field for field.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MergePart {
    out: Elements,
    state: Elements,
    format: Format,
    is_lse: u32,
    score_factor: f32,
    padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MergeParams {
    out: Elements,
    lse: Elements,
    state: Elements,
    rows: u64,
    grid: Grid,
    queries: u32,
    heads: u32,
    columns: u32,
    format: Format,
    logit_scale: f32,
    logit_scale_log2: f32,
    part_count: u32,
    padding: u32,
    parts: [MergePart; MAX_PARTS],
}

arguments!(MergeParams => grid);

const _: () = {
    assert!(size_of::<MergePart>() == 96 && offset_of!(MergeParams, parts) == 168);
    assert!(size_of::<MergeParams>() <= 4096);
};

/// # Safety
///
/// The tensors must be valid on the stream's device until the kernel has run.
pub(crate) unsafe fn merge(stream: &Stream, merger: &Merger, uses: &[Use]) -> Result<()> {
    let kernel = stream.context().utility(Utility::Merge)?;
    let ([_, queries, heads, columns], rows) = (merger.out.shape, merger.rows());
    if rows == 0 {
        return Ok(());
    }
    let mut parts = [MergePart::zeroed(); MAX_PARTS];
    for (slot, part) in parts.iter_mut().zip(merger.parts) {
        *slot = MergePart {
            out: (&part.out).into(),
            state: (&part.state).into(),
            format: part.out.dtype.into(),
            is_lse: part.is_lse.into(),
            score_factor: part.score_factor,
            padding: 0,
        };
    }
    let params = MergeParams {
        out: (&merger.out).into(),
        lse: or_null(&merger.lse),
        state: or_null(&merger.state),
        rows: rows as u64,
        grid: Grid::striding_over(rows, kernel.info.rows_per_block),
        queries: queries as u32,
        heads: heads as u32,
        columns: columns as u32,
        format: merger.out.dtype.into(),
        logit_scale: merger.logit_scale,
        logit_scale_log2: logit_scale_log2(merger.logit_scale),
        part_count: merger.parts.len() as u32,
        padding: 0,
        parts,
    };
    // SAFETY: the kernel stays within the shape of each tensor.
    stream.queue(uses, |_| unsafe { stream.launch(kernel, params) })
}
