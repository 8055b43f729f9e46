//! A tile of keys and values, read where they lie.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use crate::cpu::cache::slots;
use crate::cpu::kernels::{Ahead, CachedRows, DECODE_TILE, Heads, STEP_KEYS, Step};
use crate::cpu::matrix::ViewMut;
use crate::cpu::sequences::Sequence;
use crate::problem::{Problem, Strided};

/// How far the prefetches run ahead, at the least.
const BYTES_AHEAD: usize = 4096;
const STEPS_AHEAD: usize = 2;

/// An address for each key of a tile.
type Addresses = [*const u8; DECODE_TILE];

pub struct Tile {
    pub keys: Range<usize>,
    /// Of the keys and of the values, in head 0. The last step is filled up with the first key.
    addresses: [Addresses; 2],
    /// Whether each key may lie anywhere.
    is_gathered: bool,
}

#[derive(Clone, Copy)]
pub enum Side {
    Keys,
    Values,
}

impl Tile {
    pub fn empty() -> Self {
        Self { keys: 0..0, addresses: [[std::ptr::null(); DECODE_TILE]; 2], is_gathered: false }
    }

    /// Becomes the tile of these `keys` of a sequence, which may be none.
    pub fn locate(&mut self, problem: &Problem, sequence: &Sequence, keys: Range<usize>) {
        let slots = sequence.keys.start + keys.start..sequence.keys.start + keys.end;
        let tensors = [&problem.k, &problem.v];
        match problem.cache {
            Some(_) => self.point_at(tensors, slots::runs(problem, sequence.index, slots)),
            None => self.point_at(tensors, [(sequence.batch, slots)]),
        }
        self.keys = keys;
        self.is_gathered = problem.cache.is_some_and(|cache| cache.indices.is_some());
    }

    /// Finds its keys and values in `runs` of these tensors, each of which is a page and some rows.
    pub fn point_at(
        &mut self,
        tensors @ [k, _]: [&Strided; 2],
        runs: impl IntoIterator<Item = (usize, Range<usize>)>,
    ) {
        let mut located = 0;
        for (page, rows) in runs {
            assert!(page < k.shape[0] && rows.end <= k.shape[1]);
            for (tensor, addresses) in tensors.iter().zip(&mut self.addresses) {
                let [page_stride, row_stride, ..] = byte_strides(tensor);
                let first = page as isize * page_stride + rows.start as isize * row_stride;
                let mut row = tensor.data.wrapping_offset(first);
                let mut fill = |addresses: &mut [*const u8]| {
                    for address in addresses {
                        (*address, row) = (row, row.wrapping_offset(row_stride));
                    }
                };
                // The compiler unrolls whole steps.
                let (steps, rest) = addresses[located..][..rows.len()].as_chunks_mut::<STEP_KEYS>();
                steps.iter_mut().for_each(|step| fill(step));
                fill(rest);
            }
            located += rows.len();
        }
        for addresses in &mut self.addresses {
            let first = addresses[0];
            addresses[located..located.next_multiple_of(STEP_KEYS)].fill(first);
        }
    }

    fn steps(&self, side: Side) -> &[Step] {
        &self.addresses[side as usize].as_chunks().0[..self.keys.len().div_ceil(STEP_KEYS)]
    }

    /// The rows of `heads`, each of `width` elements. Unless they are [in place](is_in_place), there
    /// must be one head, which is copied to `spare` and padded with zeros. `next` is only
    /// prefetched, so it may be any tile.
    ///
    /// # Safety
    ///
    /// The `tensors`, in which the tile was last found, must be valid host memory for `'a`.
    pub unsafe fn rows<'a>(
        &'a self,
        next: &'a Self,
        tensors: [&Strided; 2],
        side: Side,
        heads: &Range<usize>,
        width: usize,
        (spare, copies): (&'a mut ViewMut, &'a mut Addresses),
    ) -> CachedRows<'a> {
        let tensor = tensors[side as usize];
        assert!(heads.end <= tensor.shape[2]);
        let ([_, row_stride, head_stride, step], size) =
            (byte_strides(tensor), tensor.dtype.size());
        let (mut steps, mut offset) = (self.steps(side), heads.start as isize * head_stride);
        let steps_ahead = BYTES_AHEAD.div_ceil(STEP_KEYS * heads.len() * width * size);
        let steps_ahead = steps_ahead.max(STEPS_AHEAD).min(steps.len());
        let head_bytes = (width * size) as isize;
        let has_runs = !self.is_gathered
            && (heads.len() == 1 || head_stride == head_bytes)
            && (row_stride == heads.len() as isize * head_bytes
                || heads.len().is_multiple_of(STEP_KEYS));
        let ahead = Ahead { steps: [&steps[steps_ahead..], next.steps(side)], offset, has_runs };
        if !is_in_place(tensor, width) {
            assert!(heads.len() == 1);
            for (index, row) in steps.as_flattened().iter().enumerate() {
                let bytes = &mut cast_slice_mut::<_, u8>(spare.row_mut(index))[..width * size];
                let (elements, padding) = bytes.split_at_mut(tensor.shape[3] * size);
                let run = if tensor.strides[3] == 1 { elements.len() } else { size };
                for (n, to) in elements.chunks_exact_mut(run).enumerate() {
                    let from = row.wrapping_offset(offset + n as isize * step);
                    // SAFETY: the caller's promise, and these elements are in the row.
                    unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), run) };
                }
                padding.fill(0);
            }
            *copies = std::array::from_fn(|index| spare.row(index).as_ptr().cast());
            (steps, offset) = (&copies.as_chunks().0[..steps.len()], 0);
        }
        let heads = Heads { count: heads.len(), offset, stride: head_stride };
        // SAFETY: each row is `width` aligned elements, in the tensor or in the borrowed `spare`.
        unsafe { CachedRows::new(tensor.dtype, steps, ahead, width, heads) }
    }
}

pub fn is_in_place(tensor: &Strided, width: usize) -> bool {
    tensor.strides[3] == 1 && tensor.shape[3] == width
}

/// Whether a token's heads lie together, and can be read where they are.
pub fn has_heads_in_step(tensor: &Strided, width: usize) -> bool {
    is_in_place(tensor, width) && tensor.strides[2].abs() <= tensor.strides[1].abs()
}

fn byte_strides(tensor: &Strided) -> [isize; 4] {
    tensor.strides.map(|stride| stride * tensor.dtype.size() as isize)
}
