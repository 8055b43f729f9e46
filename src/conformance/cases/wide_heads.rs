//! Heads so wide that a team of waves shares each row, and the tensors take turns in LDS.

use ndarray::arr1;

use super::variants::everything;
use crate::DType::{BF16, F8E4M3, F16};
use crate::conformance::Kind::{Extreme, Realistic};
use crate::conformance::{Cache, Case, FLOAT_DTYPES, FP8_DTYPES, Quantity, Shape, Slots};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("head-dim-512", "a fault in the widest heads", Shape::new(70, 100, 512).causal())
            .dtypes(&FLOAT_DTYPES),
        Case::new(
            "head-dim-384",
            "a member of a team that has no columns, or a wrong head in a group",
            Shape::new(40, 70, 384).heads(2, 1),
        )
        .in_smallest_bands(),
        Case::new(
            "wide-offsets",
            "a correction that covers only one member's columns",
            Shape::new(40, 100, 512),
        )
        .inputs(Realistic, |x| {
            x.k += 16.0;
            x.v += 8.0;
        }),
        // One key takes all the weight, and a score's last bit is worth more than 1.
        Case::new(
            "wide-huge-scores",
            "a score whose parts the two passes add in different orders",
            Shape::new(40, 40, 512),
        )
        .dtypes(&[BF16])
        .inputs(Extreme, |x| {
            x.q *= 4096.0;
            x.k *= 4096.0;
        })
        .per_element(&Quantity::ALL),
        Case::new(
            "wide-everything",
            "an option that every member of a team applies, where one should",
            Shape::new(40, 70, 320).heads(2, 1).causal(),
        )
        .value_dim(448)
        .dtypes(&FLOAT_DTYPES)
        .options(|o| everything(o, [1, 1, 40, 70], [1, 2, 40])),
        Case::new(
            "wide-decode",
            "a fault in a cache of the widest heads",
            Shape::new(2, 130, 512).batch(2).heads(8, 1).causal(),
        )
        .dtypes(&FLOAT_DTYPES)
        .options(|o| o.used_keys = Some(vec![130, 20]))
        .through(Cache {
            slots: Slots::Paged(16),
            appended: Some(2),
            splits: Some(2),
            ..Cache::default()
        }),
        Case::new(
            "wide-fp8-cache",
            "a fault in widening the widest heads",
            Shape::new(1, 70, 400).heads(16, 2),
        )
        .dtypes(&[F16])
        .through(Cache { fp8: Some(F8E4M3), ..Cache::default() }),
        Case::new(
            "wide-fp8-forward",
            "a fault in the fp8 products of the widest heads",
            Shape::new(70, 140, 512).causal(),
        )
        .dtypes(&FP8_DTYPES)
        .options(|o| o.sinks = Some(arr1(&[2.0]))),
    ]
}
