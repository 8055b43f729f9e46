//! Aligned copies of the tensors that the attention kernels cannot address.
//!
//! Those kernels move whole, aligned 16-byte chunks of contiguous rows. A tensor laid out any other
//! way is staged: copied into the workspace before them, or out of it after them. That costs one
//! linear pass and keeps a slow path out of every quadratic loop.

use std::ptr::without_provenance_mut;

use bytemuck::Zeroable;
use smallvec::SmallVec;

use super::grid::{Grid, too_large};
use super::params::{ALIGNMENT, CHUNK, CopyParams, FP8_CHUNK, PLANNED_WORKSPACE, Rows};
use crate::gpu::modules::Kernel;
use crate::gpu::table::Utility;
use crate::gpu::{Context, Stream};
use crate::problem::{Strided, Workspace};
use crate::{DType, Result};

/// A workspace as it is divided up, and the copies into it and out of it.
pub(super) struct Staging<'a> {
    context: &'a Context,
    copy: Kernel,
    copies_in: SmallVec<[CopyParams; 5]>,
    copies_out: SmallVec<[CopyParams; 3]>,
    /// The bytes of the workspace that have been taken so far.
    used: usize,
}

impl<'a> Staging<'a> {
    pub fn new(context: &'a Context) -> Result<Self> {
        Ok(Self {
            context,
            copy: context.utility(Utility::Copy)?,
            copies_in: SmallVec::new(),
            copies_out: SmallVec::new(),
            used: 0,
        })
    }

    /// What a workspace of any alignment needs for all that has been taken.
    pub fn workspace_size(&self) -> usize {
        if self.used == 0 { 0 } else { self.used + ALIGNMENT }
    }

    pub fn relocate(&mut self, workspace: u64) {
        self.copies_in.iter_mut().for_each(|copy| copy.to.relocate(workspace));
        self.copies_out.iter_mut().for_each(|copy| copy.from.relocate(workspace));
    }

    /// Queues the copies in, `work`, and the copies out.
    ///
    /// # Safety
    ///
    /// As for [`Stream::launch`], with the staged tensors and the workspace.
    pub unsafe fn around(&self, stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the caller's promise, and a copy stays within the shapes of its two tensors.
        let copy = |copy: &CopyParams| unsafe { stream.launch(self.copy, *copy) };
        self.copies_in.iter().try_for_each(copy)?;
        work()?;
        self.copies_out.iter().try_for_each(copy)
    }

    pub fn input(&mut self, tensor: &Strided) -> Result<Rows> {
        self.input_in_chunks(tensor, if tensor.dtype.is_fp8() { FP8_CHUNK } else { CHUNK })
    }

    pub fn input_in_chunks(&mut self, tensor: &Strided, chunk: usize) -> Result<Rows> {
        if let Some(rows) = direct(tensor, chunk) {
            return Ok(rows);
        }
        // What is broadcast over batches or heads is copied once and stays broadcast.
        let mut distinct = *tensor;
        for axis in [0, 2].into_iter().filter(|&axis| tensor.strides[axis] == 0) {
            distinct.shape[axis] = 1;
        }
        let (staged, rows) = self.stage(distinct.dtype, distinct.shape, chunk)?;
        self.copies_in.push(self.copy_params(&distinct, &staged));
        Ok(rows)
    }

    pub fn result(&mut self, tensor: &Strided) -> Result<Rows> {
        self.result_in_chunks(tensor, CHUNK)
    }

    pub fn result_in_chunks(&mut self, tensor: &Strided, chunk: usize) -> Result<Rows> {
        if let Some(rows) = direct(tensor, chunk) {
            return Ok(rows);
        }
        let (staged, rows) = self.stage(tensor.dtype, tensor.shape, chunk)?;
        self.copies_out.push(self.copy_params(&staged, tensor));
        Ok(rows)
    }

    /// A tensor in the workspace, with rows padded to whole chunks.
    pub fn stage(
        &mut self,
        dtype: DType,
        shape: [usize; 4],
        chunk: usize,
    ) -> Result<(Strided<'a>, Rows)> {
        let [batch, rows, heads, dim] = shape;
        let staged = self.take(dtype, [batch, rows, heads, dim.next_multiple_of(chunk)])?;
        Ok((staged, direct(&staged, chunk).expect("staged rows are aligned and contiguous")))
    }

    /// A tensor in the workspace that keeps each head's rows together.
    pub fn take(&mut self, dtype: DType, shape: [usize; 4]) -> Result<Strided<'a>> {
        let [batch, rows, heads, dim] = shape;
        let end = [batch, rows, heads, dim]
            .into_iter()
            .try_fold(dtype.size(), usize::checked_mul)
            .and_then(|bytes| bytes.checked_add(self.used))
            .filter(|&end| end < isize::MAX as usize / 2)
            .map(|end| end.next_multiple_of(ALIGNMENT))
            .ok_or_else(|| too_large(self.context, shape))?;
        let planned = Workspace::new(without_provenance_mut(PLANNED_WORKSPACE as usize), end);
        let free = planned.after(std::mem::replace(&mut self.used, end));
        let steps = [(rows * dim).saturating_mul(heads), dim, rows * dim, 1];
        let strides = std::array::from_fn(|i| if shape[i] > 1 { steps[i] as isize } else { 0 });
        Ok(Strided::within(free, dtype, shape, strides))
    }

    fn copy_params(&self, from: &Strided, to: &Strided) -> CopyParams {
        let [batch, sequence, heads, to_dim] = to.shape;
        let rows = batch * heads * sequence;
        CopyParams {
            from: from.into(),
            to: to.into(),
            rows: rows as u64,
            grid: Grid::striding_over(rows, self.copy.info.rows_per_block),
            sequence: sequence as u32,
            heads: heads as u32,
            from_dim: from.shape[3] as u32,
            to_dim: to_dim as u32,
            element_bytes: to.dtype.size() as u32,
            padding: 0,
        }
    }
}

/// The tensor itself, if it needs no staging. No kernel touches an empty one.
fn direct(tensor: &Strided, chunk: usize) -> Option<Rows> {
    if tensor.shape.contains(&0) { Some(Rows::zeroed()) } else { Rows::new(tensor, chunk) }
}
