//! The forward pass over a latent cache, whole or by lists of slots.

use ndarray::Array1;

use crate::DType::{BF16, F8E4M3};
use crate::conformance::{Cache, Case, FLOAT_DTYPES, Shape, Slots};

pub(super) fn cases() -> Vec<Case> {
    let latent = Cache { is_latent: true, slots: Slots::Paged(64), ..Cache::default() };
    let cases = [
        Case::new(
            "latent",
            "values that are not the start of their keys",
            Shape::new(2, 150, 576).batch(2).heads(16, 1).causal(),
        )
        .options(|o| o.used_keys = Some(vec![150, 33]))
        .through(Cache { splits: Some(2), ..latent })
        .dtypes(&FLOAT_DTYPES),
        Case::new(
            "latent-fp8",
            "a scale of the wrong token, or of the wrong part of one",
            Shape::new(2, 100, 576).heads(72, 1).causal(),
        )
        .through(Cache { fp8: Some(F8E4M3), ..latent })
        .dtypes(&[BF16]),
        Case::new(
            "top-k",
            "a slot that is read though its list does not name it",
            Shape::new(1, 90, 576).batch(3).heads(40, 1),
        )
        .options(|o| {
            o.used_keys = Some(vec![90, 0, 7]);
            o.sinks = Some(Array1::linspace(-2.0, 5.0, 40));
        })
        .through(Cache { slots: Slots::Listed(7), ..latent })
        .dtypes(&FLOAT_DTYPES),
        Case::new(
            "top-k-fp8",
            "a split of a list that holds only gaps",
            Shape::new(1, 70, 576).batch(2).heads(16, 1),
        )
        .through(Cache { fp8: Some(F8E4M3), slots: Slots::Listed(64), splits: Some(4), ..latent })
        .dtypes(&[BF16]),
    ];
    cases.map(|case| case.value_dim(512)).into()
}
