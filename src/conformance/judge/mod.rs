//! The accuracy contract: its limits, and how results are measured against them.

mod parts;

use ndarray::{ArrayView2, ArrayView4};

pub use self::parts::ELEMENTS_FOR_FLOORS;
use self::parts::Parts;
use super::precision::{epsilon, smallest_step};
use super::terms::{Terms, absolute_terms};
use super::{Call, Measurement, Quantity, Results, Unit, Verdict, round};
use crate::reference::Matrix;
use crate::{DType, Error, Result};

/// How far `<got, exact> / <exact, exact>` may be from 1, for random inputs.
pub const BIAS_LIMIT: f64 = 5e-4;
/// The bias of a smaller tensor, or of one from fewer softmax weights, is too noisy to limit.
pub const ELEMENTS_FOR_BIAS: usize = 65_536;
/// The relative L2 error of rounding many numbers once, in epsilons: 0.17% in bf16.
const TYPICAL_FLOOR: f64 = 0.2125;
/// Rounding the weights costs half an epsilon, and so does rounding the result. The correction of
/// `dq`, whose terms are at most twice as large, costs one more.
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

/// A call's results in float64, and their absolute terms. It serves every run of the same inputs and
/// options, on any device and with any splits or backward pass.
pub struct Answer {
    exact: Results,
    terms: Terms,
}

impl Answer {
    /// Runs both passes in float64.
    pub fn of(call: &Call) -> Result<Self> {
        let tolerance = element_tolerance(call.inputs.dtype);
        let terms = absolute_terms(call, tolerance, FP32_LIMIT / tolerance)?;
        Ok(Self { exact: call.exact()?, terms })
    }
}

/// Which limits apply to a call.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The kind of its inputs.
    pub kind: Kind,
    /// Results that cancel, and are judged per element whatever their size.
    pub per_element: Vec<Quantity>,
    /// More than the contract asks: every head's average counts, however small the head is, and
    /// the LSE is held to its own size, not to its terms. For inputs that are known to allow that.
    pub is_strict: bool,
}

impl Limits {
    /// For inputs of this `kind`, with no result made to cancel.
    pub fn new(kind: Kind) -> Self {
        Self { kind, per_element: Vec::new(), is_strict: false }
    }

    /// Compares the results of `call` with float64 attention.
    pub fn judge(&self, call: &Call, got: &Results) -> Result<Verdict> {
        self.judge_by(&Answer::of(call)?, call, got)
    }

    /// The same for several runs of one call, whose answer is then computed only once.
    pub fn judge_each(&self, call: &Call, runs: &[Results]) -> Result<Vec<Verdict>> {
        let answer = Answer::of(call)?;
        runs.iter().map(|got| self.judge_by(&answer, call, got)).collect()
    }

    /// The same with an answer that is already known.
    pub fn judge_by(&self, answer: &Answer, call: &Call, got: &Results) -> Result<Verdict> {
        let (Answer { exact, terms }, dtype) = (answer, call.inputs.dtype);
        let weights: usize = terms.heads.iter().map(|head| head.p.count).sum();

        let (mut measurements, mut faults) = (Vec::new(), Vec::new());
        for quantity in
            Quantity::ALL.into_iter().filter(|&x| x == Quantity::Out || !call.is_inference())
        {
            let Some((exact, sums)) = quantity.of(exact).zip(quantity.of(&terms.sums)) else {
                continue;
            };
            let got =
                quantity.of(got).filter(|got| got.shape() == exact.shape()).ok_or_else(|| {
                    let fix = format!("give it the shape {:?}", exact.shape());
                    Error::invalid(quantity.name(), "it is missing, or has another shape", fix)
                })?;
            let measurement = self.measure(quantity, call, [got, exact, sums], terms);
            let bias_is_limited = self.kind == Kind::Random
                && !dtype.is_fp8()
                && parts::nonzero(sums).min(weights) >= ELEMENTS_FOR_BIAS;
            let error = error_fault(&measurement, got);
            faults.extend(error.or_else(|| zero_fault(quantity, got, exact, sums)));
            faults.extend(bias_fault(&measurement).filter(|_| bias_is_limited));
            measurements.push(measurement);
        }
        faults.extend(lse_fault(got, exact, &terms.sums, self.is_strict));
        faults.extend(stray_fault(got));
        Ok(Verdict { dtype, measurements, faults })
    }

