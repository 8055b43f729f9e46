//! A long tail of keys behind an attention sink. Each is too light for the dtype, or for the sum
//! that it joins, but together they count.

use ndarray::{Array4, s};

use crate::DType::{F16, F32};
use crate::conformance::Kind::Extreme;
use crate::conformance::{Cache, Case, FP8_DTYPES, Inputs, Pattern, Shape};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new(
            "sink-tail",
            "weights that underflow far below the row's largest",
            Shape::new(64, 4096, 64),
        )
        .dtypes(&[F16])
        .inputs(Extreme, |x| {
            x.put_tail_behind_sink(19.0, 0.01);
            x.dout *= 256.0;
        }),
        Case::new(
            "gradient-tail",
            "a scale for dS that never grows again",
            Shape::new(64, 4096, 64),
        )
        .dtypes(&[F16])
        .inputs(Extreme, tail_behind_two_sinks),
        Case::new("fp32-tail", "a running sum that swallows small terms", Shape::new(2, 65_536, 8))
            .dtypes(&[F32])
            .inputs(Extreme, |x| x.put_tail_behind_sink(21.3, 1.0)),
        Case::new(
            "carried-sums",
            "a long sum that loses what it has set aside",
            Shape::new(16, 16_500, 24),
        )
        .inputs(Extreme, raise_later_scores),
        Case::new(
            "carried-gradients",
            "the same in dk and dv, over the heads of a group",
            Shape::new(2100, 48, 24).heads(4, 1),
        ),
        Case::new("cached-tail", "a tail that is lost in decoding", Shape::new(64, 4096, 64))
            .dtypes(&[F16, F32])
            .inputs(Extreme, |x| x.put_tail_behind_sink(19.0, 0.01))
            .through(Cache { splits: Some(1), ..Cache::default() }),
        Case::new(
            "sparse-gradient-tail",
            "a scale for dS that grows only at rows which the lists leave out",
            Shape::new(64, 8192, 64),
        )
        .dtypes(&[F16])
        .inputs(Extreme, tail_behind_two_sinks)
        .block_lists(|| Pattern { block_size: 64, visible: first_and_odd_squares(64, 8192) }),
        Case::new(
            "sparse-fp32-tail",
            "a sum that carries only at rows which the lists leave out",
            Shape::new(2, 65_536, 8),
        )
        .dtypes(&[F32])
        .inputs(Extreme, |x| x.put_tail_behind_sink(21.3, 1.0))
        .block_lists(|| Pattern { block_size: 64, visible: first_and_odd_squares(2, 65_536) }),
        Case::new("fp8-tail", "a tail that underflows fp8", Shape::new(64, 2048, 128))
            .dtypes(&FP8_DTYPES)
            .inputs(Extreme, |x| x.put_tail_behind_sink(14.0, 0.02)),
    ]
}

/// The sink's, and those that start at no multiple of 128.
fn first_and_odd_squares(queries: usize, keys: usize) -> Array4<bool> {
    Array4::from_shape_fn((1, 1, queries, keys), |(.., key)| key < 64 || key / 64 % 2 == 1)
}

impl Inputs {
    /// Raises the first key's logit `gap` above the others, and multiplies its value by
    /// `sink_value`. The other values get a common offset, so that their tail adds up.
    pub fn put_tail_behind_sink(&mut self, gap: f64, sink_value: f64) {
        let inverse_scale = (self.q.dim().3 as f64).sqrt();
        self.q /= 4.0;
        self.q.slice_mut(s![.., .., .., 0]).fill(1.0);
        self.k.slice_mut(s![.., .., .., 0]).fill(0.0);
        self.k.slice_mut(s![.., 0, .., 0]).fill(gap * inverse_scale);
        let offset = super::normals(self.v.dim().3) * 2.0;
        self.v.slice_mut(s![.., 0, .., ..]).mapv_inplace(|x| x * sink_value);
        self.v.slice_mut(s![.., 1.., .., ..]).scaled_add(1.0, &offset);
    }
}

/// The softmax's reference moves after the first carry, so the bulk must be rescaled.
fn raise_later_scores(x: &mut Inputs) {
    x.q.slice_mut(s![.., .., .., 0]).fill(1.0);
    x.k.slice_mut(s![.., 9000, .., 0]).fill(50.0);
}

/// Two sinks share the weight, so their dS is 2^27 times the tail's. Their keys are so small that
/// the tail still shows in dq.
fn tail_behind_two_sinks(x: &mut Inputs) {
    x.put_tail_behind_sink(0.0, 1.0);
    x.k.slice_mut(s![.., ..2, .., ..]).mapv_inplace(|x| x / 8.0);
    x.k.slice_mut(s![.., 2.., .., 0]).fill(-19.5 * 8.0);
    x.v.slice_mut(s![.., ..2, .., ..]).mapv_inplace(|x| x * 2.0);
}
