//! The parts of a result that are judged one by one: each head of each sequence.

use ndarray::{ArrayView4, s};

use crate::conformance::terms::{Terms, Weights};
use crate::conformance::{Call, Quantity};
use crate::reference::{Head, Matrix};

/// A floor is an average, which a smaller head can miss by chance.
const ELEMENTS_FOR_FLOORS: usize = 4096;
/// A whole row of a result shares the rounding of a weight, so a few weights can miss it too.
const WEIGHTS_FOR_FLOORS: f64 = 16.0;

pub(super) struct Part {
    pub matrix: Matrix,
    /// Whether it is too small for an average, or cancels.
    pub is_small: bool,
    /// Whether it is small only in the number of its weights, so that its average may still pass.
    pub may_average: bool,
}

/// The parts of `quantity`. Rows that no sequence uses may be left out.
pub(super) fn of(
    quantity: Quantity,
    call: &Call,
    exact: ArrayView4<f64>,
    terms: &Terms,
) -> Vec<Part> {
    match quantity {
        Quantity::Out | Quantity::Dq => of_rows(quantity, call, terms, 1, Head::query_rows),
        Quantity::Dk | Quantity::Dv => {
            of_rows(quantity, call, terms, call.shape.heads / call.shape.kv_heads, Head::key_rows)
        }
        Quantity::Dbias => {
            let (sequences, heads, _, keys) = exact.dim();
            let matrices = ndarray::indices((sequences, heads)).into_iter();
            let part = |(sequence, head)| {
                let matrix = s![sequence, head, .., ..];
                // Summed over the keys, the gradient cancels.
                let is_small = keys == 1 || nonzero(exact.slice(matrix)) < ELEMENTS_FOR_FLOORS;
                Part { matrix, is_small, may_average: false }
            };
            matrices.map(part).collect()
        }
        Quantity::Dsinks => {
            let part = |matrix| Part { matrix, is_small: true, may_average: false };
            (0..exact.dim().2).map(|head| part(s![0, .., head, ..])).collect()
        }
    }
}

/// `group` neighbouring query heads share one head of the result.
fn of_rows(
    quantity: Quantity,
    call: &Call,
    terms: &Terms,
    group: usize,
    rows: fn(&Head) -> Matrix,
) -> Vec<Part> {
    let Some(sums) = quantity.of(&terms.sums) else { return Vec::new() };
    let is_narrow = call.inputs.q.dim().3 == 1 || call.inputs.v.dim().3 == 1;
    let part = |matrix, weights: Weights, queries: usize| {
        let is_large =
            !is_narrow && queries > 1 && nonzero(sums.slice(matrix)) >= ELEMENTS_FOR_FLOORS;
        let has_few_weights = weights.effective_count() < WEIGHTS_FOR_FLOORS;
        let may_average = is_large && has_few_weights;
        Part { matrix, is_small: !is_large || has_few_weights, may_average }
    };
    let of_sequence = |group: &[(Head, Weights)]| {
        let (first, _) = &group[0];
        part(rows(first), group.iter().map(|&(_, weights)| weights).sum(), first.queries.len())
    };
    let mut parts: Vec<_> = terms.heads.chunks(group).map(of_sequence).collect();

    // Packed sequences that are too small alone may be large enough together.
    if call.options.packed.is_some() {
        let whole = |index| {
            let heads = terms.heads.iter().filter(|(head, _)| head.index / group == index);
            part(s![0, .., index, ..], heads.map(|&(_, weights)| weights).sum(), call.shape.queries)
        };
        parts.extend((0..sums.dim().2).map(whole).filter(|whole| !whole.is_small));
    }
    parts
}

pub(super) fn nonzero<'a>(elements: impl IntoIterator<Item = &'a f64>) -> usize {
    elements.into_iter().filter(|&&x| x != 0.0).count()
}
