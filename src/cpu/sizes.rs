//! The sizes of blocks and tiles, and the arithmetic of cutting ranges into them.

use std::ops::Range;

use super::simd::MAX_LANES;
use crate::problem::philox;

/// The rows in a block: four of the widest vectors.
pub const BLOCK: usize = 64;
/// The keys in a tile: whole register tiles, whose scores fit the first-level cache.
pub const TILE: usize = 96;
/// The same with block lists, where a tile lies within one listed block.
pub const LISTED_TILE: usize = 64;
/// Tiles have a multiple of this many keys, whose exponentials are computed side by side.
pub const KEYS_ABREAST: usize = 4;

// Keys that are rounded to these must stay in their tile.
const _: () = assert!(TILE.is_multiple_of(philox::KEYS) && TILE.is_multiple_of(KEYS_ABREAST));
// A tile is transposed in whole vectors.
const _: () = assert!(TILE.is_multiple_of(MAX_LANES));

/// One value for each row of a block.
pub type PerRow = [f32; BLOCK];

/// `range` in pieces of `size`, the last of which may be shorter.
pub fn cut(
    range: Range<usize>,
    size: usize,
) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// `range`, counted from `origin`.
pub fn relative(range: &Range<usize>, origin: usize) -> Range<usize> {
    range.start - origin..range.end - origin
}

pub fn padded_keys(count: usize) -> usize {
    count.next_multiple_of(KEYS_ABREAST)
}
