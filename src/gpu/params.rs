//! Kernel arguments. Each struct mirrors its namesake in `hip/params.h`, field for field.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use crate::DType;
use crate::problem::Strided;

/// Kernels load and store rows in chunks of this many elements.
pub const CHUNK: usize = 8;
/// The alignment of a chunk, in bytes.
pub const ALIGNMENT: usize = 16;
/// Keeps offsets within the rows of a block below 2^31.
const MAX_ROW_STRIDE_BYTES: isize = 1 << 22;

/// A tensor of aligned, contiguous rows. Strides are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Rows {
    data: u64,
    batch_stride: i64,
    head_stride: i64,
    row_stride: u32,
    is_f32: u32,
}

impl Rows {
    /// `None` if the attention kernels cannot address the tensor as it is.
    pub fn new(tensor: &Strided) -> Option<Self> {
        let [_, rows, _, dim] = tensor.shape;
        let Elements { data, strides: [batch_stride, row_stride, head_stride, _] } = tensor.into();
        let row_bytes = (dim * tensor.dtype.size()) as i64;
        // The hardware tells rows past the end by their offset, so offsets must grow with the row.
        let row_stride = if rows > 1 { row_stride } else { row_bytes };
        let aligned = [data as i64, batch_stride, head_stride, row_stride]
            .iter()
            .all(|bytes| bytes % ALIGNMENT as i64 == 0);
        let addressable = aligned
            && tensor.strides[3] == 1
            && dim.is_multiple_of(CHUNK)
            && (row_bytes..=MAX_ROW_STRIDE_BYTES as i64).contains(&row_stride);
        let is_f32 = (tensor.dtype == DType::F32).into();
        addressable.then_some(Self {
            data,
            batch_stride,
            head_stride,
            row_stride: row_stride as u32,
            is_f32,
        })
    }
}

/// A tensor with any strides, in bytes, along `(batch, seq, heads, dim)`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Elements {
    data: u64,
    strides: [i64; 4],
}

impl From<&Strided> for Elements {
    fn from(tensor: &Strided) -> Self {
        let strides = tensor.strides.map(|stride| stride as i64 * tensor.dtype.size() as i64);
        Self { data: tensor.data.expose_provenance() as u64, strides }
    }
}

/// A line of blocks, folded into two dimensions to stay within HIP's launch limits.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Grid {
    width: u32,
    blocks: u32,
}

impl Grid {
    pub const MAX_BLOCKS: usize = 1 << 31;
    /// Times the largest block of 1,024 threads, this stays below HIP's 2^32.
    const MAX_WIDTH: usize = 1 << 21;

    /// `blocks` is from 1 to [`MAX_BLOCKS`](Self::MAX_BLOCKS).
    pub fn new(blocks: usize) -> Self {
        let height = blocks.div_ceil(Self::MAX_WIDTH);
        Self { width: blocks.div_ceil(height) as u32, blocks: blocks as u32 }
    }

    pub fn dimensions(self) -> [u32; 2] {
        [self.width, self.blocks.div_ceil(self.width)]
    }
}

/// The argument of all three attention kernels. Tensors that a kernel does not use are null.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Params {
    pub q: Rows,
    pub k: Rows,
    pub v: Rows,
    pub out: Rows,
    pub dout: Rows,
    pub dq: Rows,
    pub dk: Rows,
    pub dv: Rows,
    pub mean_key: Rows,
    pub lse: Elements,
    pub state: Elements,
    pub row_terms: Elements,
    pub grid: Grid,
    pub heads: u32,
    pub kv_heads: u32,
    pub queries: i32,
    pub keys: i32,
    pub head_dim: i32,
    pub diagonal: i32,
    pub scale_sign: f32,
    pub scale_magnitude: f32,
    pub log2_factor: f32,
    pub padding: u32,
}

/// The argument of the copy kernel.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CopyParams {
    pub from: Elements,
    pub to: Elements,
    pub rows: u64,
    pub grid: Grid,
    pub sequence: u32,
    pub heads: u32,
    pub from_dim: u32,
    pub to_dim: u32,
    pub element_bytes: u32,
    pub padding: u32,
}

const _: () = {
    assert!(size_of::<Rows>() == 32 && size_of::<Elements>() == 40);
    assert!(offset_of!(Params, lse) == 288 && offset_of!(Params, heads) == 416);
    assert!(offset_of!(Params, scale_sign) == 440 && size_of::<Params>() == 456);
    assert!(offset_of!(CopyParams, sequence) == 96 && size_of::<CopyParams>() == 120);
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folded_grid_covers_its_blocks_within_the_launch_limits() {
        for blocks in [1, 65_536, Grid::MAX_WIDTH, Grid::MAX_WIDTH + 1, Grid::MAX_BLOCKS] {
            let [x, y] = Grid::new(blocks).dimensions().map(|size| size as usize);
            assert!(x * y >= blocks && x * y < blocks + y, "{blocks}: {x} x {y}");
            assert!(x * 1024 < 1 << 32 && y <= 65_535, "{blocks}: {x} x {y}");
        }
    }
}
