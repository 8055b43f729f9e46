//! A tile of a cache's keys and values, read where they lie.
//!
//! One core reads memory fast only along a few sequential streams. A token's heads are neighbours in
//! most caches, but the kernels need several keys of one head at a time. So a split is cut into
//! [`STREAMS`] stretches, and each step takes one token from each, for all the heads.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::slots;
use crate::cpu::kernels::{CachedRows, DECODE_TILE, STREAMS};
use crate::cpu::matrix::ViewMut;
use crate::cpu::sequences::Sequence;
use crate::problem::{Problem, Strided};

const STEPS: usize = DECODE_TILE / STREAMS;
/// How far each stream is prefetched.
const BYTES_AHEAD: usize = 4096;

#[derive(Clone, Copy)]
pub struct Tile {
    /// Step by step. Those past the split's end are not its own, and read its first key instead.
    pub keys: [usize; DECODE_TILE],
    /// Of the keys and of the values, in head 0.
    addresses: [[*const u8; DECODE_TILE]; 2],
}

#[derive(Clone, Copy)]
pub enum Side {
    Keys,
    Values,
}

impl Tile {
    /// Tile number `index` of a split of the sequence's keys.
    pub fn new(problem: &Problem, sequence: &Sequence, split: &Range<usize>, index: usize) -> Self {
        let (stretch, tensors) =
            (split.len().div_ceil(DECODE_TILE) * STEPS, [&problem.k, &problem.v]);
        let first = |stream| split.start + stream * stretch + index * STEPS;
        let keys = std::array::from_fn(|column| first(column % STREAMS) + column / STREAMS);
        let mut addresses = [[std::ptr::null(); DECODE_TILE]; 2];
        let mut columns = (0..STREAMS).flat_map(|stream| (stream..DECODE_TILE).step_by(STREAMS));
        for first in (0..STREAMS).map(first).take_while(|&first| first < split.end) {
            let own =
                sequence.keys.start + first..sequence.keys.start + split.end.min(first + STEPS);
            for (page, rows) in slots::runs(problem, sequence.index, own) {
                assert!(page < problem.k.shape[0] && rows.end <= problem.k.shape[1]);
                for (row, column) in rows.zip(&mut columns) {
                    for (tensor, addresses) in tensors.into_iter().zip(&mut addresses) {
                        let [page_stride, row_stride, ..] = byte_strides(tensor);
                        addresses[column] = tensor.data.wrapping_offset(
                            page as isize * page_stride + row as isize * row_stride,
                        );
                    }
                }
            }
        }
        assert!(keys[0] < split.end);
        columns.for_each(|column| addresses.iter_mut().for_each(|x| x[column] = x[0]));
        Self { keys, addresses }
    }

    /// From its first key to its last.
    pub fn reach(&self) -> Range<usize> {
        self.keys[0]..self.keys[DECODE_TILE - 1] + 1
    }

    /// The rows of `heads`, each of `width` elements. Unless they are [in place](is_in_place), there
    /// must be one head, which is copied to `spare` and padded with zeros. `next` is only
    /// prefetched, so it may be any tile.
    ///
    /// # Safety
    ///
    /// The tensors of `problem`, for which the tile was made, must be valid host memory for `'a`.
    pub unsafe fn rows<'a>(
        &self,
        next: &Self,
        problem: &Problem,
        side: Side,
        heads: &Range<usize>,
        width: usize,
        spare: &'a mut ViewMut,
    ) -> CachedRows<'a> {
        let tensor = [&problem.k, &problem.v][side as usize];
        assert!(heads.end <= tensor.shape[2]);
        let ([.., head_stride, step], size) = (byte_strides(tensor), tensor.dtype.size());
        let mut rows = self.addresses[side as usize]
            .map(|row| row.wrapping_offset(heads.start as isize * head_stride));
        let columns_on = BYTES_AHEAD.div_ceil(heads.len() * width * size).min(STEPS) * STREAMS;
        let ahead = std::array::from_fn(|column| {
            let (tile, column) = if column + columns_on < DECODE_TILE {
                (self, column + columns_on)
            } else {
                (next, column + columns_on - DECODE_TILE)
            };
            tile.addresses[side as usize][column]
                .addr()
                .wrapping_add_signed(heads.start as isize * head_stride)
        });
        if !is_in_place(tensor, width) {
            assert!(heads.len() == 1);
            for (index, row) in rows.iter().enumerate() {
                let bytes = &mut cast_slice_mut::<_, u8>(spare.row_mut(index))[..width * size];
                let (elements, padding) = bytes.split_at_mut(tensor.shape[3] * size);
                let run = if tensor.strides[3] == 1 { elements.len() } else { size };
                for (n, to) in elements.chunks_exact_mut(run).enumerate() {
                    // SAFETY: the caller's promise, and these elements are in the row.
                    unsafe {
                        row.offset(n as isize * step).copy_to_nonoverlapping(to.as_mut_ptr(), run)
                    };
                }
                padding.fill(0);
            }
            rows = std::array::from_fn(|index| spare.row(index).as_ptr().cast());
        }
        // SAFETY: each row is `width` aligned elements, in the tensor or in the borrowed `spare`.
        unsafe { CachedRows::new(tensor.dtype, rows, ahead, width, heads.len(), head_stride) }
    }
}

fn is_in_place(tensor: &Strided, width: usize) -> bool {
    tensor.strides[3] == 1 && tensor.shape[3] == width
}

/// Whether a token's heads lie together, and can be read where they are.
pub fn has_heads_in_step(tensor: &Strided, width: usize) -> bool {
    is_in_place(tensor, width) && tensor.strides[2].abs() <= tensor.strides[1].abs()
}

fn byte_strides(tensor: &Strided) -> [isize; 4] {
    tensor.strides.map(|stride| stride * tensor.dtype.size() as isize)
}
