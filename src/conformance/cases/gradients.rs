//! Gradients at the ends of the dtype's range, as loss scaling produces them.

use ndarray::Axis;

use crate::DType::F16;
use crate::conformance::Kind::{Extreme, Random};
use crate::conformance::{Case, Inputs, Shape};

pub(super) fn cases() -> Vec<Case> {
    let square = Shape::new(128, 128, 64);
    let small = Shape::new(70, 70, 64);
    vec![
        // In fp16, dS is beyond the dtype's range although every result is within it.
        Case::new("huge-gradient", "an overflow on the way to a finite gradient", square).inputs(
            Extreme,
            |x| {
                x.dout *= 2f64.powi(if x.dtype == F16 { 13 } else { 100 });
                x.v *= 64.0;
                x.q /= 8.0;
                x.k /= 8.0;
            },
        ),
        // In fp16, nearly all of dO is subnormal.
        Case::new("tiny-gradient", "an underflow on the way to a gradient", square).inputs(
            Extreme,
            |x| {
                x.dout *= 2f64.powi(if x.dtype == F16 { -16 } else { -100 });
                x.v *= 64.0;
            },
        ),
        Case::new("uneven-heads", "one gradient scale for all heads", small.heads(3, 3))
            .inputs(Extreme, |x| scale_heads(x, &[4096.0, 1.0 / 4096.0, 0.0])),
        Case::new("uneven-group", "one gradient scale for a group of heads", small.heads(6, 2))
            .inputs(Extreme, |x| {
                let [large, small] = [4096.0, 1.0 / 4096.0];
                scale_heads(x, &[small, large, 1.0, small, 0.0, 4.0 * small]);
            }),
        Case::new(
            "non-finite-gradient",
            "an inf or NaN in dO that is lost, or that reaches another head",
            small.heads(4, 4),
        )
        .inputs(Random, |x| {
            x.dout[[0, 3, 0, 5]] = f64::INFINITY;
            x.dout[[0, 40, 1, 63]] = f64::NEG_INFINITY;
            x.dout[[0, 69, 3, 0]] = f64::NAN;
        }),
        Case::new(
            "nan-query",
            "a NaN in q that is lost, or that reaches another head",
            small.heads(2, 2),
        )
        .inputs(Random, |x| x.q[[0, 33, 0, 7]] = f64::NAN),
    ]
}

fn scale_heads(x: &mut Inputs, factors: &[f64]) {
    for (mut head, &factor) in x.dout.axis_iter_mut(Axis(2)).zip(factors) {
        head *= factor;
    }
}
