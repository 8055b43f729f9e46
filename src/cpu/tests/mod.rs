//! Every set of kernels that this machine can run, against the float64 reference.

mod buffer;
mod cache;
mod float_mode;
mod growth;
mod harness;
mod long_sums;
mod mixtures;
mod options;
mod variants;

use ndarray::{Axis, s};

use super::kernels;
use super::tiling::{BLOCK, TILE};
use crate::DType;
use crate::conformance::{Shape, round};
use crate::problem::row_terms;
use buffer::{Layout, Values};
pub use growth::count_lookup;
use harness::{Call, calls, workspace_sizes};
use options::Options;

/// Grouped heads, and a ragged last block, tile and vector.
fn ragged() -> Shape {
    Shape::new(BLOCK + 11, TILE + 37, 57).heads(3, 1).causal()
}

fn in_16_bits(call: &Call) -> bool {
    call.dtype != DType::F32
}

#[test]
fn lengths_around_the_edges_of_blocks_and_tiles() {
    let lengths = [
        (BLOCK - 1, TILE - 1),
        (BLOCK, TILE),
        (BLOCK + 1, TILE + 1),
        (2 * BLOCK + 33, 2 * TILE + 2),
        (3 * BLOCK + 17, BLOCK + 6),
    ];
    for shape in lengths.map(|(queries, keys)| Shape::new(queries, keys, 72)) {
        calls(shape).chain(calls(shape.causal())).for_each(|call| call.assert_within(2.0));
    }
}

#[test]
fn head_dims_around_the_edges_of_vectors() {
    for dim in [15, 16, 33, 50, 128, 255, 256] {
        let length = 4096_usize.div_ceil(dim);
        calls(Shape::new(length, length, dim)).for_each(|call| call.assert_within(2.0));
    }
}

#[test]
fn the_smallest_shapes_are_right_in_every_element() {
    for (queries, keys, dim) in [(1, 1, 1), (1, 7, 2), (5, 2, 3), (2, 200, 1), (3, 4, 9)] {
        for call in calls(Shape::new(queries, keys, dim).causal()) {
            let epsilon = match call.dtype {
                DType::F16 => 2f64.powi(-10),
                DType::BF16 => 2f64.powi(-7),
                _ => 2f64.powi(-20),
            };
            let (got, exact) = (call.both_passes(), call.exact());
            let pairs = [
                (got.out, exact.out),
                (got.dq, exact.dq),
                (got.keys.dk, exact.keys.dk),
                (got.keys.dv, exact.keys.dv),
            ];
            for (got, exact) in pairs.iter().flat_map(|(got, exact)| got.iter().zip(exact)) {
                assert!((got - exact).abs() <= epsilon * exact.abs().max(1.0), "{}", call.label());
            }
        }
    }
}

#[test]
fn batches_and_grouped_heads() {
    let shape = Shape::new(70, 66, 64).batch(2).heads(4, 2).causal();
    calls(shape).chain(calls(ragged())).for_each(|call| call.assert_within(2.0));
}

#[test]
fn without_queries_or_keys_the_results_are_zero() {
    for shape in [Shape::new(0, 5, 8), Shape::new(5, 0, 8), Shape::new(5, 5, 8).batch(0)] {
        for call in calls(shape).chain(calls(shape.causal())) {
            assert_eq!(Call { threads: 3, ..call.clone() }.both_passes(), call.exact());
        }
    }
}

#[test]
fn rows_that_see_no_key_are_exactly_zero() {
    for call in calls(Shape::new(BLOCK + 30, 9, 8).causal()) {
        let (got, empty) = (call.both_passes(), s![.., ..BLOCK + 21, .., ..]);
        assert!(got.out.slice(empty).iter().chain(got.dq.slice(empty)).all(|&x| x == 0.0));
        assert!(got.lse.slice(empty).iter().all(|&x| x == f64::NEG_INFINITY));
    }
}

#[test]
fn negative_and_zero_scales() {
    for call in calls(Shape::new(80, 100, 57).causal()) {
        [-0.2, 0.0].into_iter().for_each(|scale| Call { scale, ..call.clone() }.assert_within(2.0));
    }
}

#[test]
fn strides_change_no_bit() {
    for call in calls(Shape::new(20, 35, 21).batch(2).heads(4, 2)) {
        let scattered = Call { layout: Layout::Scattered, ..call.clone() };
        assert!(scattered.both_passes() == call.both_passes(), "{}", call.label());
    }
}

#[test]
fn threads_change_no_bit() {
    let one_head = Shape::new(5 * BLOCK + 3, 3 * TILE + 5, 8);
    for shape in [one_head, one_head.causal(), Shape::new(100, 110, 8).heads(6, 3).causal()] {
        for call in calls(shape).map(|call| Call { result_dtype: DType::F32, ..call }) {
            let alone = call.both_passes();
            for threads in [2, 7] {
                assert!(
                    Call { threads, ..call.clone() }.both_passes() == alone,
                    "{}",
                    call.label()
                );
            }
        }
    }
}

