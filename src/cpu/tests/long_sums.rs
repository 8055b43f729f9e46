//! Sums in which a long tail of small terms follows a large one, or leads up to it.

use ndarray::s;

use super::buffer::Values;
use super::harness::{Call, Results, calls};
use crate::conformance::{Random, Shape};
use crate::cpu::kernels;
use crate::cpu::tiling::{BLOCK, TILE};
use crate::{Alignment, DType};

const LONG: usize = 1 << 17;
const DIM: usize = 8;
/// The contract for fp32, 1e-5, in the harness's floors.
const LIMIT: f64 = 2.0;

fn in_fp32(shape: Shape) -> Call {
    Call { scale: 1.0, ..calls(shape).find(|call| call.dtype == DType::F32).unwrap() }
}

fn with_each_set(call: &Call) -> impl Iterator<Item = Call> {
    kernels::available(DType::F32).map(|kernels| Call { kernels, ..call.clone() })
}

/// The logit of `key` is `gap` above the others, and its value is small. Their values share an
/// offset, and so do their keys, so that their terms add up in `out` and in `dq`.
fn sink([queries, keys]: [usize; 2], key: usize, gap: f64) -> Call {
    let mut call = in_fp32(Shape::new(queries, keys, DIM));
    call.q *= 0.01;
    call.q.slice_mut(s![.., .., .., 0]).fill(1.0);
    call.k += 2.0;
    call.k.slice_mut(s![.., .., .., 0]).fill(0.0);
    call.k[[0, key, 0, 0]] = gap;
    let small = &call.v.slice(s![.., key, .., ..]) * 0.1;
    call.v += &(Random::new(1).normals([1, 1, 1, DIM]) * 2.0);
    call.v.slice_mut(s![.., key, .., ..]).assign(&small);
    call
}

#[track_caller]
fn assert_both_passes(call: &Call) -> Results {
    let exact = call.exact();
    for call in with_each_set(call) {
        let got = call.both_passes();
        call.assert_close("out", &got.out, &exact.out, LIMIT);
        call.assert_close("dq", &got.dq, &exact.dq, LIMIT);
        call.assert_keys_close(&got.keys, &exact.keys, LIMIT);
        let error = (&got.lse - &exact.lse).abs().fold(0.0, |a, &b| b.max(a));
        assert!(error < 1e-5, "lse is {error:e} off: {}", call.label());
    }
    exact
}

#[test]
fn a_sink_does_not_swallow_the_keys_after_it() {
    // At 21.3, a whole tile of the others weighs just too little to change a sum of 1.
    for (key, gap) in [(0, 21.3), (0, 17.0), (LONG / 2, 21.3)] {
        assert_both_passes(&sink([2, LONG], key, gap));
    }
}

#[test]
fn nor_in_a_cache() {
    // The last has too many queries to be decoded.
    for (queries, gap) in [(1, 21.3), (3, 19.0), (33, 21.3)] {
        let call = sink([queries, LONG], 0, gap);
        let exact = call.exact().out;
        for call in with_each_set(&call) {
            for splits in if queries < 33 { &[1, 256][..] } else { &[1] } {
                call.assert_close("out", &call.through_cache(DType::F32, *splits), &exact, LIMIT);
            }
        }
    }
}

#[test]
fn nor_a_million_of_them() {
    let call = Call { kernels: kernels::fastest(DType::F32), ..sink([1, 1 << 20], 0, 21.3) };
    let (got, exact) = (call.both_passes(), call.exact());
    call.assert_close("out", &got.out, &exact.out, LIMIT);
    call.assert_close("dq", &got.dq, &exact.dq, LIMIT);
    call.assert_keys_close(&got.keys, &exact.keys, LIMIT);
    call.assert_close("out", &call.through_cache(DType::F32, 1), &exact.out, LIMIT);
}

#[test]
fn a_maximum_that_rises_in_every_tile_rescales_the_totals() {
    let mut call = sink([1, LONG], 0, 0.0);
    call.q.slice_mut(s![.., .., .., 1..]).fill(0.0);
    for key in 0..LONG {
        let share = key as f64 / LONG as f64;
        (call.k[[0, key, 0, 0]], call.v[[0, key, 0, 0]]) = (3.0 * share, 10.0 * share);
    }
    let exact = assert_both_passes(&call).out;
    for call in with_each_set(&call) {
        call.assert_close("out", &call.through_cache(DType::F32, 1), &exact, LIMIT);
    }
}

#[test]
fn one_large_gradient_does_not_swallow_those_of_the_other_queries() {
    let mut call = in_fp32(Shape::new(LONG, 3, DIM));
    call.q = call.q * 0.01 + 0.25;
    call.options.bias = Some(Values::zeros([1, 1, 1, 3]));
    let large = call.dout.slice(s![.., ..1, .., ..]).to_owned();
    // Each block adds just too little to change the sum. dK and dV start with the last query, and
    // the bias's gradient with the first, whose lane of the sums is swallowed even sooner.
    call.dout.assign(&(&large * 4e-10));
    for query in [0, LONG - 1] {
        call.dout.slice_mut(s![.., query..=query, .., ..]).assign(&large);
    }
    assert_both_passes(&call);

    call.dout.slice_mut(s![.., 1.., .., ..]).assign(&(&large * 2e-8));
    for lane in 1..BLOCK {
        call.dout.slice_mut(s![.., lane..;BLOCK, .., ..]).fill(0.0);
    }
    assert_both_passes(&call);
}

#[test]
fn threads_change_no_bit_of_a_sum_that_is_carried() {
    let long = 34 * TILE;
    for (queries, keys, window) in
        [(2 * BLOCK + 1, long, [None; 2]), (long, long, [Some(2100), Some(0)])]
    {
        let mut call = in_fp32(Shape::new(queries, keys, 2));
        (call.options.window, call.options.alignment) = (window, Alignment::TopLeft);
        assert!(Call { threads: 3, ..call.clone() }.both_passes() == call.both_passes());
    }
}

#[test]
fn an_infinite_value_stays_infinite_through_a_carry() {
    let mut call = in_fp32(Shape::new(1, 34 * TILE, DIM));
    call.v[[0, 5, 0, 0]] = f64::INFINITY;
    for call in with_each_set(&call) {
        for out in [call.forward().out, call.through_cache(DType::F32, 1)] {
            assert_eq!(out[[0, 0, 0, 0]], f64::INFINITY, "{}", call.label());
        }
    }
}
