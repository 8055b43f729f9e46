//! What a comparison with float64 attention found.

use std::fmt;

use ndarray::{ArrayView4, NewAxis, s};

use super::Results;
use crate::DType;

/// A result that is held to the precision of the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the tensors are those of `Attention`")]
pub enum Quantity {
    Out,
    Dq,
    Dk,
    Dv,
    Dbias,
    Dsinks,
}

impl Quantity {
    /// In the order of [`Verdict::measurements`].
    pub const ALL: [Self; 6] = [Self::Out, Self::Dq, Self::Dk, Self::Dv, Self::Dbias, Self::Dsinks];

    /// The name of the tensor, such as `dq`.
    pub fn name(self) -> &'static str {
        ["out", "dq", "dk", "dv", "dbias", "dsinks"][self as usize]
    }

    pub(super) fn of(self, results: &Results) -> Option<ArrayView4<'_, f64>> {
        Some(match self {
            Self::Out => results.out.view(),
            Self::Dq => results.dq.view(),
            Self::Dk => results.dk.view(),
            Self::Dv => results.dv.view(),
            Self::Dbias => results.dbias.as_ref()?.view(),
            Self::Dsinks => results.dsinks.as_ref()?.slice(s![NewAxis, NewAxis, .., NewAxis]),
        })
    }
}

/// How an error is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// The worst head's L2 error, over that of the exact answer rounded once.
    Floors,
    /// The worst head's L2 error, over the L2 norm of the exact answer.
    Relative,
    /// The worst element's error, over the dtype's epsilon times the sum of its absolute terms.
    Epsilons,
}

impl Unit {
    /// The name in reports, such as `floors`.
    pub fn name(self) -> &'static str {
        ["floors", "relative", "epsilons"][self as usize]
    }

    /// An amount of this unit, with the digits that matter.
    pub fn show(self, amount: f64) -> String {
        if self == Self::Relative || amount >= 1e4 {
            format!("{amount:.1e}")
        } else {
            format!("{amount:.2}")
        }
    }
}

/// The error of one result.
#[derive(Clone, Debug)]
pub struct Measurement {
    /// Which result.
    pub quantity: Quantity,
    /// The unit of `error` and `limit`.
    pub unit: Unit,
    /// Infinite if a number is not finite where the exact one is, or the other way round.
    pub error: f64,
    /// The largest error that passes.
    pub limit: f64,
    /// `<got, exact> / <exact, exact> - 1`, if the result is judged by heads and is not zero.
    pub bias: Option<f64>,
}

/// The errors of one call, and the rules that it broke.
#[derive(Clone, Debug)]
#[must_use]
pub struct Verdict {
    /// The dtype of the call.
    pub dtype: DType,
    /// One for each of [`Quantity::ALL`] that the call has. Every call has the first.
    pub measurements: Vec<Measurement>,
    /// A sentence for each broken rule.
    pub faults: Vec<String>,
}

impl Verdict {
    /// Whether the call kept the contract.
    pub fn passed(&self) -> bool {
        self.faults.is_empty()
    }

    /// Joins the verdict on the same call with five products. Each result keeps the error that is
    /// nearer to its limit.
    pub(super) fn add_five_products(&mut self, other: Self) {
        for (own, other) in self.measurements.iter_mut().zip(other.measurements) {
            if other.error / other.limit > own.error / own.limit {
                *own = other;
            }
        }
        self.faults.extend(other.faults.iter().map(|fault| format!("with five products, {fault}")));
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.dtype)?;
        for Measurement { quantity, unit, error, .. } in &self.measurements {
            write!(f, ", {} {} {}", quantity.name(), unit.show(*error), unit.name())?;
        }
        self.faults.iter().try_for_each(|fault| write!(f, "\n  {fault}"))
    }
}
