//! Asks a device about both edges of every entry of the kernel table, and then makes the call.

use std::ops::RangeInclusive;

use flash_attn_hip::conformance::{
    BandSize, Cache, Call, FLOAT_DTYPES, FP8_DTYPES, Inputs, Kind, Limits, Options, Pattern,
    Random, Shape, Slots,
};
use flash_attn_hip::ndarray::{Array4, ArrayD};
use flash_attn_hip::table::{
    HEAD_DIM_BUCKETS, INFERENCE_BUCKETS, MAX_HEAD_DIM, MAX_LATENT_DIM, value_dim_of,
};
use flash_attn_hip::{
    Attention, Backward, CacheLayout, DType, Device, Dropout, Error, Forward, Partial, Saved,
    Stream, Tensor, Workload, merge,
};

use crate::common;

const OTHER_DTYPES: [DType; 3] = [DType::U8, DType::I32, DType::U64];
const TOO_WIDE: usize = MAX_HEAD_DIM + 1;
const OTHER_DIMS: [[usize; 2]; 6] =
    [[0, 0], [0, 64], [64, 0], [TOO_WIDE, TOO_WIDE], [TOO_WIDE, 64], [64, TOO_WIDE]];

/// The head dims of `k` and `v` that fill each bucket, or that only just need it, with the bucket.
fn valid_dims() -> Vec<([usize; 2], usize)> {
    let edges = |dims: RangeInclusive<usize>| {
        let (first, bucket) = dims.into_inner();
        let (narrower, values) = (value_dim_of(first - 1), value_dim_of(bucket));
        let by_values = (narrower < values).then_some([3, narrower + 1]);
        [[bucket, values], [first, 2]].into_iter().chain(by_values).map(move |dims| (dims, bucket))
    };
    common::head_dims_of(HEAD_DIM_BUCKETS).flat_map(edges).collect()
}

/// The same for the decode and fp8 kernels, and head dims that are in no bucket, with a 0.
fn inference_dims() -> impl Iterator<Item = ([usize; 2], usize)> {
    let edges = |dims: RangeInclusive<usize>| {
        let (first, bucket) = dims.into_inner();
        [[bucket, 1], [3, first], [first, bucket]].map(|dims| (dims, bucket))
    };
    let others = [([MAX_HEAD_DIM; 2], MAX_HEAD_DIM), ([TOO_WIDE, 8], 0)];
    common::head_dims_of(INFERENCE_BUCKETS).flat_map(edges).chain(others)
}

/// How many of the walk's workloads a device with all the kernels accepts.
pub fn valid_workloads() -> usize {
    FLOAT_DTYPES.len() * valid_dims().len()
}

fn has_kernels(device: &Device) -> bool {
    device.supports(Workload::new(DType::F16, 1)).is_ok()
}

/// Returns how many workloads the device accepts.
pub fn walk(device: &Device) -> usize {
    let stream = &Stream::new(device).unwrap();
    let mut accepted = 0;
    for dtype in FLOAT_DTYPES.into_iter().chain(OTHER_DTYPES) {
        let wanted = |bucket| common::runs_bucket(device, bucket);
        let valid = valid_dims().into_iter().map(|(dims, bucket)| (dims, wanted(bucket)));
        for (dims, is_wanted) in valid.chain(OTHER_DIMS.map(|dims| (dims, true))) {
            let answer = device.supports(Workload::new(dtype, dims[0]).value_dim(dims[1]));
            accepted += usize::from(answer.is_ok());
            match answer {
                Ok(()) if is_wanted => assert_right(stream, dtype, dims),
                Ok(()) => {}
                Err(refusal) => assert_refused(stream, dtype, dims, &refusal),
            }
        }
    }
    walk_inference(stream);
    walk_latent(stream);
    if accepted > 0 {
        assert_eq!(utility_results(stream), utility_results(&Stream::new(&Device::cpu()).unwrap()));
    }
    accepted
}

