//! Calls without options.

use half::{bf16, f16};
use ndarray::s;

use super::{
    HALVES, assert_holds, assert_pass, assert_same_bits, call, calls, placed, run, run_each,
    sets_for, strictly,
};
use crate::conformance::{
    Case, FLOAT_DTYPES, InstructionSet, Kind, Limits, Placement, Quantity, Shape,
};
use crate::cpu::sizes::{BLOCK, TILE};
use crate::gpu::table::MAX_HEAD_DIM;
use crate::{DType, Stream};

/// Grouped heads, and a ragged last block, tile and vector.
pub fn ragged() -> Shape {
    Shape::new(BLOCK + 11, TILE + 37, 57).heads(3, 1).causal()
}

#[test]
fn the_quick_cases_hold_on_every_instruction_set() {
    for set in InstructionSet::available(DType::BF16) {
        let stream = Stream::new(&set.device(2)).unwrap();
        assert_eq!(stream.device().info().arch, set.to_string());
        for case in Case::quick().iter().filter(|case| case.dtypes_on(stream.device()).is_ok()) {
            for verdict in case.run(&stream).unwrap() {
                assert!(verdict.passed(), "{set}, {}: {verdict}", case.name);
            }
        }
    }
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
        for call in [shape, shape.causal()].into_iter().flat_map(calls) {
            assert_holds(Kind::Random, &placed(&call, Placement::Padded));
        }
    }
}

#[test]
fn head_dims_around_the_edges_of_vectors() {
    for dim in [15, 16, 33, 50, 128, MAX_HEAD_DIM - 1, MAX_HEAD_DIM] {
        let length = 4096_usize.div_ceil(dim);
        for call in calls(Shape::new(length, length, dim)) {
            assert_holds(Kind::Random, &placed(&call, Placement::Padded));
        }
    }
}

#[test]
fn the_smallest_shapes_are_right_in_every_element() {
    for (queries, keys, dim) in [(1, 1, 1), (1, 7, 2), (5, 2, 3), (2, 200, 1), (3, 4, 9)] {
        let epsilons = [-10, -7, -20].map(|exponent| 2f64.powi(exponent));
        for (call, epsilon) in calls(Shape::new(queries, keys, dim).causal()).iter().zip(epsilons) {
            let exact = call.exact().unwrap();
            for got in run_each(call) {
                let [got, exact] =
                    [&got, &exact].map(|x| x.out.iter().chain(&x.dq).chain(&x.dk).chain(&x.dv));
                for (got, exact) in got.zip(exact) {
                    assert!((got - exact).abs() <= epsilon * exact.abs().max(1.0), "{call}");
                }
            }
        }
    }
}

#[test]
fn batches_and_grouped_heads() {
    let shape = Shape::new(70, 66, 64).batch(2).heads(4, 2).causal();
    for call in [shape, ragged()].into_iter().flat_map(calls) {
        assert_holds(Kind::Random, &call);
    }
}

#[test]
fn without_queries_or_keys_the_results_are_zero() {
    for shape in [Shape::new(0, 5, 8), Shape::new(5, 0, 8), Shape::new(5, 5, 8).batch(0)] {
        for call in [shape, shape.causal()].into_iter().flat_map(calls) {
            let exact = call.exact().unwrap();
            for got in sets_for(&call).map(|set| run(&call, set, 3)) {
                let [got, exact] = [&got, &exact].map(|x| (&x.out, &x.lse, &x.dq, &x.dk, &x.dv));
                assert_eq!(got, exact);
            }
        }
    }
}

#[test]
fn rows_that_see_no_key_are_exactly_zero() {
    for got in calls(Shape::new(BLOCK + 30, 9, 8).causal()).iter().flat_map(run_each) {
        let empty = s![.., ..BLOCK + 21, .., ..];
        assert!(got.out.slice(empty).iter().chain(got.dq.slice(empty)).all(|&x| x == 0.0));
        assert!(got.lse.slice(s![.., .., ..BLOCK + 21]).iter().all(|&x| x == f64::NEG_INFINITY));
    }
}

