//! Sums in which a long tail of small terms follows a large one, or leads up to it.

use ndarray::{Array4, s};

use super::{assert_holds, call, run, run_each, sets_for, strictly};
use crate::conformance::{Cache, Call, Inputs, Kind, Options, Random, Shape};
use crate::cpu::sizes::{BLOCK, TILE};
use crate::{Alignment, DType};

const LONG: usize = 1 << 17;
const DIM: usize = 8;

fn in_fp32(shape: Shape, change: impl FnOnce(&mut Inputs, &mut Options)) -> Call {
    call(DType::F32, shape, change).scale(Some(1.0))
}

/// The logit of `key` is `gap` above the others, and its value is small. Their values share an
/// offset, and so do their keys, so that their terms add up in `out` and in `dq`.
fn add_sink(Inputs { q, k, v, .. }: &mut Inputs, key: usize, gap: f64) {
    *q *= 0.01;
    q.slice_mut(s![.., .., .., 0]).fill(1.0);
    *k += 2.0;
    k.slice_mut(s![.., .., .., 0]).fill(0.0);
    k[[0, key, 0, 0]] = gap;
    let small = &v.slice(s![.., key, .., ..]) * 0.1;
    *v += &(Random::new(1).normals([1, 1, 1, DIM]) * 2.0);
    v.slice_mut(s![.., key, .., ..]).assign(&small);
}

fn sink([queries, keys]: [usize; 2], key: usize, gap: f64) -> Call {
    in_fp32(Shape::new(queries, keys, DIM), |inputs, _| add_sink(inputs, key, gap))
}

fn cached(call: &Call, splits: usize) -> Call {
    call.clone().through(Cache { splits: Some(splits), ..Cache::default() }).unwrap()
}

#[track_caller]
fn assert_both_passes(call: &Call) {
    let exact = call.exact().unwrap().lse;
    for got in assert_holds(Kind::Extreme, call) {
        let error = (&got.lse - &exact).abs().fold(0.0, |a, &b| b.max(a));
        assert!(error < 1e-5, "lse is {error:e} off: {call}");
    }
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
        for &splits in if queries < 33 { &[1, 256][..] } else { &[1] } {
            assert_holds(Kind::Extreme, &cached(&call, splits));
        }
    }
}

#[test]
fn nor_a_million_of_them() {
    let call = sink([1, 1 << 20], 0, 21.3);
    for call in [cached(&call, 1), call] {
        let got = run(&call, sets_for(&call).next().unwrap(), 1);
        let verdict = strictly(Kind::Extreme).judge(&call, &got).unwrap();
        assert!(verdict.passed(), "{verdict}");
    }
}

#[test]
fn a_maximum_that_rises_in_every_tile_rescales_the_totals() {
    let call = in_fp32(Shape::new(1, LONG, DIM), |x, _| {
        add_sink(x, 0, 0.0);
        x.q.slice_mut(s![.., .., .., 1..]).fill(0.0);
        for key in 0..LONG {
            let share = key as f64 / LONG as f64;
            (x.k[[0, key, 0, 0]], x.v[[0, key, 0, 0]]) = (3.0 * share, 10.0 * share);
        }
    });
    assert_both_passes(&call);
    assert_holds(Kind::Extreme, &cached(&call, 1));
}

#[test]
fn one_large_gradient_does_not_swallow_those_of_the_other_queries() {
    // Each block adds just too little to change the sum. dK and dV start with the last query, and
    // the bias's gradient with the first, whose lane of the sums is swallowed even sooner.
    let at_both_ends = |dout: &mut Array4<f64>, large: &Array4<f64>| {
        dout.slice_mut(s![.., 1..LONG - 1, .., ..]).assign(&(large * 4e-10));
        dout.slice_mut(s![.., -1.., .., ..]).assign(large);
    };
    let in_one_lane = |dout: &mut Array4<f64>, large: &Array4<f64>| {
        dout.slice_mut(s![.., 1.., .., ..]).fill(0.0);
        dout.slice_mut(s![.., BLOCK..;BLOCK, .., ..]).assign(&(large * 2e-8));
    };
    for shape_dout in [at_both_ends, in_one_lane] {
        assert_both_passes(&in_fp32(Shape::new(LONG, 3, DIM), |inputs, options| {
            inputs.q = &inputs.q * 0.01 + 0.25;
            options.bias = Some(Array4::zeros([1, 1, 1, 3]));
            let large = inputs.dout.slice(s![.., ..1, .., ..]).to_owned();
            shape_dout(&mut inputs.dout, &large);
        }));
    }
}

#[test]
fn threads_change_no_bit_of_a_sum_that_is_carried() {
    let long = 34 * TILE;
    for (queries, keys, window) in
        [(2 * BLOCK + 1, long, [None; 2]), (long, long, [Some(2100), Some(0)])]
    {
        let call = in_fp32(Shape::new(queries, keys, 2), |_, options| {
            (options.window, options.alignment) = (window, Alignment::TopLeft);
        });
        let set = sets_for(&call).next().unwrap();
        assert!(run(&call, set, 3).is_identical_to(&run(&call, set, 1)));
    }
}

#[test]
fn an_infinite_value_stays_infinite_through_a_carry() {
    let call = in_fp32(Shape::new(1, 34 * TILE, DIM), |x, _| x.v[[0, 5, 0, 0]] = f64::INFINITY);
    for got in [cached(&call, 1), call].iter().flat_map(run_each) {
        assert_eq!(got.out[[0, 0, 0, 0]], f64::INFINITY);
    }
}
