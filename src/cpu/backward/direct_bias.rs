//! The gradient of a bias that no two scores share. It is dS itself, which the second sweep writes.

use std::ops::Range;

use crate::cpu::head::{Head, Reach};
use crate::cpu::logits::BiasStaging;
use crate::cpu::matrix::View;
use crate::cpu::rows::{Rows, narrow};
use crate::cpu::sizes::BLOCK;
use crate::cpu::tiling::Tiling;
use crate::problem::Strided;

#[derive(Clone, Copy)]
pub struct DirectBias<'a>(Strided<'a>);

impl<'a> DirectBias<'a> {
    /// `None` if the gradient is a sum, or if a softcap leaves its slope in the second sweep's dS.
    pub fn new(
        Tiling { problem, extent, blocks, .. }: &Tiling,
        dbias: Strided<'a>,
    ) -> Option<Self> {
        let needed = [problem.sequences.count, extent.queries, problem.heads, extent.keys];
        let is_shared = dbias.shape.into_iter().zip(needed).any(|(size, needed)| size < needed);
        (!is_shared && *blocks > 0 && problem.logits.softcap.is_none()).then_some(Self(dbias))
    }

    /// Writes `ds` times `unit`. It has a row for each of `keys`, which may end in padding.
    ///
    /// # Safety
    ///
    /// The gradient must be valid host memory, and the block's rows this thread's to write.
    pub unsafe fn store(
        &self,
        Tiling { kernels, .. }: &Tiling,
        reach: &Reach,
        keys: &Range<usize>,
        ds: View,
        unit: f32,
        BiasStaging(staging): &mut BiasStaging,
    ) {
        kernels.transpose(ds, staging.view_mut());
        let result = narrow(&self.0, &(keys.start..keys.end.min(reach.keys.end)));
        let selection = reach.head.select_scores(&reach.rows);
        // SAFETY: the caller's promise is the same.
        kernels.store(staging.view(), &[unit; BLOCK], &unsafe { Rows::new(&result, &selection) });
    }

    /// Writes the zeros around the keys that a block has visited.
    ///
    /// # Safety
    ///
    /// As for [`store`](Self::store).
    pub unsafe fn clear_between<'k>(
        &self,
        Reach { head, rows, .. }: &Reach,
        visited: impl Iterator<Item = &'k Range<usize>> + Clone,
    ) {
        let starts = [0].into_iter().chain(visited.clone().map(|keys| keys.end));
        let ends = visited.map(|keys| keys.start).chain([self.0.shape[3]]);
        for keys in starts.zip(ends).map(|(start, end)| start..end).filter(|x| !x.is_empty()) {
            // SAFETY: the caller's promise is the same.
            unsafe { Rows::new(&narrow(&self.0, &keys), &head.select_scores(rows)).clear() };
        }
    }

    /// Writes the zeros after a head's rows.
    ///
    /// # Safety
    ///
    /// The gradient must be valid host memory, and the head this thread's.
    pub unsafe fn clear_after(&self, head: &Head) {
        let mut selection = head.select_scores(&(0..0));
        selection.rows = head.rows()..self.0.shape[1] * selection.heads.len();
        // SAFETY: the caller's promise is the same.
        unsafe { Rows::new(&self.0, &selection) }.clear();
    }
}
