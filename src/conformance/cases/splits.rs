//! The paths of calls that would leave a GPU idle: split sums, and few queries without a cache.

use ndarray::{Array4, arr1, s};

use super::five_products::add_late_peak;
use super::variant_causes::offset_keys;
use super::{normals, random_mask};
use crate::DType::BF16;
use crate::conformance::Kind::{Random, Realistic};
use crate::conformance::{Case, FLOAT_DTYPES, Quantity, Shape};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new(
            "splits",
            "a split that loses a row or a head, or counts a sink twice",
            Shape::new(140, 200, 64).batch(2).heads(4, 2).causal(),
        )
        .dtypes(&FLOAT_DTYPES)
        .options(|o| {
            o.sinks = Some(arr1(&[4.0, 0.0, 2.0, f64::NEG_INFINITY]));
            (o.used_queries, o.dlse) = (Some(vec![140, 70]), Some(normals([2, 4, 140])));
        })
        .in_splits(3),
        Case::new(
            "split-offsets",
            "a correction of dq or of delta that covers only one split",
            Shape::new(64, 256, 64),
        )
        .inputs(Realistic, |x| {
            x.k += 16.0;
            x.v += 8.0;
            x.v.slice_mut(s![.., 128.., .., ..]).mapv_inplace(|x| x + 1.0);
        })
        .in_splits(4),
        Case::new(
            "split-capped-offset",
            "a capped correction of dq that no split applies",
            Shape::new(64, 256, 64),
        )
        .inputs(Realistic, offset_keys)
        .options(|o| o.softcap = Some(20.0))
        .in_splits(4),
        // The first key has nearly all the weight, and adds no terms. The second split has two light ones.
        Case::new(
            "split-capped-light-keys",
            "a capped correction of dq that is spread over one split's keys",
            Shape::new(400, 66, 32),
        )
        .dtypes(&[BF16])
        .inputs(Random, |x| {
            x.k.slice_mut(s![.., 0, .., ..]).fill(0.0);
            x.v.slice_mut(s![.., 0, .., ..]).fill(0.0);
        })
        .options(|o| {
            (o.softcap, o.dropout) = (Some(5.0), Some((0.5, 1)));
            o.bias = Some(Array4::from_shape_fn((1, 1, 1, 66), |(.., key)| match key {
                0 => 8.0,
                1..64 => f64::NEG_INFINITY,
                _ => 0.0,
            }));
        })
        .per_element(&Quantity::ALL)
        .in_splits(2),
        Case::new(
            "split-late-peak",
            "a residual that forgets how the splits rounded their weights",
            Shape::new(128, 256, 64),
        )
        .dtypes(&[BF16])
        .inputs(Realistic, |x| {
            add_late_peak(x);
            // The second split needs an early peak too, or the late one would move its reference.
            x.k.slice_mut(s![.., 128, .., ..]).mapv_inplace(|element| element + 0.625);
        })
        .in_splits(2),
        Case::new(
            "split-bands",
            "a split's sum that is lost between bands",
            Shape::new(270, 150, 32).batch(2).heads(2, 1),
        )
        .dtypes(&[BF16])
        .in_smallest_bands()
        .in_splits(2),
        Case::new(
            "split-dbias",
            "a sequence that no split adds to the gradient of a bias",
            Shape::new(49, 49, 32).batch(5).heads(2, 2),
        )
        .options(|o| o.bias = Some(normals([1, 2, 49, 49])))
        .in_splits(3),
        Case::new(
            "few-queries",
            "a row of a group that reads the bias or the mask of another",
            Shape::new(2, 200, 128).batch(2).heads(16, 2).causal(),
        )
        .dtypes(&FLOAT_DTYPES)
        .options(|o| {
            (o.bias, o.mask) = (Some(normals([1, 16, 2, 200])), Some(random_mask([2, 1, 1, 200])));
        })
        .forward_only()
        .in_splits(2),
        Case::new(
            "mixed-batch",
            "a sequence that both launches of a mixed batch take, or neither",
            Shape::new(150, 520, 64).heads(4, 1).causal(),
        )
        .dtypes(&FLOAT_DTYPES)
        .options(|o| {
            o.pack(&[(1, 200), (100, 130), (0, 9), (4, 70), (5, 20), (8, 20), (9, 20), (17, 40)]);
        })
        .forward_only()
        .in_splits(2),
        Case::new(
            "prefetched-bias",
            "a whole tile that gets the bias of another",
            Shape::new(200, 296, 64).heads(2, 1),
        )
        .options(|o| o.bias = Some(normals([1, 2, 200, 296]))),
        Case::new(
            "prefetched-mask",
            "a whole tile that gets the mask of another",
            Shape::new(200, 296, 128).heads(2, 1).causal(),
        )
        .options(|o| o.mask = Some(random_mask([1, 2, 200, 296]))),
    ]
}
