//! The launch that writes a dropout mask.

use super::grid::Grid;
use super::params::{DropoutMaskParams, or_null};
use crate::Result;
use crate::gpu::table::Utility;
use crate::gpu::{Stream, Use};
use crate::problem::{Dropout, Strided};

/// `starts` is `cu_seqlens_q`, if the mask's queries are packed.
///
/// # Safety
///
/// `mask` must be bytes, and `starts` at least one i32. Both, and the seed, must be valid on the
/// stream's device until the kernel has run.
pub(crate) unsafe fn write_dropout_mask(
    stream: &Stream,
    dropout: Dropout,
    mask: &Strided,
    starts: Option<Strided>,
    uses: &[Use],
) -> Result<()> {
    let kernel = stream.context().utility(Utility::DropoutMask)?;
    let [sequences, queries, heads, keys] = mask.shape;
    if mask.shape.contains(&0) {
        return Ok(());
    }
    let rows = sequences * heads * queries;
    let params = DropoutMaskParams {
        mask: mask.into(),
        dropout: dropout.into(),
        rows: rows as u64,
        grid: Grid::striding_over(rows, kernel.info.rows_per_block),
        queries: queries as u32,
        heads: heads as u32,
        keys: keys as u32,
        packed_sequences: starts.map_or(0, |starts| starts.shape[0] as u32 - 1),
        starts: or_null(&starts),
    };
    // SAFETY: the kernel reads the seed and the starts, and writes within the mask's shape whatever
    // they hold.
    stream.queue(uses, |_| unsafe { stream.launch(kernel, params) })
}
