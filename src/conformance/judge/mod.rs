//! The accuracy contract: its limits, and how results are measured against them.

use ndarray::{ArrayRef, ArrayView2, Axis, Dimension, s};

use super::precision::{epsilon, smallest_step};
use super::terms::absolute_terms;
use super::{Call, Measurement, Quantity, Results, Shape, Unit, Verdict, round};
use crate::{DType, Result};

/// How far `<got, exact> / <exact, exact>` may be from 1, for random inputs.
pub const BIAS_LIMIT: f64 = 5e-4;
/// The bias of a smaller tensor is too noisy to limit.
pub const ELEMENTS_FOR_BIAS: usize = 65_536;
/// A floor is an average, which a smaller head can miss by chance.
const ELEMENTS_FOR_FLOORS: usize = 4096;
/// The relative L2 error of rounding many numbers once, in epsilons: 0.17% in bf16.
const TYPICAL_FLOOR: f64 = 0.2125;
/// A weight, the sum of the weights and the result may each be rounded, by half an epsilon.
const EPSILONS_PER_ELEMENT: f64 = 2.0;
/// The relative error of anything in fp32, the LSE included.
const FP32_LIMIT: f64 = 1e-5;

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
    pub fn floors(self) -> f64 {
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
    /// The results that are too small for an average, or that cancel.
    pub per_element: Vec<Quantity>,
}

impl Limits {
    /// By heads wherever they are large enough, and else per element.
    pub fn for_shape(kind: Kind, shape: Shape) -> Self {
        let Shape { queries, keys, head_dim, .. } = shape;
        let live_queries = (0..queries).filter(|&query| shape.keys_seen_by(query) > 0).count();
        let degenerate = live_queries == 1 || keys == 1 || head_dim == 1;
        let is_small = |quantity: &Quantity| {
            let rows =
                if matches!(quantity, Quantity::Dk | Quantity::Dv) { keys } else { live_queries };
            degenerate || rows * head_dim < ELEMENTS_FOR_FLOORS
        };
        Self { kind, per_element: Quantity::ALL.into_iter().filter(is_small).collect() }
    }

    /// Compares the results of `call` with float64 attention.
    pub fn judge(&self, call: &Call, got: &Results) -> Result<Verdict> {
        let dtype = call.inputs.dtype;
        let exact = call.exact()?;
        let terms = absolute_terms(call, FP32_LIMIT / element_tolerance(dtype))?;
        let measurements = Quantity::ALL.map(|quantity| {
            let [got, exact, terms] = [got, &exact, &terms].map(|results| quantity.of(results));
            let (unit, limit) = self.limit(quantity, dtype);
            let errors = heads(got).zip(heads(exact)).zip(heads(terms));
            let errors =
                errors.map(|((got, exact), terms)| head_error(dtype, unit, got, exact, terms));
            let bias = (got * exact).sum() / exact.pow2().sum() - 1.0;
            let bias = (unit != Unit::Epsilons && bias.is_finite()).then_some(bias);
            Measurement { quantity, unit, error: worst(errors), limit, bias }
        });

        let faults = measurements.iter().flat_map(|measurement| {
            let elements = measurement.quantity.of(got).len();
            let bias_is_limited = self.kind == Kind::Random && elements >= ELEMENTS_FOR_BIAS;
            [error_fault(measurement, got), bias_fault(measurement).filter(|_| bias_is_limited)]
        });
        let others =
            [lse_fault(got, &exact, &terms), empty_row_fault(call.shape, got), stray_fault(got)];
        let faults = faults.chain(others).flatten().collect();
        Ok(Verdict { dtype, measurements, faults })
    }

    fn limit(&self, quantity: Quantity, dtype: DType) -> (Unit, f64) {
        if self.per_element.contains(&quantity) {
            (Unit::Epsilons, element_tolerance(dtype) / epsilon(dtype))
        } else if dtype == DType::F32 {
            (Unit::Relative, FP32_LIMIT)
        } else {
            (Unit::Floors, self.kind.floors())
        }
    }
}

/// The error that an element may have, as a share of the sum of its absolute terms.
fn element_tolerance(dtype: DType) -> f64 {
    if dtype == DType::F32 { FP32_LIMIT } else { EPSILONS_PER_ELEMENT * epsilon(dtype) }
}

fn head_error(
    dtype: DType,
    unit: Unit,
    got: ArrayView2<f64>,
    exact: ArrayView2<f64>,
    terms: ArrayView2<f64>,
) -> f64 {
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

fn error_fault(measurement: &Measurement, got: &Results) -> Option<String> {
    let &Measurement { quantity, unit, error, limit, .. } = measurement;
    let name = quantity.name();
    (error > limit).then(|| match quantity.of(got).iter().find(|x| !x.is_finite()) {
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
    let rows = got.lse.indexed_iter().zip(&exact.lse).zip(&terms.lse);
    rows.into_iter().find_map(|(((index, &got), &exact), &terms)| {
        let agrees = got == exact
            || (got - exact).abs() <= FP32_LIMIT * terms
            || got.is_nan() && exact.is_nan();
        (!agrees).then(|| format!("lse is {got:e} at {index:?}, not {exact:e}"))
    })
}

fn empty_row_fault(shape: Shape, got: &Results) -> Option<String> {
    let empty = (0..shape.queries).take_while(|&query| shape.keys_seen_by(query) == 0).count();
    let is_not_zero = |quantity: &Quantity| {
        quantity.of(got).slice(s![.., ..empty, .., ..]).iter().any(|&x| x != 0.0)
    };
    let quantity = [Quantity::Out, Quantity::Dq].into_iter().find(is_not_zero)?;
    Some(format!("{} is not zero for a query that sees no key", quantity.name()))
}

fn stray_fault(got: &Results) -> Option<String> {
    (got.strays > 0).then(|| format!("{} elements were written outside the results", got.strays))
}

fn heads(tensor: &ndarray::Array4<f64>) -> impl Iterator<Item = ArrayView2<'_, f64>> {
    tensor.outer_iter().flat_map(|sequence| {
        (0..sequence.len_of(Axis(1))).map(move |head| sequence.index_axis_move(Axis(1), head))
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
