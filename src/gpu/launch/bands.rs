//! How the five-product backward pass cuts the scores into bands, whose dS fits the workspace.
//! `hip/backward/band.h` describes a band, and has the same figures.

use std::ops::Range;

use crate::DType;
use crate::problem::Outline;

/// A band has whole tiles of so many queries.
pub const TILE_ROWS: usize = 128;
const PATCH_ROWS: usize = 32;

/// A way to cut one call into bands.
#[derive(Clone, Copy, Debug)]
pub struct Bands {
    /// Of the whole call: key heads over all batches, and tiles of queries.
    pub all: [usize; 2],
    /// The most of each in one band.
    pub size: [usize; 2],
    pub strip_patches: usize,
    /// The dS of one key head and one tile.
    cell_bytes: usize,
}

impl Bands {
    /// Of one key head and one tile. The call must have queries and keys.
    pub fn smallest(outline: &Outline) -> Self {
        let &Outline { batch, queries, keys, heads, kv_heads, packed, band, .. } = outline;
        let tiles =
            packed.map_or(queries.div_ceil(TILE_ROWS), |count| queries / TILE_ROWS + count + 2);
        // The keys that a strip's queries see can start anywhere in a patch.
        let seen = band.left + band.right + PATCH_ROWS + PATCH_ROWS - 1;
        let strip_patches = seen.min(keys).div_ceil(PATCH_ROWS);
        // In fp16 a patch has two more lines, of scales.
        let lines = PATCH_ROWS / 2 + if outline.workload.dtype == DType::F16 { 2 } else { 0 };
        let strip_bytes = strip_patches * lines * PATCH_ROWS * size_of::<u32>();
        let cell_bytes = (strip_bytes * (TILE_ROWS / PATCH_ROWS)).saturating_mul(heads / kv_heads);
        Self { all: [batch * kv_heads, tiles], size: [1, 1], strip_patches, cell_bytes }
    }

    /// The ways that take at most `limit` bytes and are worth comparing: the queries whole, halved,
    /// quartered and so on, each with as many key heads as fit. `so_far_bytes` is what one key
    /// head's dK and dV take in fp32.
    pub fn within(
        outline: &Outline,
        limit: usize,
        so_far_bytes: usize,
    ) -> impl Iterator<Item = Self> {
        let smallest = Self::smallest(outline);
        let [kv_heads, tiles] = smallest.all;
        let halved = |&tiles: &usize| (tiles > 1).then(|| tiles.div_ceil(2));
        std::iter::successors(Some(tiles), halved).filter_map(move |tiles| {
            let most = limit / Self { size: [1, tiles], ..smallest }.bytes(so_far_bytes);
            // Equal bands keep the last from being a sliver.
            (most > 0).then(|| Self {
                size: [kv_heads.div_ceil(kv_heads.div_ceil(most)), tiles],
                ..smallest
            })
        })
    }

    pub fn of_one_head(self) -> Self {
        Self { size: [1, self.size[1]], ..self }
    }

    /// Whether dK and dV are summed over several bands.
    pub fn split_queries(self) -> bool {
        self.size[1] < self.all[1]
    }

    pub fn ds_bytes(self) -> usize {
        self.cell_bytes.saturating_mul(self.size[0]).saturating_mul(self.size[1])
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
