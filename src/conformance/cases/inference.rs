//! The forward pass through a cache, in parts, and on fp8 inputs.

use ndarray::arr1;

use crate::DType::{F8E4M3, F8E4M3Fnuz, F16};
use crate::conformance::{Cache, Case, FLOAT_DTYPES, FP8_DTYPES, Kind, Shape, Slots};

pub(super) fn cases() -> Vec<Case> {
    let cached = [
        Case::new(
            "decode",
            "a token appended to the wrong slot, or an unused slot that is read",
            Shape::new(1, 600, 128).batch(3).heads(16, 2),
        )
        .options(|o| o.used_keys = Some(vec![600, 1, 97]))
        .through(Cache {
            slots: Slots::Indexed,
            left_padding: 21,
            appended: Some(1),
            rotary: Some((64, true)),
            ..Cache::default()
        }),
        Case::new(
            "paged-splits",
            "a wrong page, or a split that loses a key or counts a sink twice",
            Shape::new(3, 400, 64).batch(2).heads(6, 2).causal(),
        )
        .options(|o| {
            (o.used_keys, o.window) = (Some(vec![400, 70]), [Some(250), None]);
            (o.softcap, o.alibi) =
                (Some(3.0), Some(arr1(&[0.05, 0.0, 0.01, 0.02, 0.03, 0.04]).into_dyn()));
            o.sinks = Some(arr1(&[4.0, 0.0, 1.0, 2.0, 3.0, f64::NEG_INFINITY]));
        })
        .through(Cache {
            slots: Slots::Paged(48),
            appended: Some(3),
            rotary: Some((12, false)),
            splits: Some(5),
            ..Cache::default()
        }),
        Case::new(
            "chunked-prefill",
            "a row of a group that gets the wrong head, position or sequence",
            Shape::new(90, 330, 64).heads(3, 1).causal(),
        )
        .options(|o| o.pack(&[(1, 100), (70, 130), (0, 9), (2, 0), (14, 80)]))
        .through(Cache { slots: Slots::Paged(16), ..Cache::default() }),
        Case::new(
            "fp8-cache",
            "a scale of the wrong head, or a fault in rounding to fp8",
            Shape::new(2, 130, 128).batch(2).heads(4, 2).causal(),
        )
        .options(|o| o.used_keys = Some(vec![130, 45]))
        .through(Cache {
            fp8: Some(F8E4M3),
            slots: Slots::Paged(32),
            appended: Some(40),
            ..Cache::default()
        }),
        Case::new(
            "fnuz-cache",
            "one encoding of fp8 taken for the other",
            Shape::new(1, 90, 192).heads(4, 1),
        )
        .value_dim(136)
        .options(|o| o.used_keys = Some(vec![90]))
        .through(Cache {
            fp8: Some(F8E4M3Fnuz),
            appended: Some(50),
            splits: Some(2),
            ..Cache::default()
        }),
    ];
    let others = [
        Case::new(
            "merged-parts",
            "a part of the keys that is merged with the wrong weight",
            Shape::new(40, 200, 64).batch(2).heads(2, 1),
        )
        .dtypes(&FLOAT_DTYPES)
        .in_parts(3),
        Case::new(
            "small-fp8-values",
            "subnormal fp8 taken for zero",
            Shape::new(16, 60, 64).heads(4, 1),
        )
        .dtypes(&[F16])
        .inputs(Kind::Extreme, |x| x.v = x.v.abs() / 4096.0)
        .through(Cache { fp8: Some(F8E4M3), ..Cache::default() }),
        Case::new(
            "fp8-forward",
            "a fault in the fp8 matrix products, or in their scales",
            Shape::new(150, 300, 128).heads(4, 2).causal(),
        )
        .dtypes(&FP8_DTYPES)
        .options(|o| o.sinks = Some(arr1(&[2.0, f64::NEG_INFINITY, 5.0, 0.0]))),
    ];
    cached.map(|case| case.dtypes(&FLOAT_DTYPES)).into_iter().chain(others).collect()
}
