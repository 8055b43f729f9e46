//! The bit masks of partial blocks.

use crate::cpu::head::Reach;
use crate::cpu::rows::{Rows, Selection, narrow};
use crate::cpu::sizes::{BLOCK, LISTED_TILE};
use crate::problem::BlockLists;

const _: () = assert!(LISTED_TILE == u64::BITS as usize);

/// For each of a block's rows, a bit for each key that it sees of the tile that holds `key`, from the
/// mask of this index. Padding rows see none.
///
/// # Safety
///
/// The lists must be valid host memory.
pub unsafe fn row_bits(lists: &BlockLists, mask: usize, reach: &Reach, key: usize) -> [u64; BLOCK] {
    let masks = lists.partial.expect("an entry has named a mask").bit_masks;
    let first_byte = key % lists.block_size / LISTED_TILE * size_of::<u64>();
    let bytes = narrow(&masks, &(first_byte..first_byte + size_of::<u64>()));
    let mut bits = [0; BLOCK];
    for (bits, (position, _)) in bits.iter_mut().zip(reach.head.select_scores(&reach.rows).places())
    {
        let selection = Selection::one([mask, position % lists.block_size, 0]);
        // SAFETY: the caller's promise, and the masks are only read.
        for row in unsafe { Rows::new(&bytes, &selection) }.iter() {
            *bits = u64::from_le_bytes(std::array::from_fn(|index| row.get(index)));
        }
    }
    bits
}
