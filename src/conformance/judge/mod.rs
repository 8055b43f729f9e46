//! The accuracy contract: its limits, and how results are measured against them.

mod parts;

use ndarray::{ArrayRef, ArrayView2, ArrayView4, Dimension};

use super::precision::{epsilon, smallest_step};
use super::terms::{Terms, absolute_terms};
use super::{Call, Measurement, Quantity, Results, Unit, Verdict, round};
use crate::{DType, Error, Result};

/// How far `<got, exact> / <exact, exact>` may be from 1, for random inputs.
pub const BIAS_LIMIT: f64 = 5e-4;
/// The bias of a smaller tensor, or of one from fewer softmax weights, is too noisy to limit.
pub const ELEMENTS_FOR_BIAS: usize = 65_536;
/// The relative L2 error of rounding many numbers once, in epsilons: 0.17% in bf16.
const TYPICAL_FLOOR: f64 = 0.2125;
/// A weight, the sum of the weights and the result may each be rounded, by half an epsilon.
const EPSILONS_PER_ELEMENT: f64 = 2.0;
/// The relative error of anything in fp32, the LSE included.
const FP32_LIMIT: f64 = 1e-5;
/// The relative L2 error of the fp8 forward pass. Rounding its weights once leaves 2.7%.
const FP8_LIMIT: f64 = 3.5e-2;

/// The kinds of input that the contract sets limits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Normal random numbers. Only these have a limit on their bias.
    Random,
    /// Tiny or huge gradients, a flat or long-tailed softmax, or extreme scores.
    Extreme,
    /// Like a trained model's activations, or with a common offset in the keys or values.
    Realistic,
}

impl Kind {
    /// The limit in fp16 and bf16.
    fn floors(self) -> f64 {
        match self {
            Self::Random => 2.0,
            Self::Extreme => 3.0,
            Self::Realistic => 6.0,
        }
    }
}

/// Which limits apply to a call.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The kind of its inputs.
    pub kind: Kind,
    /// Results that cancel, and are judged per element whatever their size.
    pub per_element: Vec<Quantity>,
    /// Judges even small heads by their average, unless the sequences have lengths of their own.
    /// That suits only fixed inputs, which cannot miss it by chance.
    pub averages_small_heads: bool,
}

impl Limits {
    /// By heads wherever they are large enough, and else per element.
    pub fn new(kind: Kind) -> Self {
        Self { kind, per_element: Vec::new(), averages_small_heads: false }
    }

    /// Compares the results of `call` with float64 attention.
    pub fn judge(&self, call: &Call, got: &Results) -> Result<Verdict> {
        let dtype = call.inputs.dtype;
        let exact = call.exact()?;
        let terms = absolute_terms(call, FP32_LIMIT / element_tolerance(dtype))?;
        let weights: usize = terms.heads.iter().map(|(_, weights)| weights.count).sum();

        let (mut measurements, mut faults) = (Vec::new(), Vec::new());
        for quantity in
            Quantity::ALL.into_iter().filter(|&x| x == Quantity::Out || !call.is_inference())
        {
            let Some((exact, sums)) = quantity.of(&exact).zip(quantity.of(&terms.sums)) else {
                continue;
            };
            let got =
                quantity.of(got).filter(|got| got.shape() == exact.shape()).ok_or_else(|| {
                    let fix = format!("give it the shape {:?}", exact.shape());
                    Error::invalid(quantity.name(), "it is missing, or has another shape", fix)
                })?;
            let measurement = self.measure(quantity, call, [got, exact, sums], &terms);
            let bias_is_limited = self.kind == Kind::Random
                && !dtype.is_fp8()
                && parts::nonzero(sums).min(weights) >= ELEMENTS_FOR_BIAS;
            let error = error_fault(&measurement, got);
            faults.extend(error.or_else(|| zero_fault(quantity, got, exact, sums)));
            faults.extend(bias_fault(&measurement).filter(|_| bias_is_limited));
            measurements.push(measurement);
        }
        faults
            .extend([lse_fault(got, &exact, &terms.sums), stray_fault(got)].into_iter().flatten());
        Ok(Verdict { dtype, measurements, faults })
    }

    /// The error by heads, unless there are only small parts or one of those fails.
    fn measure(
        &self,
        quantity: Quantity,
        call: &Call,
        tensors @ [got, exact, _]: [ArrayView4<f64>; 3],
        terms: &Terms,
    ) -> Measurement {
        let dtype = call.inputs.dtype;
        let is_optional = matches!(quantity, Quantity::Dbias | Quantity::Dsinks);
        let averages_all = self.averages_small_heads && !is_optional && !call.options.has_lengths();
        let cancels = self.per_element.contains(&quantity);
        let error = |part: &parts::Part, unit| {
            head_error(dtype, unit, tensors.map(|tensor| tensor.slice_move(part.matrix)))
        };
        let measure = |parts: &[parts::Part], unit, limit, bias| {
            let error = worst(parts.iter().map(|part| error(part, unit)));
            Measurement { quantity, unit, error, limit, bias }
        };

        let limit = element_tolerance(dtype) / epsilon(dtype);
        let needs_average = |part: &parts::Part| {
            averages_all || part.may_average && error(part, Unit::Epsilons) > limit
        };
        let parts = parts::of(quantity, call, exact, terms).into_iter();
        let (small, large): (Vec<_>, Vec<_>) =
            parts.partition(|part| cancels || part.is_small && !needs_average(part));
        let per_element = measure(&small, Unit::Epsilons, limit, None);
        if large.is_empty() || per_element.error > limit {
            return per_element;
        }
        let bias = (&got * &exact).sum() / exact.pow2().sum() - 1.0;
        let bias = bias.is_finite().then_some(bias);
        match dtype {
            DType::F32 => measure(&large, Unit::Relative, FP32_LIMIT, bias),
            _ if dtype.is_fp8() => measure(&large, Unit::Relative, FP8_LIMIT, bias),
            _ => measure(&large, Unit::Floors, self.kind.floors(), bias),
        }
    }
}

