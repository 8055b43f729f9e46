//! The one rule that says how each head of each sequence is judged. It never looks at the results
//! under test.
//!
//! A head that is large enough for an average is judged by its average. Every other head is judged
//! per element. Those are also pooled, and if the pool is large enough, its average is judged too.

use ndarray::{ArrayView4, s};

use crate::conformance::terms::{HeadWeights, Terms};
use crate::conformance::weights::Weights;
use crate::conformance::{Call, Quantity};
use crate::reference::{Head, Matrix};

/// A floor is an average, which fewer elements can miss by chance.
pub const ELEMENTS_FOR_FLOORS: usize = 4096;
/// A whole row of a result shares the rounding of a weight, so a few weights can miss it too.
const WEIGHTS_FOR_FLOORS: f64 = 16.0;

/// The heads of one result. Rows that no sequence uses are left out.
pub(super) struct Parts {
    pub per_element: Vec<Matrix>,
    /// Each is one large head, or the pool of the small ones.
    pub averaged: Vec<Vec<Matrix>>,
}

impl Parts {
    /// `cancels` says that the inputs were made so that this result cancels. For `is_strict`, see
    /// [`Limits::is_strict`](super::Limits::is_strict).
    pub fn of(
        quantity: Quantity,
        call: &Call,
        exact: ArrayView4<f64>,
        terms: &Terms,
        cancels: bool,
        is_strict: bool,
    ) -> Self {
        let heads = heads_of(quantity, call, exact, terms);
        let matrices = |heads: &[Part]| heads.iter().map(|head| head.matrix).collect::<Vec<_>>();
        if is_strict && !cancels {
            let mut parts = Self::of(quantity, call, exact, terms, false, false);
            // A head of dbias may be a single element, so its heads count together.
            let together = if quantity == Quantity::Dbias { heads.len().max(1) } else { 1 };
            parts.averaged.extend(heads.chunks(together).map(matrices));
            return parts;
        }
        if cancels || always_cancels(quantity, call, exact) {
            return Self { per_element: matrices(&heads), averaged: Vec::new() };
        }
        let (large, small): (Vec<_>, Vec<_>) =
            heads.into_iter().partition(|&head| is_large_enough(&[head]));
        let pool = is_large_enough(&small).then_some(small.as_slice());
        let averaged = large.chunks(1).chain(pool).map(matrices).collect();
        Self { per_element: matrices(&small), averaged }
    }
}

#[derive(Clone, Copy)]
struct Part {
    matrix: Matrix,
    /// Those that are not zero.
    elements: usize,
    /// Those that are rounded on the way to this result, if any are.
    weights: Option<Weights>,
}

fn is_large_enough(parts: &[Part]) -> bool {
    let elements: usize = parts.iter().map(|part| part.elements).sum();
    let weights: Option<Weights> = parts.iter().map(|part| part.weights).sum();
    let has_few_weights = weights.is_some_and(|x| x.effective_count() < WEIGHTS_FOR_FLOORS);
    elements >= ELEMENTS_FOR_FLOORS && !has_few_weights
}

/// Whether the result can be far smaller than its terms, however random the inputs are.
fn always_cancels(quantity: Quantity, call: &Call, exact: ArrayView4<f64>) -> bool {
    match quantity {
        Quantity::Dsinks => true,
        // A row of dS sums to zero.
        Quantity::Dbias => exact.dim().3 == 1,
        _ => call.inputs.q.dim().3 == 1 || call.inputs.v.dim().3 == 1,
    }
}

fn heads_of(quantity: Quantity, call: &Call, exact: ArrayView4<f64>, terms: &Terms) -> Vec<Part> {
    let Some(sums) = quantity.of(&terms.sums) else { return Vec::new() };
    // `group` neighbouring query heads share one head of the result.
    let of_rows = |group, rows: fn(&Head) -> Matrix, weights: fn(&HeadWeights) -> Weights| {
        let part = |heads: &[HeadWeights]| {
            let matrix = rows(&heads[0].head);
            let weights = Some(heads.iter().map(weights).sum());
            Part { matrix, elements: nonzero(sums.slice(matrix)), weights }
        };
        terms.heads.chunks(group).map(part).collect()
    };
    let in_fp32 = |matrix| Part { matrix, elements: nonzero(exact.slice(matrix)), weights: None };
    let group = call.shape.heads / call.shape.kv_heads;
    match quantity {
        Quantity::Out => of_rows(1, Head::query_rows, |head| head.p),
        Quantity::Dq => of_rows(1, Head::query_rows, |head| head.ds),
        Quantity::Dk => of_rows(group, Head::key_rows, |head| head.ds),
        Quantity::Dv => of_rows(group, Head::key_rows, |head| head.p),
        Quantity::Dbias => {
            let matrices = ndarray::indices((exact.dim().0, exact.dim().1)).into_iter();
            matrices.map(|(sequence, head)| in_fp32(s![sequence, head, .., ..])).collect()
        }
        Quantity::Dsinks => vec![in_fp32(s![0, 0, .., ..])],
    }
}

pub(super) fn nonzero<'a>(elements: impl IntoIterator<Item = &'a f64>) -> usize {
    elements.into_iter().filter(|&&x| x != 0.0).count()
}
