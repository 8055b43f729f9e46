//! The options, alone and all at once.

use half::{bf16, f16};
use ndarray::{Array, Array4, ShapeBuilder, arr1, s};

use super::{
    assert_holds, assert_pass, assert_same_bits, call, placed, run, run_each, sets_for, strictly,
};
use crate::conformance::{Call, FLOAT_DTYPES, Inputs, Kind, Options, Placement, Random, Shape};
use crate::cpu::sizes::{BLOCK, TILE};
use crate::problem::philox;
use crate::{Alignment, DType, Device, Dropout, Stream};

const QUERIES: usize = BLOCK + 11;
const KEYS: usize = TILE + 13;
const HEADS: usize = 2;
const SEED: u64 = 0xfedc_ba98_7654_3210;
/// Options act on widened values, so these two reach every set of kernels in its most exact dtype.
const DTYPES: [DType; 2] = [DType::F32, DType::BF16];

fn usual() -> Shape {
    Shape::new(QUERIES, KEYS, 40).batch(2).heads(HEADS, 1)
}

fn calls_with(shape: Shape, options: Options) -> [Call; 2] {
    DTYPES.map(|dtype| call(dtype, shape, |_, own| *own = options.clone()))
}

#[track_caller]
fn check(shape: Shape, options: Options) {
    for call in calls_with(shape, options) {
        assert_holds(Kind::Random, &call);
    }
}

pub fn normals<S: ShapeBuilder + AsRef<[usize]>>(shape: S) -> Array<f64, S::Dim> {
    Random::new(shape.as_ref().iter().sum::<usize>() as u64).normals(shape)
}

/// Hides about a sixth.
fn mask(shape: [usize; 4]) -> Array4<u8> {
    normals(shape).mapv(|x| if x < -1.0 { 0 } else { (1.0 + 40.0 * x.abs()) as u8 })
}

/// Packed sequences with every option, and rows that none of them uses.
pub fn everything(change: impl Fn(&mut Inputs, &mut Options)) -> [Call; 2] {
    DTYPES.map(|dtype| {
        call(dtype, Shape::new(193, 250, 24).heads(4, 2), |inputs, options| {
            (inputs.v, inputs.dout) = (normals([1, 250, 2, 37]), normals([1, 193, 4, 37]));
            *options = Options {
                window: [Some(70), Some(9)],
                packed: Some([vec![2, 2, 152, 160, 190], vec![1, 5, 205, 205, 245]]),
                used_queries: Some(vec![0, 150, 8, 21]),
                used_keys: Some(vec![4, 197, 0, 33]),
                softcap: Some(3.0),
                alibi: Some((normals([4, 4]).abs() * 0.05).into_dyn()),
                bias: Some(normals([1, 4, 153, 300])),
                mask: Some(mask([4, 1, 150, 200])),
                sinks: Some(arr1(&[1.0, f64::NEG_INFINITY, 3.0, -2.0])),
                dropout: Some((0.25, SEED)),
                dlse: Some(normals([1, 4, 193])),
                ..Options::default()
            };
            change(inputs, options);
        })
    })
}

#[test]
fn all_options_at_once() {
    for call in everything(|_, _| {}) {
        assert_holds(Kind::Random, &call);
    }
}

#[test]
fn threads_and_strides_change_no_bit_with_all_options() {
    for call in everything(|_, _| {}).map(Call::with_fp32_results) {
        assert_same_bits(&call, &placed(&call, Placement::Scattered), 7);
    }
}

#[test]
fn windows_in_both_alignments() {
    for (queries, keys, window, alignment) in [
        (150, 230, [Some(37), Some(0)], Alignment::BottomRight),
        (230, 100, [Some(5), Some(20)], Alignment::BottomRight),
        (230, 100, [Some(50), None], Alignment::TopLeft),
        (100, 230, [None, Some(0)], Alignment::TopLeft),
    ] {
        let shape = Shape::new(queries, keys, 40).heads(3, 1);
        check(shape, Options { window, alignment, ..Options::default() });
    }
}

#[test]
fn a_team_takes_its_turns_under_a_window() {
    let options = Options { window: [Some(100), Some(3)], ..Options::default() };
    let shape = Shape::new(7 * BLOCK + 3, 4 * TILE + 5, 8);
    for call in calls_with(shape, options).map(Call::with_fp32_results) {
        assert_same_bits(&call, &call, 3);
    }
}

#[test]
fn keys_outside_every_window_are_not_read() {
    for dtype in DTYPES {
        let [clean, poisoned] = [0, 3 * TILE - 50 - philox::KEYS].map(|keys| {
            call(dtype, Shape::new(30, 3 * TILE, 8), |inputs, options| {
                options.window = [Some(20), Some(0)];
                for x in [&mut inputs.k, &mut inputs.v] {
                    x.slice_mut(s![.., ..keys, .., ..]).fill(f64::NAN);
                }
            })
        });
        assert_same_bits(&clean, &poisoned, 1);
    }
}

#[test]
fn padded_sequences() {
    let (used_queries, used_keys) = (Some(vec![QUERIES as i32, 60]), Some(vec![70, KEYS as i32]));
    check(usual().causal(), Options { used_queries, used_keys, ..Options::default() });
}

#[test]
fn softcaps_from_small_to_huge() {
    for cap in [1.0, 30.0, 1e6] {
        check(usual().batch(1), Options { softcap: Some(cap), ..Options::default() });
    }
}

