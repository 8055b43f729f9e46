//! Every code of both encodings, and the error of the fp8 forward pass.

use flash_attn_hip::conformance::{
    Call, FLOAT_DTYPES, FP8_DTYPES, Inputs, Kind, Limits, Options, Random, Shape, download, upload,
};
use flash_attn_hip::ndarray::{Array4, s};
use flash_attn_hip::{
    Attention, CacheLayout, DType, Device, Error, F8E4M3, F8E4M3Fnuz, Stream, Tensor, Workload,
};

use crate::common;

fn value_of(dtype: DType, code: usize) -> f64 {
    let code = code as u8;
    if dtype == DType::F8E4M3 {
        F8E4M3::from_bits(code).into()
    } else {
        F8E4M3Fnuz::from_bits(code).into()
    }
}

/// With one key, the output is its value.
#[test]
fn every_code_in_a_cache_is_widened_exactly() {
    for device in common::devices() {
        let stream = &Stream::new(&device).unwrap();
        for (dtype, fp8) in FLOAT_DTYPES.into_iter().flat_map(|x| FP8_DTYPES.map(|fp8| (x, fp8))) {
            let mut values =
                Array4::from_shape_fn((3, 1, 1, 128), |(s, .., n)| value_of(fp8, s * 128 + n));
            values.mapv_inplace(|x| if x.is_nan() { 0.0 } else { x });
            values[[2, 0, 0, 77]] = f64::NAN;
            let [q, k] =
                [dtype, fp8].map(|dtype| Tensor::zeros(stream, dtype, values.shape()).unwrap());
            let v = upload(stream, fp8, &values).unwrap();
            let out =
                Attention::new(&q, &k, &v).cached(CacheLayout::new()).forward(stream).unwrap().out;
            let (out, numbers) = (download(stream, &out).unwrap(), s![..2, .., .., ..]);
            let label = format!("{fp8} to {dtype} on {}", common::label(&device));
            assert!(
                out.slice(numbers) == values.slice(numbers) && out[[2, 0, 0, 77]].is_nan(),
                "{label}"
            );
        }
    }
}

#[test]
fn appending_rounds_like_the_host_at_every_tie() {
    for device in common::devices() {
        let stream = &Stream::new(&device).unwrap();
        for fp8 in FP8_DTYPES {
            let mut values = Array4::from_shape_fn((1, 4, 1, 128), |(_, token, _, n)| {
                let middle = value_of(fp8, n).midpoint(value_of(fp8, n + 1));
                middle * [1.0, -1.0, 1.0 + 1e-6, 1.0 - 1e-6][token]
            });
            for (token, extreme) in [1e30, -1e30, f64::INFINITY, -1e-30].into_iter().enumerate() {
                values[[0, token, 0, 127]] = extreme;
            }
            let (x, q) = (
                upload(stream, DType::F32, &values).unwrap(),
                Tensor::zeros(stream, DType::F32, &[1, 0, 1, 128]).unwrap(),
            );
            let [mut k_cache, mut v_cache] =
                [(); 2].map(|()| Tensor::zeros(stream, fp8, values.shape()).unwrap());
            Attention::new(&q, &x, &x)
                .cached(CacheLayout::new().common_length(0))
                .append(stream, &mut k_cache, &mut v_cache)
                .unwrap();
            let [got, expected] = [k_cache, upload(stream, fp8, &values).unwrap()]
                .map(|x| download(stream, &x).unwrap().mapv(f64::to_bits));
            assert_eq!(got, expected, "{fp8} on {}", common::label(&device));
        }
    }
}

/// Each usable GPU that has the fp8 forward pass, with its encoding.
fn fp8_gpus() -> Vec<(Device, DType)> {
    let pairs = common::usable_gpus()
        .into_iter()
        .flat_map(|gpu| FP8_DTYPES.map(|dtype| (gpu.clone(), dtype)));
    let gpus: Vec<_> =
        pairs.filter(|(gpu, dtype)| gpu.supports(Workload::new(*dtype, 128)).is_ok()).collect();
    if gpus.is_empty() {
        common::skip("on the fp8 forward pass: it needs gfx942, gfx950 or gfx12");
    }
    gpus
}

#[test]
fn the_forward_pass_has_the_plain_options() {
    let shape = Shape::new(140, 200, 104).heads(2, 1).causal();
    let mut packed = Options { window: [Some(90), None], ..Options::default() };
    packed.pack(&[(70, 130), (0, 5), (66, 60)]);
    for (gpu, dtype) in fp8_gpus() {
        for (options, scale) in
            [(packed.clone(), -0.1), (Options::default(), 0.0), (Options::default(), 0.3)]
        {
            let call = Call::new(shape, Inputs::random(dtype, shape, &mut Random::new(0)))
                .scale(Some(scale));
            let call = call.with(options).and_then(Call::descaled).unwrap();
            let results = call.run(&Stream::new(&gpu).unwrap()).unwrap();
            let verdict = Limits::new(Kind::Random).judge(&call, &results).unwrap();
            assert!(verdict.passed(), "{}: {call}\n{verdict}", common::label(&gpu));
        }
    }
}

#[test]
fn extreme_descales_stay_finite() {
    let tiny = |stream: &Stream| Tensor::from_array(stream, &[f32::MIN_POSITIVE]).unwrap();
    for device in common::devices() {
        let stream = &Stream::new(&device).unwrap();
        let (x, tiny) = (
            upload(stream, DType::BF16, &Array4::from_elem((1, 1, 1, 128), -5.0)).unwrap(),
            tiny(stream),
        );
        let [mut k, mut v] =
            [(); 2].map(|()| Tensor::zeros(stream, DType::F8E4M3, x.shape()).unwrap());
        let attention = Attention::new(&x, &x, &x).cached(CacheLayout::new().common_length(0));
        attention.k_descale(&tiny).append(stream, &mut k, &mut v).unwrap();
        assert!(download(stream, &k).unwrap().iter().all(|&x| x == -448.0));
    }
    for (gpu, dtype) in fp8_gpus() {
        let stream = &Stream::new(&gpu).unwrap();
        let (x, tiny) =
            (upload(stream, dtype, &Array4::ones((1, 3, 1, 128))).unwrap(), tiny(stream));
        let attention = Attention::new(&x, &x, &x).causal(true).q_descale(&tiny).k_descale(&tiny);
        assert!(
            download(stream, &attention.forward(stream).unwrap().out)
                .unwrap()
                .iter()
                .all(|&x| x == 1.0)
        );
    }
}

#[test]
fn the_forward_pass_refuses_what_it_lacks() {
    for (gpu, dtype) in fp8_gpus() {
        let stream = &Stream::new(&gpu).unwrap();
        let other = FP8_DTYPES.into_iter().find(|&other| other != dtype).unwrap();
        let [x, y] =
            [dtype, other].map(|dtype| Tensor::zeros(stream, dtype, &[1, 1, 1, 128]).unwrap());
        let output = Attention::new(&x, &x, &x).forward(stream).unwrap();
        let refusals = [
            ("k", Attention::new(&x, &y, &x).forward(stream).map(drop)),
            ("softcap", Attention::new(&x, &x, &x).softcap(5.0).forward(stream).map(drop)),
            ("dout", Attention::new(&x, &x, &x).backward(stream, &output, &output.out).map(drop)),
        ];
        for (culprit, refusal) in refusals {
            assert!(
                matches!(refusal, Err(Error::InvalidArgument { argument, .. }) if argument == culprit),
                "{refusal:?}"
            );
        }
    }
}
