//! How many weights there are for rounding errors to average over.

use std::iter::Sum;

/// A summary of the elements of P or dS, which a kernel rounds before it multiplies by them.
#[derive(Clone, Copy, Default)]
pub(super) struct Weights {
    /// Those that are not zero.
    pub count: usize,
    squares: f64,
    fourth_powers: f64,
}

impl Weights {
    pub fn of<'a>(weights: impl IntoIterator<Item = &'a f64>) -> Self {
        let each = weights.into_iter().map(|&x| Self {
            count: usize::from(x != 0.0),
            squares: x.powi(2),
            fourth_powers: x.powi(4),
        });
        each.sum()
    }

    /// The number of equal weights that would average as well.
    pub fn effective_count(self) -> f64 {
        if self.fourth_powers == 0.0 { 0.0 } else { self.squares.powi(2) / self.fourth_powers }
    }
}

impl Sum for Weights {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            count: sum.count + part.count,
            squares: sum.squares + part.squares,
            fourth_powers: sum.fourth_powers + part.fourth_powers,
        })
    }
}
