//! Biases, masks and sinks at the ends of their ranges.

use flash_attn_hip::conformance::{
    Call, FLOAT_DTYPES, Kind, Options, Random, Shape, download, upload,
};
use flash_attn_hip::ndarray::{arr1, s};
use flash_attn_hip::{Attention, Backward, DType, Dropout, Saved, Stream, Tensor, bf16, f16};

use crate::{judged, random_call, streams, takes_large_calls};

/// A call in each dtype with each dtype of bias, whose bias is the lowest value in a part.
fn with_lowest_bias(rows: std::ops::Range<usize>, keys: usize) -> Vec<Call> {
    let pairs = [
        (DType::F16, false, f64::from(f16::MIN)),
        (DType::BF16, false, bf16::MIN.into()),
        (DType::F16, true, f32::MIN.into()),
        (DType::F32, true, f32::MIN.into()),
    ];
    let call = |(dtype, bias_is_fp32, lowest)| {
        let mut bias = Random::new(1).normals((1, 1, 64, 200));
        bias.slice_mut(s![.., .., rows.clone(), ..keys]).fill(lowest);
        let options = Options { bias: Some(bias), bias_is_fp32, ..Options::default() };
        random_call(dtype, Shape::new(64, 200, 64), options)
    };
    pairs.map(call).into()
}

#[test]
fn the_lowest_bias_on_the_first_keys_leaves_the_others() {
    for stream in streams() {
        for call in with_lowest_bias(0..64, 128) {
            let dv = judged(&stream, Kind::Random, &call).dv;
            assert!(dv.slice(s![.., ..128, .., ..]).iter().all(|&x| x == 0.0), "{stream:?}");
        }
    }
}

#[test]
fn the_lowest_bias_on_a_whole_row_does_not_hide_it() {
    for stream in streams() {
        for call in with_lowest_bias(37..38, 200) {
            let out = judged(&stream, Kind::Extreme, &call).out;
            assert!(out.slice(s![0, 37, 0, ..]).iter().all(|x| x.is_normal()), "{stream:?}");
        }
    }
}

#[test]
fn a_zero_tiny_or_negative_scale_keeps_masks_biases_and_sinks() {
    let random = &mut Random::new(1);
    let mask = random.normals((1, 1, 20, 70)).mapv(|x| u8::from(x < 0.5));
    let bias = random.normals((1, 1, 20, 70)).mapv(|x| if x < 1.0 { x } else { f64::NEG_INFINITY });
    let with_sink = Options { sinks: Some(arr1(&[2.0])), ..Options::default() };
    let options = [
        Options { window: [Some(9), Some(3)], ..with_sink.clone() },
        Options { mask: Some(mask.clone()), ..with_sink.clone() },
        Options { bias: Some(bias), ..Options::default() },
        Options { mask: Some(mask), softcap: Some(2.0), ..with_sink },
    ];
    for (stream, dtype) in streams().iter().flat_map(|s| FLOAT_DTYPES.map(|dtype| (s, dtype))) {
        for (options, scale) in options.iter().flat_map(|o| [0.0, 1e-30, -0.2].map(|s| (o, s))) {
            let call = random_call(dtype, Shape::new(20, 70, 32), options.clone());
            judged(stream, Kind::Extreme, &call.scale(Some(scale)));
        }
    }
}

#[test]
fn the_gradient_of_a_bias_needs_no_workspace_beyond_the_bias_and_the_limit() {
    const SHAPE: [usize; 4] = [4, 1024, 8, 16];
    for stream in streams() {
        let zeros = |dtype, shape: [usize; 4]| Tensor::zeros(&stream, dtype, &shape).unwrap();
        let [x, mut dq, mut dk, mut dv] = [SHAPE; 4].map(|shape| zeros(DType::BF16, shape));
        let state = zeros(DType::F32, [4, 8, 1024, 2]);
        for shape in [[1, 1, 1024, 1024], [1, 8, 1024, 1024], [4, 1, 1, 1024], [1, 8, 1024, 1]] {
            let [bias, mut dbias] = [shape; 2].map(|shape| zeros(DType::BF16, shape));
            // A GPU's splits count against the limit, and come on top.
            for limit in [0, 1 << 20] {
                let attention = Attention::new(&x, &x, &x).bias(&bias).workspace_limit(limit);
                let pass = Backward::new(Saved::new(&x, &state, &x), &mut dq, &mut dk, &mut dv);
                let without = attention.workspace_size(&stream, &pass).unwrap();
                let with = attention.workspace_size(&stream, &pass.dbias(&mut dbias)).unwrap();
                let bytes = 2 * shape.iter().product::<usize>() + limit;
                assert!(
                    with <= without + bytes,
                    "{with} after {without} for {shape:?} on {stream:?}"
                );
            }
        }
    }
}