/// The error that an element may have, as a share of the sum of its absolute terms.
fn element_tolerance(dtype: DType) -> f64 {
    if dtype == DType::F32 { FP32_LIMIT } else { EPSILONS_PER_ELEMENT * epsilon(dtype) }
}

fn head_error(dtype: DType, unit: Unit, [got, exact, terms]: [ArrayView2<f64>; 3]) -> f64 {
    if !exact.iter().all(|x| x.is_finite()) {
        // An inf or NaN in the inputs must show, and may spoil the rest of its head.
        let shows = got.iter().zip(exact).all(|(got, exact)| exact.is_finite() || !got.is_finite());
        return if shows { 0.0 } else { f64::INFINITY };
    }
    let error = &got - &exact;
    match unit {
        Unit::Floors => {
            let rounding = norm(&exact.mapv(|x| round(dtype, x) - x));
            // An answer that the dtype happens to hold exactly must not make the floor zero.
            ratio(norm(&error), rounding.max(TYPICAL_FLOOR * epsilon(dtype) * norm(&exact)))
        }
        Unit::Relative => ratio(norm(&error), norm(&exact)),
        Unit::Epsilons => worst(error.iter().zip(terms).map(|(error, terms)| {
            ratio(error.abs(), (epsilon(dtype) * terms).max(smallest_step(dtype)))
        })),
    }
}

fn error_fault(measurement: &Measurement, got: ArrayView4<f64>) -> Option<String> {
    let &Measurement { quantity, unit, error, limit, .. } = measurement;
    let name = quantity.name();
    (error > limit).then(|| match got.iter().find(|x| !x.is_finite()) {
        Some(value) if error.is_infinite() => format!("{name} holds {value}"),
        None if error.is_infinite() => format!("{name} has numbers where zeros or NaNs belong"),
        _ => {
            let (error, limit) = (unit.show(error), unit.show(limit));
            format!("{name} has an error of {error} ({}); the limit is {limit}", unit.name())
        }
    })
}

fn bias_fault(Measurement { quantity, bias, .. }: &Measurement) -> Option<String> {
    let bias = bias.filter(|bias| bias.abs() > BIAS_LIMIT)?;
    Some(format!("{} has a bias of {bias:+.5}; the limit is {BIAS_LIMIT}", quantity.name()))
}

fn lse_fault(got: &Results, exact: &Results, terms: &Results) -> Option<String> {
    if got.lse.shape() != exact.lse.shape() {
        return Some(format!(
            "lse has the shape {:?}, not {:?}",
            got.lse.shape(),
            exact.lse.shape()
        ));
    }
    let rows = got.lse.indexed_iter().zip(&exact.lse).zip(&terms.lse);
    rows.into_iter().find_map(|(((index, &got), &exact), &terms)| {
        let agrees = got == exact
            || (got - exact).abs() <= FP32_LIMIT * terms
            || got.is_nan() && exact.is_nan();
        (!agrees).then(|| format!("lse is {got:e} at {index:?}, not {exact:e}"))
    })
}

/// Empty and unused rows, keys that no query sees and hidden scores have no terms.
fn zero_fault(
    quantity: Quantity,
    got: ArrayView4<f64>,
    exact: ArrayView4<f64>,
    terms: ArrayView4<f64>,
) -> Option<String> {
    let may_be_spoiled = !exact.iter().all(|x| x.is_finite());
    let ((index, value), _) = got.indexed_iter().zip(terms).find(|&((_, &got), &terms)| {
        terms == 0.0 && got != 0.0 && !(may_be_spoiled && got.is_nan())
    })?;
    Some(format!("{} is not zero at {index:?}, which has no terms, but {value:e}", quantity.name()))
}

fn stray_fault(got: &Results) -> Option<String> {
    (got.strays > 0).then(|| {
        format!("{} elements were written outside the results, or are wrong in a cache", got.strays)
    })
}

fn norm<D: Dimension>(x: &ArrayRef<f64, D>) -> f64 {
    x.pow2().sum().sqrt()
}

/// No error at all passes even where none is allowed.
fn ratio(error: f64, unit: f64) -> f64 {
    if error == 0.0 { 0.0 } else { error / unit }
}

/// The largest error. `f64::max` alone would drop a NaN.
fn worst(errors: impl Iterator<Item = f64>) -> f64 {
    errors.map(|error| if error.is_nan() { f64::INFINITY } else { error }).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests;
