//! Packed and padded sequences, and windows.

use flash_attn_hip::conformance::{
    Call, FLOAT_DTYPES, Kind, Options, Placement, Random, Shape, download, upload,
};
use flash_attn_hip::ndarray::{Array4, arr1, s};
use flash_attn_hip::{Attention, Backward, DType, Device, Error, Forward, Saved, Stream, Tensor};

use crate::{
    common, judged, random_call, random_inputs, streams, takes_huge_calls, takes_large_calls,
};

/// The options as they are, and with one that needs the general kernels.
fn on_both_kernels(options: Options) -> [Options; 2] {
    [options.clone(), Options { softcap: Some(30.0), ..options }]
}

fn packed(queries: &[i32], keys: &[i32]) -> Options {
    Options { packed: Some([queries.into(), keys.into()]), ..Options::default() }
}

/// Whether each row of the first sequence is all zeros, as a digit: 0 if so.
fn rows(tensor: &Array4<f64>) -> String {
    let rows = tensor.slice(s![0, .., .., ..]).into_outer_iter();
    rows.map(|row| if row.iter().all(|&x| x == 0.0) { '0' } else { '1' }).collect()
}

#[test]
fn keys_without_queries_have_zero_gradients() {
    for stream in streams() {
        for options in on_both_kernels(packed(&[0, 0, 4], &[0, 4, 8])) {
            let call = random_call(DType::BF16, Shape::new(4, 8, 32), options);
            let results = judged(&stream, Kind::Random, &call);
            assert_eq!([rows(&results.dk), rows(&results.dv)], ["00001111"; 2]);
        }
    }
}

#[test]
fn a_sequence_without_keys_and_rows_past_the_last_sequence_are_zero() {
    for stream in streams() {
        for options in on_both_kernels(packed(&[0, 2, 5], &[0, 0, 4])) {
            let call = random_call(DType::F16, Shape::new(8, 6, 32), options);
            let results = judged(&stream, Kind::Random, &call);
            assert_eq!([rows(&results.out), rows(&results.dq)], ["00111000"; 2]);
            assert_eq!([rows(&results.dk), rows(&results.dv)], ["111100"; 2]);
        }
    }
}

#[test]
fn rows_far_from_any_sequence_are_zero() {
    let layouts =
        [packed(&[0], &[0]), packed(&[300, 310], &[290, 295]), packed(&[600; 3], &[0; 3])];
    for stream in streams() {
        for options in layouts.iter().cloned().flat_map(on_both_kernels) {
            judged(
                &stream,
                Kind::Random,
                &random_call(DType::BF16, Shape::new(600, 600, 8), options),
            );
        }
    }
}

#[test]
fn very_many_packed_sequences() {
    for stream in streams() {
        let count = if takes_huge_calls(&stream) { 80_000 } else { 70 };
        let mut options = Options::default();
        options.pack(&vec![(16, 16); count]);
        let shape = Shape::new(16 * count, 16 * count, 4).causal();
        judged(&stream, Kind::Random, &random_call(DType::BF16, shape, options));
    }
}

#[test]
fn very_many_sequences_or_heads() {
    for stream in streams() {
        let many = if takes_huge_calls(&stream) { 65_536 } else { 19 };
        for (batch, heads) in [(many, 1), (1, many)] {
            let random = &mut Random::new(1);
            let options = Options {
                bias: Some(random.normals((batch, heads, 1, 3))),
                sinks: Some(random.normals(heads)),
                used_keys: Some((0..batch).map(|_| random.pick(&[2, 3])).collect()),
                dropout: Some((0.25, 7)),
                ..Options::default()
            };
            let shape = Shape::new(2, 3, 4).batch(batch).heads(heads, heads);
            judged(&stream, Kind::Random, &random_call(DType::F16, shape, options));
        }
    }
}

#[test]
fn an_unlimited_window_is_full_attention() {
    for stream in streams() {
        let run = |window| {
            let options = Options { window, ..Options::default() };
            let call = random_call(DType::BF16, Shape::new(70, 90, 32), options);
            judged(&stream, Kind::Random, &call)
        };
        let full = run([None; 2]);
        for limit in [usize::MAX, u32::MAX as usize, i32::MAX as usize] {
            assert!(run([Some(limit); 2]).is_identical_to(&full), "{limit} on {stream:?}");
        }
    }
}

#[test]
fn a_nan_in_a_query_shows_and_stays_in_its_sequence_and_head() {
    let shape = Shape::new(40, 40, 32).heads(2, 2);
    let sinks = Some(arr1(&[1.0, 2.0]));
    let options = Options { sinks, ..packed(&[0, 11, 25, 40], &[0, 13, 20, 40]) };
    for (stream, dtype) in streams().iter().flat_map(|s| FLOAT_DTYPES.map(|dtype| (s, dtype))) {
        for options in on_both_kernels(options.clone()) {
            let mut inputs = random_inputs(dtype, shape);
            inputs.q[[0, 11, 1, 5]] = f64::NAN;
            let call = Call::new(shape, inputs).with(options).unwrap();
            let out = judged(stream, Kind::Random, &call).out;
            assert_eq!(out.iter().filter(|x| x.is_nan()).count(), 32, "{stream:?}");
        }
    }
}

const ROWS: usize = 70;
const VALID_STARTS: [i32; 4] = [0, 20, 40, 70];
const VALID_LENGTHS: [i32; 3] = [20, 20, 30];
const GARBAGE_STARTS: [[i32; 4]; 6] = [
    [0, 20, 40, 71],
    [-1, 20, 40, 70],
    [0, 40, 20, 70],
    [70, 0, 70, 0],
    [0, i32::MAX, i32::MIN, i32::MAX],
    [i32::MIN, 0, 1 << 30, -1],
];
const GARBAGE_LENGTHS: [[i32; 3]; 3] = [[20, 20, 71], [-1, 20, 30], [i32::MAX, i32::MIN, 1 << 30]];

