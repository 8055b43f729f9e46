//! Sums whose error does not grow with the number of their terms.
//!
//! An fp32 sum loses every term that is under 2^-24 of it, so a long tail of small weights behind
//! one large weight would vanish, a tile at a time. The loops over tiles therefore add to a *recent*
//! sum, and every few tiles that is *carried* into a *total*. What the total cannot hold stays in
//! the recent sum, so a carry loses nothing. A sum that is too short for a carry has no total.

use super::arena::Arena;
use super::kernels::{Kernels, Rescale};
use super::matrix::{View, ViewMut};

/// Each addition may lose 2^-24 of the recent sum, so all of these lose at most 2e-6.
pub const ADDITIONS_PER_CARRY: usize = 32;

/// A matrix of such sums.
pub struct LongSum<'w> {
    recent: ViewMut<'w>,
    total: Option<ViewMut<'w>>,
    /// The part of both that is in use.
    rows: usize,
    columns: usize,
    additions_per_carry: usize,
    /// Since the last carry.
    additions: usize,
    /// Until then the total holds whatever the workspace held.
    has_carried: bool,
}

impl<'w> LongSum<'w> {
    /// Both must have one shape.
    pub fn new(recent: ViewMut<'w>, total: Option<ViewMut<'w>>) -> Self {
        let additions_per_carry = ADDITIONS_PER_CARRY;
        Self {
            recent,
            total,
            rows: 0,
            columns: 0,
            additions_per_carry,
            additions: 0,
            has_carried: false,
        }
    }

    /// With room for a total only if `most_additions` call for one.
    pub fn carve(
        arena: &mut Arena<'w>,
        most_additions: usize,
        additions_per_carry: usize,
        matrix: impl Fn(&mut Arena<'w>) -> ViewMut<'w>,
    ) -> Self {
        let sums =
            Self::new(matrix(arena), (most_additions > additions_per_carry).then(|| matrix(arena)));
        Self { additions_per_carry, ..sums }
    }

    /// Starts so many rows and columns of sums at zero. The columns are whole vectors.
    pub fn start(&mut self, kernels: &dyn Kernels, rows: usize, columns: usize) {
        (self.rows, self.columns, self.additions, self.has_carried) = (rows, columns, 0, false);
        let mut recent = self.recent.block_mut(0..rows, 0..columns);
        if columns == recent.stride() { recent.clear() } else { kernels.clear(recent) }
    }

    /// The sums for the caller to make one addition to.
    pub fn for_addition(&mut self, kernels: &dyn Kernels) -> ViewMut<'_> {
        if self.is_due() {
            self.carry(kernels, Rescale::All(1.0));
        }
        self.additions += 1;
        self.recent.block_mut(0..self.rows, 0..self.columns)
    }

    pub fn finish(&mut self, kernels: &dyn Kernels) -> View<'_> {
        if self.has_carried && self.additions > 0 {
            self.carry(kernels, Rescale::All(1.0));
        }
        let total = self.total.as_ref().filter(|_| self.has_carried);
        total.unwrap_or(&self.recent).block(0..self.rows, 0..self.columns)
    }

    /// Whether the next addition needs a carry first.
    pub fn is_due(&self) -> bool {
        self.additions == self.additions_per_carry && self.total.is_some()
    }

    pub fn has_carried(&self) -> bool {
        self.has_carried
    }

    /// A caller whose additions rescale the recent sums must carry for itself, with the product of
    /// those factors: whenever a carry [is due](Self::is_due), and at the end if there has been one.
    pub fn carry(&mut self, kernels: &dyn Kernels, rescale: Rescale) {
        let (rows, columns) = (0..self.rows, 0..self.columns);
        let total = self.total.as_mut().expect("a sum without a total is never due");
        let mut total = total.block_mut(rows.clone(), columns.clone());
        if !self.has_carried {
            total.clear();
        }
        kernels.carry(total, rescale, self.recent.block_mut(rows, columns));
        (self.additions, self.has_carried) = (0, true);
    }

    /// Where the additions go.
    pub fn recent(&self) -> View<'_> {
        self.recent.view()
    }
}