#[test]
fn alibi_with_a_negative_scale() {
    let alibi = Some((normals([2, HEADS]) * 0.05).into_dyn());
    for call in calls_with(usual(), Options { alibi, ..Options::default() }) {
        assert_holds(Kind::Random, &call.scale(Some(-0.2)));
    }
}

#[test]
fn a_bias_and_a_mask_broadcast_along_each_axis() {
    for (bias, hidden) in [
        ([2, HEADS, QUERIES, KEYS], [2, 1, 1, KEYS]),
        ([1, 1, QUERIES, KEYS], [1, HEADS, QUERIES, 1]),
        ([2, HEADS, 1, KEYS], [1, 1, QUERIES, KEYS]),
        ([1, 1, 1, KEYS], [2, HEADS, 1, KEYS]),
        ([1, HEADS, QUERIES, 1], [2, HEADS, QUERIES, KEYS]),
    ] {
        // Without dlse, a bias that all keys share would have no gradient.
        let dlse = Some(normals([2, HEADS, QUERIES]));
        let (bias, mask) = (Some(normals(bias)), Some(mask(hidden)));
        check(usual(), Options { bias, mask, dlse, ..Options::default() });
    }
}

#[test]
fn a_bias_that_no_scores_share_has_zero_gradients_outside_the_band_and_the_sequences() {
    for call in everything(|_, x| (x.softcap, x.bias) = (None, Some(normals([4, 4, 153, 300])))) {
        let call = placed(&call, Placement::Scattered);
        let results: Vec<_> = sets_for(&call).map(|set| run(&call, set, 3)).collect();
        assert_pass(&strictly(Kind::Random), &call, &results);
    }
}

#[test]
fn threads_that_share_a_patch_of_the_bias_change_no_bit() {
    let options = Options { bias: Some(normals([1, 1, 1, 30])), ..Options::default() };
    let shape = Shape::new(3 * BLOCK, 30, 8).batch(3).heads(2, 2);
    for call in calls_with(shape, options).map(Call::with_fp32_results) {
        assert_same_bits(&call, &call, 5);
    }
}

#[test]
fn the_most_negative_bias_and_minus_infinity() {
    let lowest: [f64; 3] = [f16::MIN.into(), bf16::MIN.into(), f32::MIN.into()];
    for (dtype, lowest) in FLOAT_DTYPES.into_iter().zip(lowest) {
        let mut bias = Array4::zeros([1, 1, QUERIES, KEYS + 40]);
        bias.slice_mut(s![.., .., .., ..TILE + 4]).fill(lowest);
        bias.slice_mut(s![.., .., 3, ..]).fill(lowest);
        bias.slice_mut(s![.., .., 5, ..]).fill(f64::NEG_INFINITY);
        let call = call(dtype, Shape::new(QUERIES, KEYS + 40, 56), |_, x| x.bias = Some(bias));
        assert_holds(Kind::Extreme, &call);
    }
}

#[test]
fn a_row_with_only_a_sink_has_it_as_its_lse() {
    let sinks = [0.7, -3e38, 3e38];
    let options = Options { sinks: Some(arr1(&sinks)), ..Options::default() };
    let calls = calls_with(Shape::new(9, 4, 8).heads(3, 1).causal(), options);
    for got in calls.iter().flat_map(run_each) {
        assert!(got.out.slice(s![.., ..5, .., ..]).iter().all(|&x| x == 0.0));
        assert_eq!(got.lse.slice(s![0, .., 0]).to_vec(), sinks.map(|x| f64::from(x as f32)));
        assert!(got.dq.iter().chain(&got.dsinks.unwrap()).all(|x| x.is_finite()));
    }
}

#[test]
fn a_gradient_on_the_lse_alone() {
    for dtype in DTYPES {
        let call = call(dtype, usual(), |inputs, options| {
            inputs.dout *= 0.0;
            options.dlse = Some(normals([2, HEADS, QUERIES]) * 50.0);
        });
        assert_holds(Kind::Random, &call);
    }
}

#[test]
fn dropout_of_some_weights_and_of_all() {
    let dropping = |share| Options { dropout: Some((share, SEED)), ..Options::default() };
    check(usual(), dropping(0.6));
    for got in calls_with(Shape::new(9, 11, 8), dropping(1.0)).iter().flat_map(run_each) {
        assert!(got.out.iter().all(|&x| x == 0.0));
    }
}

#[test]
fn the_dropout_mask_follows_the_generator() {
    // With its axes in reverse order, gaps, and two negative strides.
    let mut memory = Array4::from_elem([21, 35, 3, 4], u8::MAX);
    let mut mask = memory.slice_mut(s![..;-1, ..;-1, .., ..;2]).reversed_axes();
    let stream = Stream::new(&Device::cpu()).unwrap();
    Dropout::new(0.25, SEED).write_mask(&stream, &mut mask).unwrap();
    for ((sequence, head, query, key), &kept) in mask.indexed_iter() {
        let words = philox::words(SEED, sequence as u32, head as u32, query as u32, key as u32 / 8);
        let bits = (words[key % 8 / 2] >> (key % 2 * 16)) as u16;
        assert_eq!(kept, u8::from(bits >= 1 << 14));
    }
    assert!(memory.slice(s![.., .., .., 1..;2]).iter().all(|&gap| gap == u8::MAX));
}

#[test]
fn a_nan_in_a_query_shows_in_its_row_only() {
    for got in everything(|x, _| x.q[[0, 40, 2, 3]] = f64::NAN).iter().flat_map(run_each) {
        for ((_, row, head, _), out) in got.out.indexed_iter() {
            assert_eq!(out.is_nan(), (row, head) == (40, 2));
        }
    }
}