/// Fills a mask by dropout and a bias by the gradient of another, and attends with both. So the
/// host never copies their tensors, of which only the rows are touched.
fn attend_with_rows_apart(stream: &Stream, row_stride: usize) -> Vec<f64> {
    const SHAPE: [usize; 4] = [1, 1, 3, 3];
    let strides = [0, 0, row_stride as isize, 1];
    let buffer = |dtype| Tensor::zeros(stream, dtype, &[2 * row_stride + 3]).unwrap();
    let (mut mask, mut bias) = (buffer(DType::U8), buffer(DType::BF16));
    let random =
        |shape| upload(stream, DType::BF16, &Random::new(0).normals::<[_; 4]>(shape)).unwrap();
    let [x, mut dq, mut dk, mut dv] = [[1, 3, 1, 8]; 4].map(random);

    let written = mask.strided_mut(0, &SHAPE, &strides).unwrap();
    Dropout::new(0.3, 1).write_mask(stream, written).unwrap();
    let dense_bias = random(SHAPE);
    let attention = Attention::new(&x, &x, &x).scale(0.1).bias(&dense_bias);
    let output = attention.forward(stream).unwrap();
    let pass = Backward::new(Saved::new(&output.out, &output.state, &x), &mut dq, &mut dk, &mut dv);
    attention.run(stream, pass.dbias(bias.strided_mut(0, &SHAPE, &strides).unwrap())).unwrap();

    let [mask, bias] = [&mask, &bias].map(|x| x.strided(0, &SHAPE, &strides).unwrap());
    let attention = attention.mask(mask).bias(bias);
    let output = attention.forward(stream).unwrap();
    let gradients = attention.backward(stream, &output, &x).unwrap();
    let results = [output.out, gradients.dq, gradients.dk];
    results.iter().flat_map(|result| download(stream, result).unwrap()).collect()
}

#[test]
fn a_bias_and_a_mask_may_span_more_elements_than_32_bits_count() {
    for stream in streams() {
        let far = (1 << 30) + 1;
        assert_eq!(attend_with_rows_apart(&stream, far), attend_with_rows_apart(&stream, 3));
    }
}

/// Autograd gives such a NaN where it merges two LSEs of -inf.
#[test]
fn a_nan_gradient_on_the_lse_of_an_empty_row_has_no_effect() {
    for stream in streams() {
        for bias in [None, Some(Random::new(1).normals((1, 1, 8, 4)))] {
            let [with_nan, with_zero] = [f64::NAN, 0.0].map(|on_empty_rows| {
                let mut dlse = Random::new(2).normals((1, 1, 8));
                dlse.slice_mut(s![.., .., ..4]).fill(on_empty_rows);
                let options =
                    Options { dlse: Some(dlse), bias: bias.clone(), ..Options::default() };
                random_call(DType::BF16, Shape::new(8, 4, 32).causal(), options)
            });
            let expected = judged(&stream, Kind::Random, &with_zero);
            assert!(with_nan.run(&stream).unwrap().is_identical_to(&expected), "{stream:?}");
            assert!(with_nan.exact().unwrap().is_identical_to(&with_zero.exact().unwrap()));
        }
    }
}

#[test]
fn an_infinite_sink_shows_and_the_lowest_one_is_still_a_sink() {
    for stream in streams() {
        let sinks = Some(arr1(&[f64::INFINITY, f32::MIN.into()]));
        let shape = Shape::new(8, 4, 32).heads(2, 2).causal();
        let call = random_call(DType::BF16, shape, Options { sinks, ..Options::default() });
        let results = call.run(&stream).unwrap();
        assert!(results.out.slice(s![0, 4.., 0, ..]).iter().all(|x| x.is_nan()), "{stream:?}");
        assert!(results.lse.slice(s![0, 1, ..]).iter().all(|x| x.is_finite()), "{stream:?}");
    }
}

/// A GPU widens the patches of the gradient once there are two for each multiprocessor.
#[test]
fn the_gradient_of_a_bias_is_right_in_patches_of_every_width() {
    for stream in streams() {
        let processors = stream.device().info().processors;
        let heads = if takes_large_calls(&stream) { processors } else { processors.min(32) };
        for keys in [100, 150] {
            let bias = Some(Random::new(1).normals((1, heads, 3, keys)));
            let shape = Shape::new(3, keys, 8).heads(heads, 1);
            let call = random_call(DType::F16, shape, Options { bias, ..Options::default() });
            judged(&stream, Kind::Random, &call);
        }
    }
}