#[test]
fn negative_and_zero_scales() {
    for call in calls(Shape::new(80, 100, 57).causal()) {
        for scale in [-0.2, 0.0] {
            assert_holds(Kind::Random, &call.clone().scale(Some(scale)));
        }
    }
}

#[test]
fn strides_change_no_bit() {
    for call in calls(Shape::new(20, 35, 21).batch(2).heads(4, 2)) {
        assert_same_bits(&call, &placed(&call, Placement::Scattered), 1);
    }
}

#[test]
fn threads_change_no_bit() {
    let one_head = Shape::new(5 * BLOCK + 3, 3 * TILE + 5, 8);
    for shape in [one_head, one_head.causal(), Shape::new(100, 110, 8).heads(6, 3).causal()] {
        for call in calls(shape).map(|call| call.with_fp32_results()) {
            [2, 7].into_iter().for_each(|workers| assert_same_bits(&call, &call, workers));
        }
    }
}

#[test]
fn an_fp32_output_is_the_same_before_its_rounding() {
    for dtype in HALVES {
        let call = call(dtype, ragged(), |_, _| {});
        let wide = assert_holds(Kind::Random, &call.clone().with_fp32_results());
        for (wide, narrow) in wide.iter().zip(run_each(&call)) {
            let rounded = wide.out.mapv(|x| match dtype {
                DType::F16 => f16::from_f32(x as f32).to_f64(),
                _ => bf16::from_f32(x as f32).to_f64(),
            });
            assert!(wide.out != rounded && rounded == narrow.out, "{call}");
        }
    }
}

#[test]
fn common_offsets_in_keys_and_values_cancel() {
    for dtype in HALVES {
        let call = call(dtype, Shape::new(64, 200, 64), |x, _| {
            x.k += 64.0;
            x.v += 4.0;
        });
        assert_pass(&Limits::new(Kind::Realistic), &call, &run_each(&call));
    }
}

#[test]
fn gradients_at_both_ends_of_the_range() {
    for dtype in FLOAT_DTYPES {
        for exponent in if dtype == DType::F16 { [-14, 12] } else { [-124, 123] } {
            let call = call(dtype, Shape::new(64, 100, 64), |x, _| x.dout *= 2f64.powi(exponent));
            assert_holds(Kind::Extreme, &call);
        }
    }
}

#[test]
fn grouped_heads_whose_gradients_differ_in_size() {
    for dtype in [DType::BF16, DType::F32] {
        let call = call(dtype, Shape::new(64, 100, 64).heads(2, 1), |x, _| {
            x.dout.slice_mut(s![.., .., 0, ..]).mapv_inplace(|x| x * 1e-20);
        });
        assert_holds(Kind::Extreme, &call);
    }
}

#[test]
fn tied_scores_of_any_size_share_the_weight() {
    let limits =
        Limits { per_element: vec![Quantity::Dq, Quantity::Dk], ..strictly(Kind::Extreme) };
    for dtype in FLOAT_DTYPES {
        for key in [2048.0, -2048.0] {
            let call = call(dtype, Shape::new(64, 77, 64), |x, _| {
                x.q.fill(1024.0);
                x.k.fill(key);
            });
            assert_pass(&limits, &call, &run_each(&call));
        }
    }
}

#[test]
fn a_later_tile_with_larger_scores_rescales_the_earlier_ones() {
    for dtype in FLOAT_DTYPES {
        let call = call(dtype, Shape::new(64, 2 * TILE + 20, 64), |x, _| {
            x.q += 1.0;
            x.k.slice_mut(s![.., TILE + 9.., .., ..]).mapv_inplace(|x| x + 0.5);
        });
        assert_holds(Kind::Extreme, &call);
    }
}

#[test]
fn a_non_finite_dout_reaches_every_gradient() {
    for dtype in FLOAT_DTYPES {
        for poison in [f64::INFINITY, f64::NAN] {
            let call = call(dtype, Shape::new(20, 30, 8).causal(), |x, _| {
                x.dout[[0, 7, 0, 3]] = poison;
            });
            for gradient in run_each(&call).into_iter().flat_map(|got| [got.dq, got.dk, got.dv]) {
                assert!(gradient.iter().any(|x| !x.is_finite()), "{call}");
            }
        }
    }
}