    /// The worst average, unless there is none or an element fails.
    fn measure(
        &self,
        quantity: Quantity,
        call: &Call,
        tensors @ [got, exact, _]: [ArrayView4<f64>; 3],
        terms: &Terms,
    ) -> Measurement {
        let dtype = call.inputs.dtype;
        let parts = Parts::of(
            quantity,
            call,
            exact,
            terms,
            self.per_element.contains(&quantity),
            self.is_strict,
        );
        let head = |&matrix: &Matrix| tensors.map(|tensor| tensor.slice_move(matrix));

        let limit = element_tolerance(dtype) / epsilon(dtype);
        let error = worst(parts.per_element.iter().map(|x| element_error(dtype, head(x))));
        if parts.averaged.is_empty() || error > limit {
            return Measurement { quantity, unit: Unit::Epsilons, error, limit, bias: None };
        }
        let (unit, limit) = match dtype {
            DType::F32 => (Unit::Relative, FP32_LIMIT),
            _ if dtype.is_fp8() => (Unit::Relative, FP8_LIMIT),
            _ => (Unit::Floors, self.kind.floors()),
        };
        let average = |heads: &Vec<Matrix>| average_error(dtype, unit, heads.iter().map(head));
        let error = worst(parts.averaged.iter().map(average));
        let bias = (&got * &exact).sum() / exact.pow2().sum() - 1.0;
        Measurement { quantity, unit, error, limit, bias: bias.is_finite().then_some(bias) }
    }
}

/// The error that an element may have, as a share of the sum of its absolute terms.
fn element_tolerance(dtype: DType) -> f64 {
    if dtype == DType::F32 { FP32_LIMIT } else { EPSILONS_PER_ELEMENT * epsilon(dtype) }
}

/// What was computed for one head, its exact answer, and the sums of its absolute terms.
type Head<'a> = [ArrayView2<'a, f64>; 3];

/// An inf or NaN in the inputs must show, and may spoil the rest of its head. Returns the error of
/// such a head, and `None` for any other.
fn spoiled_error([got, exact, _]: Head) -> Option<f64> {
    let shows = got.iter().zip(exact).all(|(got, exact)| exact.is_finite() || !got.is_finite());
    exact.iter().any(|x| !x.is_finite()).then_some(if shows { 0.0 } else { f64::INFINITY })
}

fn element_error(dtype: DType, head @ [got, exact, terms]: Head) -> f64 {
    let step = smallest_step(dtype);
    // Rounding a subnormal result costs half a step, on top of whatever its terms have lost.
    let last_rounding = step / 2.0 / EPSILONS_PER_ELEMENT;
    spoiled_error(head).unwrap_or_else(|| {
        worst(got.iter().zip(exact).zip(terms).map(|((got, exact), terms)| {
            ratio((got - exact).abs(), (epsilon(dtype) * terms + last_rounding).max(step))
        }))
    })
}

/// The L2 error of some heads together.
fn average_error<'a>(dtype: DType, unit: Unit, heads: impl Iterator<Item = Head<'a>>) -> f64 {
    let (mut errors, mut roundings, mut answers) = (0.0, 0.0, 0.0);
    for head @ [got, exact, _] in heads {
        if let Some(error) = spoiled_error(head) {
            errors += error;
            continue;
        }
        for (got, &exact) in got.iter().zip(exact) {
            errors += (got - exact).powi(2);
            roundings += (round(dtype, exact) - exact).powi(2);
            answers += exact.powi(2);
        }
    }
    let [error, rounding, answer] = [errors, roundings, answers].map(f64::sqrt);
    // An answer that the dtype happens to hold exactly must not make the floor zero.
    let floor = rounding.max(TYPICAL_FLOOR * epsilon(dtype) * answer);
    ratio(error, if unit == Unit::Floors { floor } else { answer })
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

fn lse_fault(got: &Results, exact: &Results, terms: &Results, is_strict: bool) -> Option<String> {
    if got.lse.shape() != exact.lse.shape() {
        return Some(format!(
            "lse has the shape {:?}, not {:?}",
            got.lse.shape(),
            exact.lse.shape()
        ));
    }
    let rows = got.lse.indexed_iter().zip(&exact.lse).zip(&terms.lse);
    rows.into_iter().find_map(|(((index, &got), &exact), &terms)| {
        let size = if is_strict { terms.min(exact.abs().max(1.0)) } else { terms };
        let agrees = got == exact
            || (got - exact).abs() <= FP32_LIMIT * size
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
