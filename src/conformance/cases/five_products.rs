//! Inputs that need the remedies of the five-product backward pass, or several of its bands.

use ndarray::{arr1, s};

use super::activations::cancel_over_like_queries;
use super::normals;
use crate::DType::{BF16, F16};
use crate::conformance::Kind::Realistic;
use crate::conformance::Quantity::{Dk, Dv};
use crate::conformance::{Case, Inputs, Shape};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new(
            "late-peak",
            "a precise output that is divided by the unrounded weights",
            Shape::new(128, 256, 64),
        )
        .dtypes(&[BF16])
        .inputs(Realistic, add_late_peak),
        Case::new(
            "spread-rows",
            "a reference key of so few keys that it magnifies the error of delta",
            Shape::new(64, 512, 64),
        )
        .dtypes(&[F16])
        .inputs(Realistic, |x| {
            x.q /= 4.0;
            x.v += 32.0;
        }),
        Case::new(
            "first-key",
            "the rounding of dS in the dk of an attention sink",
            Shape::new(64, 512, 64),
        )
        .dtypes(&[BF16])
        .inputs(Realistic, |x| {
            cancel_over_like_queries(x, 0.05);
            x.q.slice_mut(s![.., .., .., 0]).fill(4.0);
            x.k.slice_mut(s![.., .., .., 0]).fill(0.0);
            x.k.slice_mut(s![.., 0, .., ..]).fill(0.0);
            x.k.slice_mut(s![.., 0, .., 0]).fill(15.0);
        })
        .per_element(&[Dk, Dv])
        .averaged_with_five_products(Dk),
        Case::new(
            "cut-steps",
            "the rounding of dS along the edge of the mask",
            Shape::new(14, 256, 64),
        )
        .dtypes(&[BF16])
        .inputs(Realistic, |x| cancel_over_like_queries(x, 0.02))
        .per_element(&[Dk, Dv])
        .averaged_with_five_products(Dk),
        Case::new(
            "sink-alone",
            "a row without keys that is taken for one with a saturated first key",
            Shape::new(16, 2, 128).heads(3, 1).causal(),
        )
        .dtypes(&[BF16])
        .options(|o| {
            o.sinks = Some(arr1(&[-3.924_165_2, 4.032_919, -2.214_284_7]));
            o.dlse = Some(normals([1, 3, 16]));
        }),
        Case::new(
            "bands",
            "a sum that is lost between bands",
            Shape::new(270, 290, 32).batch(2).heads(2, 1).causal(),
        )
        .in_smallest_bands(),
        Case::new(
            "folded-strips",
            "two strips of dS that overlap on their shelf",
            Shape::new(250, 275, 32).heads(2, 2).causal(),
        ),
        Case::new(
            "packed-bands",
            "a band that misplaces a sequence or a window",
            Shape::new(400, 420, 32).heads(2, 2),
        )
        .options(|o| {
            o.pack(&[(90, 70), (5, 17), (305, 333)]);
            o.window = [Some(70), Some(9)];
        })
        .in_smallest_bands(),
    ]
}

/// Each query gives one late key most of its weight, but too little to move the softmax's reference.
/// So that weight is not a power of two, and its rounding matters.
pub(super) fn add_late_peak(x: &mut Inputs) {
    x.q = &x.q / 4.0 + 1.0;
    x.k /= 4.0;
    for (key, rise) in [(0, 0.625), (200, 1.2)] {
        x.k.slice_mut(s![.., key, .., ..]).mapv_inplace(|element| element + rise);
    }
}
