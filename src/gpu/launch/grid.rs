//! How many blocks a launch has.

use bytemuck::{Pod, Zeroable};

use crate::gpu::Context;
use crate::gpu::modules::Kernel;
use crate::problem::{Problem, Strided};
use crate::{Error, Result};

/// A line of blocks, folded into two dimensions to stay within HIP's launch limits.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Grid {
    width: u32,
    blocks: u32,
}

impl Grid {
    const MAX_BLOCKS: usize = 1 << 31;
    /// Times the largest block of 1,024 threads, this stays below HIP's 2^32.
    const MAX_WIDTH: usize = 1 << 21;

    /// `blocks` is from 1 to [`MAX_BLOCKS`](Self::MAX_BLOCKS).
    pub fn new(blocks: usize) -> Self {
        let height = blocks.div_ceil(Self::MAX_WIDTH);
        Self { width: blocks.div_ceil(height) as u32, blocks: blocks as u32 }
    }

    /// As many blocks as the product of `factors`, to compute `result`. `None` if that is 0.
    pub fn of(context: &Context, factors: [usize; 4], result: &Strided) -> Result<Option<Self>> {
        match factors.into_iter().fold(1, usize::saturating_mul) {
            0 => Ok(None),
            blocks @ ..=Self::MAX_BLOCKS => Ok(Some(Self::new(blocks))),
            _ => Err(too_large(context, result.shape)),
        }
    }

    /// For a kernel that strides over whatever rows its grid does not reach. There must be some.
    pub fn striding_over(rows: usize, rows_per_block: u32) -> Self {
        Self::new(rows.div_ceil(rows_per_block as usize).min(1 << 20))
    }

    pub fn dimensions(self) -> [u32; 2] {
        [self.width, self.blocks.div_ceil(self.width)]
    }
}

/// The tiles of `rows` that the blocks of `kernel` own, as `hip/block/sequence.h` numbers them.
pub fn tile_count(problem: &Problem, rows: usize, kernel: Kernel) -> usize {
    let (sequences, block_rows) = (problem.sequences, kernel.info.rows_per_block as usize);
    match sequences.queries.starts {
        Some(_) if rows > 0 => rows / block_rows + sequences.count + 2,
        _ => rows.div_ceil(block_rows),
    }
}

pub fn too_large(context: &Context, shape: [usize; 4]) -> Error {
    let reason = format!("a tensor of {shape:?} is more than one launch can cover");
    Error::unsupported(context.info.id, reason, "split the batch over several calls")
}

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
