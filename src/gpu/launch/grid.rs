//! How many blocks a launch has.

use bytemuck::{Pod, Zeroable};

use crate::gpu::Context;
use crate::gpu::modules::Kernel;
use crate::problem::{Problem, Strided};
use crate::{Error, Result};

/// A line of blocks, and the first one of a launch of some of them.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Grid {
    first: u32,
    blocks: u32,
}

impl Grid {
    const MAX_BLOCKS: usize = 1 << 31;
    /// Times the largest block of 1,024 threads, this stays below HIP's 2^32.
    const MAX_LAUNCH: usize = 1 << 21;

    /// `blocks` is from 1 to [`MAX_BLOCKS`](Self::MAX_BLOCKS).
    pub fn new(blocks: usize) -> Self {
        Self { first: 0, blocks: blocks as u32 }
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

    /// Launches of one size, at most `most`, that cover the grid: that size, and each one's grid.
    pub fn pieces(self, most: usize) -> (u32, impl Iterator<Item = Self> + use<>) {
        let size = (self.blocks as usize).min(most).min(Self::MAX_LAUNCH);
        (size as u32, (0..self.blocks).step_by(size).map(move |first| Self { first, ..self }))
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
    fn the_pieces_of_a_grid_have_each_block_once_within_the_launch_limits() {
        for blocks in [1, 65_536, Grid::MAX_LAUNCH, Grid::MAX_LAUNCH + 1, Grid::MAX_BLOCKS] {
            for most in [20_000, usize::MAX] {
                let (size, grids) = Grid::new(blocks).pieces(most);
                assert!(size as usize <= most && size.checked_mul(1024).is_some());
                let end = grids.fold(0, |next, grid| {
                    assert!(
                        grid.first == next && next < grid.blocks && grid.blocks as usize == blocks
                    );
                    next + size
                });
                assert!(end as usize >= blocks, "{blocks} in pieces of {most}");
            }
        }
    }
}
