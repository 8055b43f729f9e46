//! How the five-product backward pass cuts the scores into bands, whose dS fits the workspace.
//! `hip/backward/band.h` describes a band, and has the same figures.

use std::ops::Range;

use crate::DType;
use crate::problem::Outline;

/// A band has whole tiles of so many queries.
pub const TILE_ROWS: usize = 128;
const PATCH_ROWS: usize = 32;
const TILE_STRIPS: usize = TILE_ROWS / PATCH_ROWS;

/// A way to cut one call into bands.
#[derive(Clone, Copy, Debug)]
pub struct Bands {
    /// Of the whole call: key heads over all batches, and tiles of queries.
    pub all: [usize; 2],
    /// The most of each in one band.
    pub size: [usize; 2],
    pub shelf_patches: usize,
    /// Whether two strips share each shelf.
    pub is_folded: bool,
    /// Of one patch in each query head of a group.
    patch_bytes: usize,
}

impl Bands {
    /// Of one key head and one tile. The call must have queries and keys.
    pub fn smallest(outline: &Outline) -> Self {
        let &Outline { batch, queries, keys, heads, kv_heads, packed, band, .. } = outline;
        let tiles =
            packed.map_or(queries.div_ceil(TILE_ROWS), |count| queries / TILE_ROWS + count + 2);
        // The keys that a strip's queries see can start anywhere in a patch.
        let seen = band.left + band.right + PATCH_ROWS + PATCH_ROWS - 1;
        let shelf_patches = seen.min(keys).div_ceil(PATCH_ROWS);
        // In fp16 a patch has two more lines, of scales.
        let lines = PATCH_ROWS / 2 + if outline.workload.dtype == DType::F16 { 2 } else { 0 };
        let patch_bytes = lines * PATCH_ROWS * size_of::<u32>() * (heads / kv_heads);
        Self {
            all: [batch * kv_heads, tiles],
            size: [1, 1],
            shelf_patches,
            is_folded: false,
            patch_bytes,
        }
    }

    /// The ways that take at most `limit` bytes and are worth comparing: the queries in 1, 2, 3, 4,
    /// 6, 9 and more parts, until all key heads fit in a band. `so_far_bytes` is what one key head's
    /// dK and dV take in fp32.
    pub fn within(
        outline: &Outline,
        limit: usize,
        so_far_bytes: usize,
    ) -> impl Iterator<Item = Self> {
        let smallest = Self::smallest(outline);
        let [kv_heads, tiles] = smallest.all;
        let in_parts = move |parts: usize| {
            let one_head = Self { size: [1, tiles.div_ceil(parts)], ..smallest }.folded(outline);
            (parts, one_head, (limit / one_head.bytes(so_far_bytes)).min(kv_heads))
        };
        let finer = move |&(parts, _, most_heads): &(usize, Self, usize)| {
            (parts < tiles && most_heads < kv_heads).then(|| in_parts(parts + (parts / 2).max(1)))
        };
        let ways = std::iter::successors(Some(in_parts(1)), finer);
        ways.filter(|&(_, _, most_heads)| most_heads > 0).flat_map(move |(_, one_head, most)| {
            // Equal bands keep the last from being a sliver, but full ones can fill the GPU better.
            let equal = kv_heads.div_ceil(kv_heads.div_ceil(most));
            let heads = [equal].into_iter().chain((most > equal).then_some(most));
            heads.map(move |heads| Self { size: [heads, one_head.size[1]], ..one_head })
        })
    }

    /// The same with folded strips, if the host knows how long they are and that saves room.
    fn folded(self, outline: &Outline) -> Self {
        let &Outline { queries, keys, packed, has_used_queries, band, .. } = outline;
        if self.split_queries() || packed.is_some() || (has_used_queries && band.bottom_right) {
            return self;
        }
        // Strip i has at most i + 1 + lead patches, and the numbers of two partners sum to the last.
        let lead =
            band.right.saturating_add_signed(band.diagonal(queries, keys)).div_ceil(PATCH_ROWS);
        let shelf_patches = self.all[1] * TILE_STRIPS + 1 + 2 * lead;
        let saves_room = shelf_patches < 2 * self.shelf_patches;
        if saves_room { Self { shelf_patches, is_folded: true, ..self } } else { self }
    }

    /// The least memory that any way takes.
    pub fn fewest_bytes(outline: &Outline, so_far_bytes: usize) -> usize {
        let smallest = Self::smallest(outline);
        let whole = Self { size: [1, smallest.all[1]], ..smallest };
        let [cut, whole] = [smallest, whole].map(|x| x.folded(outline).bytes(so_far_bytes));
        cut.min(whole)
    }

    /// Whether dK and dV are summed over several bands.
    pub fn split_queries(self) -> bool {
        self.size[1] < self.all[1]
    }

    /// Of one query head in one band.
    pub fn head_shelves(self) -> usize {
        self.size[1] * TILE_STRIPS / if self.is_folded { 2 } else { 1 }
    }

    pub fn ds_bytes(self) -> usize {
        let factors = [self.size[0], self.head_shelves(), self.shelf_patches];
        factors.into_iter().fold(self.patch_bytes, usize::saturating_mul)
    }

    pub fn bytes(self, so_far_bytes: usize) -> usize {
        let so_far =
            if self.split_queries() { so_far_bytes.saturating_mul(self.size[0]) } else { 0 };
        self.ds_bytes().saturating_add(so_far)
    }

    /// How many bands there are along the key heads (`axis` 0) or the tiles (1).
    pub fn count(self, axis: usize) -> usize {
        self.all[axis].div_ceil(self.size[axis])
    }

    /// What band number `index` has along that axis.
    pub fn range(self, axis: usize, index: usize) -> Range<usize> {
        index * self.size[axis]..self.all[axis].min((index + 1) * self.size[axis])
    }
}