/// The name of an argument, and indices of which only that one is wrong: the `cu_seqlens` of the
/// queries and the keys, then their used lengths. The longest sequence of the bias is 30.
fn garbage() -> Vec<(&'static str, [Vec<i32>; 4])> {
    let valid = [&VALID_STARTS[..], &VALID_STARTS, &VALID_LENGTHS, &VALID_LENGTHS].map(Vec::from);
    let names = ["cu_seqlens_q", "cu_seqlens_k", "used_queries", "used_keys"];
    let mut all = Vec::new();
    for side in 0..2 {
        let starts = GARBAGE_STARTS.map(|starts| (side, Vec::from(starts)));
        let lengths = GARBAGE_LENGTHS.map(|lengths| (2 + side, Vec::from(lengths)));
        for (argument, wrong) in starts.into_iter().chain(lengths) {
            let mut indices = valid.clone();
            indices[argument] = wrong;
            all.push((names[argument], indices));
        }
        let mut longer_than_the_bias = valid.clone();
        longer_than_the_bias[side] = vec![0, 1, 2, 70];
        longer_than_the_bias[2 + side] = vec![1, 1, 68];
        all.push((names[side], longer_than_the_bias));
    }
    all
}

fn with_indices<'a>(attention: Attention<'a>, indices: &'a [Tensor; 4]) -> Attention<'a> {
    attention.packed(&indices[0], &indices[1]).used_queries(&indices[2]).used_keys(&indices[3])
}

#[test]
fn garbage_indices_are_an_error_on_the_cpu_before_any_write() {
    let stream = &Stream::new(&Device::cpu()).unwrap();
    let random =
        |shape| upload(stream, DType::F32, &Random::new(0).normals::<[_; 4]>(shape)).unwrap();
    let [x, mut out, mut dk, mut dv] = [[1, ROWS, 1, 8]; 4].map(random);
    let (bias, state) = (random([1, 1, 30, 30]), random([1, 1, ROWS, 2]));
    for (name, indices) in garbage() {
        let indices = indices.map(|indices| Tensor::from_array(stream, &indices).unwrap());
        let attention = with_indices(Attention::new(&x, &x, &x).bias(&bias), &indices);
        let forward = attention.run(stream, Forward::new(&mut out));
        let saved = Saved::new(&x, &state, &x);
        let backward = attention.run(stream, Backward::new(saved, &mut out, &mut dk, &mut dv));
        for result in [forward, backward] {
            let is_named =
                matches!(result, Err(Error::InvalidArgument { argument, .. }) if argument == name);
            assert!(is_named, "{name}: {result:?}");
        }
    }
    assert!([out, dk, dv].iter().all(|result| download(stream, result) == download(stream, &x)));
}

/// The simulator stops at an access outside an allocation, which a contiguous tensor fills. On any
/// GPU, a write beside a padded tensor is counted.
#[test]
fn garbage_indices_touch_no_foreign_memory_on_gpus() {
    for gpu in common::gpus() {
        let stream = &Stream::new(&gpu).unwrap();
        let mut placements = vec![Placement::Contiguous];
        placements.extend(takes_large_calls(stream).then_some(Placement::Padded));
        for (placement, is_general) in placements.into_iter().flat_map(|p| [(p, false), (p, true)])
        {
            let options = Options {
                bias: is_general.then(|| Array4::zeros((3, 1, 30, 30))),
                mask: is_general.then(|| Array4::ones((3, 1, 30, 30))),
                sinks: Some(arr1(&[0.0])),
                dlse: Some(Random::new(1).normals((1, 1, ROWS))),
                placement,
                ..packed(&VALID_STARTS, &VALID_STARTS)
            };
            let shape = Shape::new(ROWS, ROWS, 8).causal();
            let call = random_call(DType::BF16, shape, options).placed([placement; 4]);
            let staged = call.stage(stream).unwrap();
            for (_, values) in garbage() {
                let indices = values.each_ref().map(|x| Tensor::from_array(stream, x).unwrap());
                let attention = staged.attention().unwrap();
                let without_lengths = attention.clone().packed(&indices[0], &indices[1]);
                for attention in [with_indices(attention, &indices), without_lengths] {
                    let strays = staged.run(stream, &attention).map(|results| results.strays);
                    assert_eq!(strays, Ok(0), "{values:?} on {}", common::label(&gpu));
                }
            }
        }
    }
}

#[test]
fn garbage_lengths_of_a_padded_batch_touch_no_foreign_memory_on_gpus() {
    for gpu in common::gpus() {
        let stream = &Stream::new(&gpu).unwrap();
        for bias in [None, Some(Array4::zeros((3, 1, ROWS, ROWS)))] {
            let shape = Shape::new(ROWS, ROWS, 8).batch(3).causal();
            let call = random_call(DType::BF16, shape, Options { bias, ..Options::default() });
            let staged = call.stage(stream).unwrap();
            for values in GARBAGE_LENGTHS {
                let lengths = Tensor::from_array(stream, &values).unwrap();
                let attention =
                    staged.attention().unwrap().used_queries(&lengths).used_keys(&lengths);
                let strays = staged.run(stream, &attention).map(|results| results.strays);
                assert_eq!(strays, Ok(0), "{values:?} on {}", common::label(&gpu));
            }
        }
    }
}
