//! The known ways of losing accuracy, where an option changes their remedy.

use ndarray::{Axis, arr1, s};

use super::normals;
use crate::DType::{BF16, F16};
use crate::conformance::Kind::{Extreme, Realistic};
use crate::conformance::{Case, Inputs, Quantity, Shape};

pub(super) fn cases() -> Vec<Case> {
    let (long, square) = (Shape::new(64, 192, 64), Shape::new(96, 96, 64));
    vec![
        Case::new("capped-key-offset", "a correction of dq that ignores the softcap's slope", long)
            .inputs(Realistic, offset_keys)
            .options(|o| o.softcap = Some(20.0)),
        Case::new("capped-value-offset", "delta corrected after the softcap's slope", long)
            .inputs(Realistic, |x| x.v += 32.0)
            .options(|o| o.softcap = Some(2.0)),
        // Every logit is near 250, where the slope is 2e-7. A large dO keeps dq and dk within fp16.
        Case::new("saturated-softcap", "a slope of the softcap taken as 1 - tanh²", long)
            .inputs(Extreme, |x| {
                x.q.slice_mut(s![.., .., .., 0]).fill(40.0);
                x.k.slice_mut(s![.., .., .., 0]).fill(50.0);
                x.v *= 64.0;
                x.dout *= 1024.0;
            })
            .options(|o| o.softcap = Some(30.0)),
        // The first head shows a correction that aims at zero, and the second one that is missing.
        Case::new("sink-key-offset", "a correction of dq that ignores the sink", long.heads(2, 1))
            .inputs(Realistic, offset_keys)
            .options(|o| o.sinks = Some(arr1(&[5.0, -1.0]))),
        Case::new(
            "capped-sink",
            "a capped correction of dq that ignores the sink",
            Shape::new(400, 2, 32),
        )
        .dtypes(&[BF16])
        .options(|o| {
            (o.softcap, o.dropout) = (Some(5.0), Some((0.5, 1)));
            o.sinks = Some(arr1(&[8.0]));
        })
        .per_element(&Quantity::ALL),
        Case::new("sink-value-offset", "a sink left out of delta's correction", long.heads(2, 1))
            .inputs(Realistic, |x| x.v += 32.0)
            .options(|o| o.sinks = Some(arr1(&[5.0, -1.0]))),
        Case::new(
            "dlse-key-offset",
            "a correction of dq that ignores the gradient of the LSE",
            long.heads(2, 1),
        )
        .inputs(Realistic, offset_keys)
        .options(|o| o.dlse = Some(normals((1, 2, 64)) * arr1(&[1.0, 0.01]).insert_axis(Axis(1)))),
        Case::new("dropout-key-offset", "a mean key taken from the dropped weights", long)
            .inputs(Realistic, offset_keys)
            .options(|o| o.dropout = Some((0.5, 1))),
        Case::new("bias-value-offset", "the gradient of a bias from an uncorrected delta", long)
            .inputs(Realistic, |x| x.v += 32.0)
            .options(|o| o.bias = Some(normals((1, 1, 64, 192)))),
        Case::new("tiny-dropout", "subnormal dO or dS taken for zero under dropout", square)
            .dtypes(&[F16])
            .inputs(Extreme, |x| {
                x.dout /= 65_536.0;
                x.v *= 64.0;
            })
            .options(|o| o.dropout = Some((0.25, 2))),
        // Early rows have weights near 1, which become 10.
        Case::new("heavy-dropout", "kept weights that overflow fp16", square.heads(2, 2).causal())
            .dtypes(&[F16])
            .inputs(Extreme, |x| x.q *= 4.0)
            .options(|o| o.dropout = Some((0.9, 3))),
        Case::new("dlse-alone", "a scale for dS that is taken from dO alone", square.heads(2, 2))
            .dtypes(&[F16])
            .inputs(Extreme, |x| {
                x.dout /= 4096.0;
                x.dout.slice_mut(s![.., .., 0, ..]).fill(0.0);
            })
            .options(|o| o.dlse = Some(normals((1, 2, 96)) * 1024.0)),
        // Every score is -288 or so, and exp of its distance to the sink overflows fp32.
        Case::new("dominant-sink", "a sink that is left out of the maximum", square.heads(2, 2))
            .dtypes(&[BF16])
            .inputs(Extreme, |x| {
                x.q.slice_mut(s![.., .., .., 0]).fill(48.0);
                x.k.slice_mut(s![.., .., .., 0]).fill(-48.0);
            })
            .options(|o| o.sinks = Some(arr1(&[0.0, -285.0])))
            .per_element(&Quantity::ALL),
    ]
}

/// Queries whose elements sum to zero keep the offset out of the scores, and so keep each row in
/// the range where the option matters.
pub(super) fn offset_keys(x: &mut Inputs) {
    let means = x.q.sum_axis(Axis(3)).insert_axis(Axis(3)) / x.q.dim().3 as f64;
    x.q -= &means;
    x.k += 64.0;
}