/// The same for every pair of a dtype and a cache's, and for the fp8 forward pass.
fn walk_inference(stream: &Stream) {
    let device = stream.device();
    let all = || FLOAT_DTYPES.into_iter().chain(FP8_DTYPES).chain([DType::U8]);
    let own_fp8 = match device.info().arch.as_str() {
        "gfx942" => Some(DType::F8E4M3Fnuz),
        "gfx950" | "gfx1200" | "gfx1201" => Some(DType::F8E4M3),
        _ => None,
    };
    let caches = all().flat_map(|dtype| all().map(move |cache| (dtype, Some(cache))));
    for (dtype, cache) in caches.chain(FP8_DTYPES.map(|dtype| (dtype, None))) {
        let is_valid = cache.map_or(own_fp8 == Some(dtype), |x| {
            FLOAT_DTYPES.contains(&dtype) && (x == dtype || x.is_fp8())
        });
        for ([head_dim, value_dim], bucket) in inference_dims() {
            let workload = Workload::new(dtype, head_dim).value_dim(value_dim);
            let answer = device.supports(cache.map_or(workload, |cache| workload.cached(cache)));
            let label = format!("{dtype}, {cache:?}, {head_dim} on {}", common::label(device));
            assert_eq!(answer.is_ok(), has_kernels(device) && is_valid && bucket > 0, "{label}");
            if let Err(refusal) = answer {
                let zeros = |dtype, dim| Tensor::zeros(stream, dtype, &[1, 2, 1, dim]).unwrap();
                let (q, [k, v]) = (
                    zeros(dtype, head_dim),
                    [head_dim, value_dim].map(|dim| zeros(cache.unwrap_or(dtype), dim)),
                );
                let attention = cache
                    .iter()
                    .fold(Attention::new(&q, &k, &v), |x, _| x.cached(CacheLayout::new()));
                assert_eq!(attention.forward(stream).map(drop), Err(refusal), "{label}");
            } else if common::runs_bucket(device, bucket) {
                // A group of 12 has too many rows for the decode kernel of one wave.
                let heads = if head_dim == 3 { 12 } else { 1 };
                let shape = Shape::new(3, 40, head_dim).heads(heads, 1).causal();
                let call = Call::new(
                    shape,
                    Inputs::with_value_dim(dtype, shape, value_dim, &mut Random::new(0)),
                );
                let through = |dtype: DType| Cache {
                    fp8: dtype.is_fp8().then_some(dtype),
                    appended: Some(3),
                    splits: Some(2),
                    ..Cache::default()
                };
                assert_passes(
                    stream,
                    &cache
                        .map_or_else(
                            || call.clone().descaled(),
                            |x| call.clone().through(through(x)),
                        )
                        .unwrap(),
                );
            }
        }
    }
}

/// The same for latent caches.
fn walk_latent(stream: &Stream) {
    let (device, widest) = (stream.device(), [MAX_LATENT_DIM, MAX_HEAD_DIM]);
    let all = || FLOAT_DTYPES.into_iter().chain(FP8_DTYPES).chain([DType::U8]);
    let valid_dims = [widest, [1, 1], [MAX_HEAD_DIM; 2]];
    let other_dims = [[MAX_LATENT_DIM + 1, 8], [MAX_LATENT_DIM, TOO_WIDE], [8, 9], [8, 0]];
    for (dtype, cache) in all().flat_map(|dtype| all().map(move |cache| (dtype, cache))) {
        for dims @ [head_dim, value_dim] in valid_dims.into_iter().chain(other_dims) {
            let is_scaled = dtype == DType::BF16
                && matches!(cache, DType::U8 | DType::F8E4M3)
                && dims == widest;
            let is_plain =
                FLOAT_DTYPES.contains(&dtype) && cache == dtype && valid_dims.contains(&dims);
            let answer =
                device.supports(Workload::new(dtype, head_dim).value_dim(value_dim).latent(cache));
            let label = format!("{dtype}, {cache}, {dims:?} on {}", common::label(device));
            let is_valid = (is_plain || is_scaled) && has_kernels(device);
            assert_eq!(answer.is_ok(), is_valid, "{label}");

            if let Err(refusal) = answer {
                let zeros = |dtype, dim| Tensor::zeros(stream, dtype, &[1, 2, 1, dim]).unwrap();
                let (q, tokens) =
                    (zeros(dtype, head_dim), zeros(cache, if is_scaled { 656 } else { head_dim }));
                let result = Attention::latent(&q, &tokens, value_dim).forward(stream);
                assert_eq!(result.map(drop), Err(refusal), "{label}");
            } else if common::runs_bucket(device, MAX_HEAD_DIM) {
                let shape = Shape::new(2, 40, head_dim).heads(5, 1);
                let inputs = Inputs::with_value_dim(dtype, shape, value_dim, &mut Random::new(0));
                let (fp8, slots) = (is_scaled.then_some(DType::F8E4M3), Slots::Paged(16));
                let cache = Cache { is_latent: true, fp8, slots, ..Cache::default() };
                assert_passes(stream, &Call::new(shape, inputs).through(cache).unwrap());
            }
        }
    }
}

