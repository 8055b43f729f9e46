//! Inputs with the traits of a trained model's activations, which random numbers lack.

use ndarray::{Axis, s};

use crate::DType::BF16;
use crate::conformance::Kind::Realistic;
use crate::conformance::Quantity::{Dk, Dq, Dv};
use crate::conformance::{Case, Inputs, Random, Shape};

pub(super) fn cases() -> Vec<Case> {
    let shape = Shape::new(192, 192, 64).causal();
    vec![
        Case::new("shared-offsets", "errors that offsets in both k and v multiply", shape)
            .inputs(Realistic, add_offsets),
        Case::new("attention-sink", "cancellation where the first key takes most weight", shape)
            .inputs(Realistic, |x| {
                add_offsets(x);
                add_sink(x);
            }),
        Case::new("peaked-rows", "cancellation where each row has one dominant key", shape).inputs(
            Realistic,
            |x| {
                attend_to_previous_token(x);
                add_offsets(x);
            },
        ),
        Case::new(
            "opposite-keys",
            "an error beyond its terms where no one offset cancels from dq",
            Shape::new(128, 128, 64),
        )
        .inputs(Realistic, repeat_with_opposite_offsets)
        .per_element(&[Dq]),
        Case::new(
            "equal-queries",
            "an error beyond its terms where dk and dv cancel",
            Shape::new(128, 128, 64),
        )
        .dtypes(&[BF16])
        .inputs(Realistic, |x| cancel_over_like_queries(x, 0.02))
        .per_element(&[Dk, Dv]),
    ]
}

/// The second half of the tokens repeats the first, with 3% of noise. The keys of one half gain 64
/// and those of the other lose it, in a channel that the queries ignore.
fn repeat_with_opposite_offsets(x: &mut Inputs) {
    for tensor in [&mut x.k, &mut x.v] {
        let (first, mut second) = tensor.view_mut().split_at(Axis(1), 64);
        second.zip_mut_with(&first, |noise, original| *noise = original + 0.03 * *noise);
    }
    x.q.slice_mut(s![.., .., .., 0]).fill(0.0);
    x.k.slice_mut(s![.., ..64, .., 0]).mapv_inplace(|element| element + 64.0);
    x.k.slice_mut(s![.., 64.., .., 0]).mapv_inplace(|element| element - 64.0);
}

/// All queries are the first one with a little noise, and dO sums to zero over them.
pub(super) fn cancel_over_like_queries(x: &mut Inputs, noise: f64) {
    let first = x.q.slice(s![.., ..1, .., ..]).to_owned();
    x.q = &x.q * noise + first;
    let means = x.dout.sum_axis(Axis(1)).insert_axis(Axis(1)) / x.dout.dim().1 as f64;
    x.dout -= &means;
}

/// Gives each channel of the keys and values a mean, and a few channels a far larger one.
fn add_offsets(x: &mut Inputs) {
    let mut random = Random::new(1);
    for (tensor, outliers) in [(&mut x.k, 12.0), (&mut x.v, 4.0)] {
        let mut means = random.normals(tensor.dim().3) * 2.0;
        means.slice_mut(s![5..;16]).mapv_inplace(|mean| mean * outliers);
        *tensor += &means;
    }
}

/// Raises the first key's score by 8 in every row. As in real sinks, its value is small.
fn add_sink(x: &mut Inputs) {
    x.q.slice_mut(s![.., .., .., 0]).fill(4.0);
    x.k.slice_mut(s![.., 0, .., 0]).mapv_inplace(|element| element + 16.0);
    x.v.slice_mut(s![.., 0, .., ..]).mapv_inplace(|element| element / 16.0);
}

/// Points each query at the key before it, whose score becomes about 12.
fn attend_to_previous_token(x: &mut Inputs) {
    x.q /= 4.0;
    x.q.slice_mut(s![.., 1.., .., ..]).scaled_add(1.5, &x.k.slice(s![.., ..-1, .., ..]));
}