#[test]
fn the_workspace_is_constant_forward_and_linear_backward() {
    for (dtype, dim) in [(DType::BF16, 64), (DType::F32, 256)] {
        for kernels in kernels::available(dtype) {
            let [short, long] = [1 << 12, 1 << 24]
                .map(|tokens| workspace_sizes(kernels, dtype, [tokens, dim], &Options::default()));
            assert!(short[0] == long[0] && long[0] < 5 << 18, "{short:?}, {long:?}");
            assert!(long[1] >> 24 <= 1400 + 24 * dim, "{long:?}");
        }
    }
}

#[test]
fn an_fp32_output_is_the_same_before_its_rounding() {
    for call in calls(ragged()).filter(in_16_bits) {
        let wide = Call { result_dtype: DType::F32, ..call.clone() };
        let out = wide.forward().out;
        let rounded = out.mapv(|x| match call.dtype {
            DType::F16 => half::f16::from_f32(x as f32).to_f64(),
            _ => half::bf16::from_f32(x as f32).to_f64(),
        });
        assert!(out != rounded && rounded == call.forward().out, "{}", call.label());
        wide.assert_within(2.0);
    }
}

#[test]
fn the_two_phases_give_the_bits_of_the_whole_pass() {
    for call in calls(ragged()) {
        let (whole, forward) = (call.both_passes(), call.forward());
        let [dq, terms, _] = call.query_phase(&forward, false);
        assert!(dq == whole.dq, "{}", call.label());
        assert!(call.key_value_phase(&forward, &terms) == whole.keys, "{}", call.label());
        let largest = |row: ndarray::ArrayView1<f64>| row.fold(0.0, |a, x| x.abs().max(a));
        let bounds = call.dout.map_axis(Axis(3), largest).mapv(|x| round(call.dtype, x));
        assert_eq!(terms.index_axis(Axis(3), row_terms::DOUT_BOUND), bounds);
    }
}

#[test]
fn common_offsets_in_keys_and_values_cancel() {
    for call in calls(Shape::new(64, 200, 64)).filter(in_16_bits) {
        let call = Call { k: &call.k + 64.0, v: &call.v + 4.0, ..call };
        let (got, exact) = (call.both_passes(), call.exact());
        call.assert_close("dq", &got.dq, &exact.dq, 6.0);
        call.assert_close("dk", &got.keys.dk, &exact.keys.dk, 6.0);
    }
}

#[test]
fn gradients_at_both_ends_of_the_range() {
    for call in calls(Shape::new(64, 100, 64)) {
        let exponents = if call.dtype == DType::F16 { [-14, 12] } else { [-124, 123] };
        for exponent in exponents {
            Call { dout: &call.dout * 2f64.powi(exponent), ..call.clone() }.assert_within(3.0);
        }
    }
}

#[test]
fn grouped_heads_whose_gradients_differ_in_size() {
    for mut call in calls(Shape::new(64, 100, 64).heads(2, 1)).filter(|x| x.dtype != DType::F16) {
        call.dout.slice_mut(s![.., .., 0, ..]).mapv_inplace(|x| x * 1e-20);
        call.assert_within(3.0);
    }
}

#[test]
fn tied_scores_of_any_size_share_the_weight() {
    for call in calls(Shape::new(64, 77, 64)) {
        for key in [2048.0, -2048.0] {
            let (q, k) =
                (Values::from_elem(call.q.dim(), 1024.0), Values::from_elem(call.k.dim(), key));
            let call = Call { q, k, ..call.clone() };
            let (got, exact) = (call.both_passes(), call.exact());
            call.assert_close("out", &got.out, &exact.out, 3.0);
            call.assert_close("dv", &got.keys.dv, &exact.keys.dv, 3.0);
            assert!(got.dq.iter().chain(&got.keys.dk).all(|x| x.is_finite()), "{}", call.label());
        }
    }
}

#[test]
fn a_later_tile_with_larger_scores_rescales_the_earlier_ones() {
    for mut call in calls(Shape::new(64, 2 * TILE + 20, 64)) {
        call.q += 1.0;
        call.k.slice_mut(s![.., TILE + 9.., .., ..]).mapv_inplace(|x| x + 0.5);
        call.assert_within(3.0);
    }
}

#[test]
fn a_non_finite_dout_reaches_every_gradient() {
    for mut call in calls(Shape::new(20, 30, 8).causal()) {
        for poison in [f64::INFINITY, f64::NAN] {
            call.dout[[0, 7, 0, 3]] = poison;
            let got = call.both_passes();
            for gradient in [got.dq, got.keys.dk, got.keys.dv] {
                assert!(gradient.iter().any(|x| !x.is_finite()), "{}", call.label());
            }
        }
    }
}