fn assert_passes(stream: &Stream, call: &Call) {
    let judged = call.run(stream).and_then(|got| Limits::new(Kind::Random).judge(call, &got));
    let is_right = judged.as_ref().is_ok_and(|verdict| verdict.passed());
    assert!(is_right, "{}: {call}\n  {judged:?}", common::label(stream.device()));
}

/// The results of the kernels that small calls do not launch: a dropout mask, and the mean of two
/// outputs as a merge of equal weights. It also has a mask surveyed.
fn utility_results(stream: &Stream) -> (ArrayD<u8>, ArrayD<f32>) {
    let (shape, random) = (Shape::new(17, 130, 128), &mut Random::new(0));
    let mask = Some(Array4::from_shape_fn((1, 1, 1, 130), |(.., key)| u8::from(key >= 70)));
    let call = Call::new(shape, Inputs::random(DType::BF16, shape, random));
    assert_passes(stream, &call.with(Options { mask, ..Options::default() }).unwrap());

    let mask = Dropout::new(0.5, 1).mask(stream, [1, 1, 3, 9]).unwrap();
    let filled = |x: f32| Tensor::from_array(stream, &Array4::from_elem((1, 3, 1, 8), x)).unwrap();
    let [first, second, mut merged] = [1.0, 2.0, f32::NAN].map(filled);
    let lse = Tensor::zeros(stream, DType::F32, &[1, 1, 3]).unwrap();
    let parts = [&first, &second].map(|out| Partial::new(out, &lse));
    merge(stream, &parts, Forward::new(&mut merged)).unwrap();
    (mask.to_array(stream).unwrap(), merged.to_array(stream).unwrap())
}

/// Runs the plain, the general and the sparse kernels, each with all the results that it has.
fn assert_right(stream: &Stream, dtype: DType, [head_dim, value_dim]: [usize; 2]) {
    let (shape, random) = (Shape::new(11, 19, head_dim).causal(), &mut Random::new(0));
    let plain = Options { sinks: Some(random.normals(1)), ..Options::default() };
    let bias = Some(random.normals((1, 1, shape.queries, shape.keys)));
    let general = Options { bias, softcap: Some(3.0), dropout: Some((0.2, 1)), ..plain.clone() };
    let visible = random.blocks([1, 1, shape.queries, shape.keys], 4);
    let sparse =
        Options { block_lists: Some(Pattern { block_size: 64, visible }), ..plain.clone() };
    for options in [plain, general, sparse] {
        let inputs = Inputs::with_value_dim(dtype, shape, value_dim, random);
        let call = Call::new(shape, inputs).with(options).unwrap();
        let five_products = call.with_five_products(stream.device(), BandSize::Planned);
        let split = (head_dim == 3).then(|| call.clone().in_splits(2));
        [call]
            .iter()
            .chain(&five_products)
            .chain(&split)
            .for_each(|call| assert_passes(stream, call));
    }
}

fn assert_refused(
    stream: &Stream,
    dtype: DType,
    [head_dim, value_dim]: [usize; 2],
    refusal: &Error,
) {
    let zeros = |dim| Tensor::zeros(stream, dtype, &[1, 2, 1, dim]).unwrap();
    let [k, mut dq, mut dk] = [head_dim; 3].map(zeros);
    let [v, mut out, mut dv] = [value_dim; 3].map(zeros);
    let state = Tensor::zeros(stream, DType::F32, &[1, 1, 2, 2]).unwrap();
    let plain = Attention::new(&k, &k, &v);
    for attention in [plain.clone().softcap(3.0), plain] {
        let backward = Backward::new(Saved::new(&v, &state, &v), &mut dq, &mut dk, &mut dv);
        let answers = [
            attention.forward(stream).map(drop),
            attention.run(stream, Forward::new(&mut out)),
            attention.workspace_size(stream, &backward).map(drop),
            attention.run(stream, backward),
        ];
        for answer in answers {
            assert_eq!(answer.as_ref(), Err(refusal), "{}", common::label(stream.device()));
        }
    }
}
