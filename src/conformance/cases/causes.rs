//! A case for each known way in which flash attention loses accuracy.

use ndarray::s;

use crate::DType::{BF16, F16};
use crate::conformance::Kind::{Extreme, Realistic};
use crate::conformance::Quantity::{self, Dk, Dq, Dv};
use crate::conformance::{Case, Inputs, Placement, Shape};

pub(super) fn cases() -> Vec<Case> {
    vec![
        // Every result has just enough elements for the limit on its bias.
        Case::new(
            "rounding-bias",
            "truncation where rounding to nearest belongs",
            Shape::new(128, 128, 64).heads(8, 8),
        ),
        Case::new("many-keys", "dq summed in 16 bits", Shape::new(64, 4096, 64)).dtypes(&[BF16]),
        Case::new(
            "wide-group",
            "dk and dv summed over a group of heads in 16 bits",
            Shape::new(64, 64, 64).heads(32, 1),
        )
        .dtypes(&[BF16]),
        Case::new("small-gradient", "subnormal dO or dS taken for zero", Shape::new(128, 512, 64))
            .dtypes(&[F16])
            .inputs(Extreme, |x| x.dout /= 1024.0),
        // The weights are near 1/18000, and fp16 is subnormal below 1/16384. dS is as far
        // below dP, so a scale from a loose bound on dP leaves it subnormal too.
        Case::new(
            "flat-softmax",
            "subnormal weights taken for zero in the backward pass",
            Shape::new(16, 18_000, 32),
        )
        .dtypes(&[F16])
        .inputs(Extreme, |x| {
            x.q /= 8.0;
            x.dout *= 128.0;
        }),
        // The row of dv of the first key would hide all the others in an L2 norm.
        Case::new(
            "long-tail",
            "subnormal weights taken for zero in either pass",
            Shape::new(64, 1024, 64),
        )
        .dtypes(&[F16])
        .inputs(Extreme, long_tail)
        .per_element(&[Dv]),
        Case::new("value-offset", "delta taken from the rounded output", Shape::new(128, 256, 64))
            .inputs(Realistic, |x| x.v += 32.0),
        Case::new(
            "key-offset",
            "rows of the rounded dS that do not sum to zero",
            Shape::new(128, 256, 64),
        )
        .inputs(Realistic, |x| x.k += 64.0),
        Case::new(
            "huge-inputs",
            "scores scaled before, or fused with, the subtraction of their maximum",
            Shape::new(4, 4, 64),
        )
        .dtypes(&[BF16])
        .inputs(Extreme, |x| {
            tie_scores(x, 133_120.0, 133_120.0);
            x.v.fill(133_120.0);
        })
        .per_element(&Quantity::ALL),
        // The scaled scores are 2^24, to which fp32 cannot add ln 2.
        Case::new("tied-huge-scores", "one log-sum-exp as the saved state", Shape::new(64, 2, 64))
            .dtypes(&[BF16])
            .inputs(Extreme, |x| tie_scores(x, 2048.0, 1024.0))
            .per_element(&[Dq, Dk]),
        // q·k is -2^126, which is below any stand-in that leaves room for arithmetic.
        Case::new("lowest-scores", "a finite stand-in for -inf", Shape::new(64, 64, 64).causal())
            .dtypes(&[BF16])
            .inputs(Extreme, |x| tie_scores(x, 2f64.powi(60), -2f64.powi(60)))
            .per_element(&[Dq, Dk]),
        // Beside real scores of -288, a padding key's score of 0 has an infinite weight.
        Case::new(
            "padding-keys",
            "padding keys left unmasked in the backward pass",
            Shape::new(70, 67, 64),
        )
        .inputs(Extreme, |x| tie_scores(x, 6.0, -6.0))
        .per_element(&[Dq, Dk]),
        Case::new(
            "nan-neighbours",
            "loads or stores past the end of a row or a tensor",
            Shape::new(109, 107, 40).heads(2, 1),
        )
        .placed([Placement::Padded; 4]),
        Case::new(
            "late-jump",
            "the output rescaled between parts of one product",
            Shape::new(128, 384, 64),
        )
        .inputs(Extreme, late_jump),
    ]
}

/// Makes all scores equal. With all keys alike, dq cancels to zero and dk has one distinct column.
fn tie_scores(x: &mut Inputs, query_element: f64, key_element: f64) {
    x.q.fill(query_element);
    x.k.fill(key_element);
}

/// The first key outweighs each other one by about 2^15, but its value is zero.
fn long_tail(x: &mut Inputs) {
    x.q /= 2.0;
    x.dout *= 64.0;
    x.q.slice_mut(s![.., .., .., 0]).fill(8.0);
    x.k.slice_mut(s![.., .., .., 0]).fill(0.0);
    x.k.slice_mut(s![.., 0, .., ..]).fill(0.0);
    x.k.slice_mut(s![.., 0, .., 0]).fill(10.5);
    x.v.slice_mut(s![.., 0, .., ..]).fill(0.0);
}

/// Each query has a late key of its own, so that a jump of 4 to 16 falls in every part of a tile.
fn late_jump(x: &mut Inputs) {
    for query in 0..x.q.dim().1 {
        let strength = 0.5 * (1 + query % 4) as f64;
        let mut own_key = x.k.slice_mut(s![.., 128 + 2 * query, .., ..]);
        own_key.scaled_add(strength, &x.q.slice(s![.., query, .., ..]));
    }
}
