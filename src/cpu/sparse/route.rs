//! The tiles that one block visits, in the order of their keys.

use std::ops::Range;

use super::bit_masks::row_bits;
use super::survey::{GRANULE, Survey, trim};
use crate::cpu::head::Reach;
use crate::cpu::sizes::padded_keys;
use crate::cpu::tiling::Tiling;
use crate::problem::BlockLists;

/// A block's work on one tile.
#[derive(Clone, Default)]
pub struct Visit {
    /// Those of the tile that the block needs. They start where dropout can.
    pub keys: Range<usize>,
    /// The bit mask, if one hides any of the scores.
    pub bit_mask: Option<usize>,
    /// Whether the call's mask does.
    pub is_masked: bool,
}

impl Visit {
    pub fn padded_keys(&self) -> Range<usize> {
        self.keys.start..padded_keys(self.keys.end)
    }
}

/// Finds one visit at a time, and so takes the same memory at any length.
#[derive(Default)]
pub struct Route {
    /// Those of the band that are still ahead.
    keys: Range<usize>,
    /// Likewise of the block's list.
    entries: Range<usize>,
    survey: Survey,
}

impl Route {
    pub fn new(Tiling { problem, .. }: &Tiling, Reach { head, rows, keys, .. }: &Reach) -> Self {
        let entries = head.entries(problem, rows.start).unwrap_or_default();
        Self { keys: keys.clone(), entries, survey: Survey::default() }
    }

    /// The arguments are those that it was made from.
    pub fn next(&mut self, tiling: &Tiling, reach: &Reach) -> Option<Visit> {
        let problem = tiling.problem;
        loop {
            let mut bit_mask = None;
            if let Some(lists) = &problem.block_lists {
                bit_mask = self.skip_unlisted(lists)?;
            }
            if self.keys.is_empty() {
                return None;
            }
            let tile = tiling.tile_of(self.keys.start);
            let keys = self.keys.start..self.keys.end.min(tile.end);
            self.keys.start = keys.end;

            let mut visit = Some(Visit { keys, bit_mask, is_masked: false });
            if let Some((lists, mask)) = problem.block_lists.as_ref().zip(bit_mask) {
                visit = visit.and_then(|visit| within_bits(visit, lists, mask, reach, &tile));
            }
            if Survey::is_needed(problem) {
                visit = visit.and_then(|visit| self.within_mask(visit, tiling, reach, &tile));
            }
            if visit.is_some() {
                return visit;
            }
        }
    }

    /// Moves on to the first listed key that is still ahead, and gives its block's bit mask.
    fn skip_unlisted(&mut self, lists: &BlockLists) -> Option<Option<usize>> {
        // SAFETY: see the module `cpu`.
        unsafe {
            let entry =
                self.entries.clone().find(|&entry| lists.keys(entry).end > self.keys.start)?;
            self.entries.start = entry;
            self.keys.start = self.keys.start.max(lists.keys(entry).start);
            Some(lists.mask_index(entry))
        }
    }

    fn within_mask(
        &mut self,
        visit: Visit,
        Tiling { problem, .. }: &Tiling,
        Reach { head, rows, .. }: &Reach,
        tile: &Range<usize>,
    ) -> Option<Visit> {
        if !self.survey.covers(&visit.keys) {
            // With lists, the keys that follow may be of no interest.
            let stretch = if problem.block_lists.is_some() { tile.len() } else { Survey::KEYS };
            let keys = tile.start..self.keys.end.min(tile.start + stretch);
            // SAFETY: see the module `cpu`.
            self.survey = unsafe { Survey::new(problem, &head.select_scores(rows), keys, true) };
        }
        let keys = self.survey.trim(&visit.keys)?;
        Some(Visit { is_masked: self.survey.is_masked(&keys), keys, ..visit })
    }
}

/// A listed block is larger than a tile, and its bit mask often hides all of one, or none.
fn within_bits(
    visit: Visit,
    lists: &BlockLists,
    mask: usize,
    reach: &Reach,
    tile: &Range<usize>,
) -> Option<Visit> {
    // SAFETY: see the module `cpu`.
    let rows = &unsafe { row_bits(lists, mask, reach, tile.start) }[..reach.rows.len()];
    let (any, all) = rows.iter().fold((0, u64::MAX), |(any, all), bits| (any | bits, all & bits));
    let shown = u64::from(any as u32 != 0) | u64::from(any >> GRANULE != 0) << 1;
    let keys = trim(&visit.keys, tile.start, shown)?;
    Some(Visit { keys, bit_mask: (all != u64::MAX).then_some(mask), ..visit })
}

/// The keys that these visits need of the earliest tile that any of them is to.
pub fn first_tile<'v>(
    tiling: &Tiling,
    visits: impl Iterator<Item = &'v Visit> + Clone,
) -> Option<Range<usize>> {
    let start = visits.clone().map(|visit| visit.keys.start).min()?;
    let tile = tiling.tile_of(start);
    Some(start..visits.map(|visit| visit.keys.end).filter(|&end| end <= tile.end).max()?)
}
