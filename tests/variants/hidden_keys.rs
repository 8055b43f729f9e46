//! Keys that block lists, a mask or a bias of -inf hide have the same effect on every device.

use flash_attn_hip::conformance::{Call, Kind, Options, Pattern, Shape};
use flash_attn_hip::ndarray::{Array4, s};
use flash_attn_hip::{Attention, DType, Device, Forward, Stream, Tensor};

use crate::common::{self, streams};
use crate::{judged, random_inputs};

type Way = fn(Array4<bool>) -> Options;
const LISTS: Way = |visible| Options {
    block_lists: Some(Pattern { block_size: 64, visible }),
    ..Options::default()
};
const MASK: Way = |visible| Options { mask: Some(visible.mapv(u8::from)), ..Options::default() };
const BIAS: Way = |visible| Options {
    bias: Some(visible.mapv(|x| if x { 0.0 } else { f64::NEG_INFINITY })),
    ..Options::default()
};

/// 0 × NaN would spread through any product that these took part in.
#[test]
fn a_hidden_run_of_64_takes_part_in_no_product() {
    const KEYS: usize = 680;
    // Few queries are decoded, and a window moves the start of the tiles.
    let calls =
        [(130, None, false), (130, Some(397), false), (2, None, true), (2, Some(517), true)];
    for (n, (queries, left, is_forward_only)) in calls.into_iter().enumerate() {
        for (dtype, way) in [(DType::BF16, LISTS), (DType::F16, MASK), (DType::BF16, BIAS)] {
            let with_hidden = |value: f64| {
                let shape = Shape::new(queries, KEYS, [128, 8][n % 2]).heads(2, 1);
                let mut inputs = random_inputs(dtype, shape);
                let mut visible = Array4::from_elem((1, 1, queries, KEYS), true);
                for keys in [0..64, 192..256, 320..576, 640..KEYS] {
                    visible.slice_mut(s![.., .., .., keys.clone()]).fill(false);
                    inputs.k.slice_mut(s![.., keys.clone(), .., ..]).fill(value);
                    inputs.v.slice_mut(s![.., keys, .., ..]).fill(value);
                }
                let options = Options { window: [left, None], ..way(visible) };
                let call = Call::new(shape, inputs).with(options).unwrap();
                if is_forward_only { call.forward_only() } else { call }
            };
            let (plain, poisoned) = (with_hidden(1.0), with_hidden(f64::NAN));
            for stream in streams() {
                let expected = judged(&stream, Kind::Random, &plain);
                let label = common::label(stream.device());
                assert!(
                    poisoned.run(&stream).unwrap().is_identical_to(&expected),
                    "{label}: {plain}"
                );
            }
        }
    }
}

#[test]
fn a_single_hidden_key_does_not_reach_the_output_whatever_its_score() {
    for (queries, way) in [2, 70].into_iter().flat_map(|x| [LISTS, MASK, BIAS].map(|way| (x, way)))
    {
        let with_hidden = |value: f64| {
            let shape = Shape::new(queries, 256, 8);
            let mut inputs = random_inputs(DType::BF16, shape);
            inputs.k.slice_mut(s![.., 5..;50, .., ..]).fill(value);
            let visible = Array4::from_shape_fn((1, 1, queries, 256), |(.., key)| key % 50 != 5);
            Call::new(shape, inputs).with(way(visible)).unwrap().forward_only()
        };
        for stream in streams() {
            let expected = judged(&stream, Kind::Random, &with_hidden(1.0));
            for value in [f64::NAN, f64::INFINITY] {
                let got = with_hidden(value).run(&stream).unwrap();
                assert_eq!(got.out, expected.out, "{value}, {}", common::label(stream.device()));
            }
        }
    }
}

#[test]
fn a_mask_of_keys_with_more_gaps_than_a_route_has_room_for_is_obeyed() {
    let keys = 140 * 64;
    let visible = Array4::from_shape_fn((1, 1, 1, keys), |(.., key)| key / 64 % 2 == 1);
    let call = crate::random_call(DType::BF16, Shape::new(20, keys, 8), MASK(visible));
    streams().iter().for_each(|stream| drop(judged(stream, Kind::Random, &call)));
}

#[test]
fn a_gpu_obeys_a_mask_without_the_workspace_to_survey_it() {
    for stream in common::gpus().iter().map(|gpu| Stream::new(gpu).unwrap()) {
        let x = Array4::from_shape_fn((1, 128, 1, 8), |(_, row, ..)| row as f32 / 128.0);
        let (q, x) = (x.mapv(|_| 0.0f32), x);
        let mask = Array4::from_shape_fn((1, 1, 1, 128), |(.., key)| u8::from(key == 96));
        let [q, x, mut out] = [&q, &x, &x].map(|x| Tensor::from_array(&stream, x).unwrap());
        let mask = Tensor::from_array(&stream, &mask).unwrap();
        let attention = Attention::new(&q, &x, &x).mask(&mask).batch_invariant(true);
        assert!(attention.workspace_size(&stream, &Forward::new(&mut out)).unwrap() > 0);

        let mut none = Tensor::zeros(&stream, DType::U8, &[0]).unwrap();
        attention.run_with_workspace(&stream, Forward::new(&mut out), &mut none).unwrap();
        assert!(out.to_array::<f32>(&stream).unwrap().iter().all(|&x| x == 0.75));
    }
}

/// The count is the whole process's, so this test runs in one of its own.
#[test]
fn on_a_gpu_hidden_tiles_are_not_loaded() {
    common::rerun::simulating("gfx90a", |_| {
        let stream = &Stream::new(&Device::open("hip:0".parse().unwrap()).unwrap()).unwrap();
        let accesses = |way: Way, queries: usize, one_in: usize| {
            let shown =
                |(.., query, key): (_, _, usize, usize)| key / 256 % one_in == query / 256 % one_in;
            let options = way(Array4::from_shape_fn((1, 1, queries, 2048), shown));
            let call =
                crate::random_call(DType::BF16, Shape::new(queries, 2048, 64).heads(4, 4), options);
            let before = common::simulator::global_accesses();
            if queries < 16 { call.forward_only() } else { call }.in_splits(1).run(stream).unwrap();
            (common::simulator::global_accesses() - before) as f64
        };
        for (way, queries) in [(LISTS, 512), (MASK, 512), (MASK, 1), (BIAS, 1)] {
            // The owned rows and the mask are still read in full.
            let share = accesses(way, queries, 8) / accesses(way, queries, 1);
            assert!(share < 0.5, "{share} of the accesses for an eighth, with {queries} queries");
        }
    });
}
