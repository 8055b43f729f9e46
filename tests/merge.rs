//! `merge`, against its definition in float64 and against attention over all the keys.

mod common;

use flash_attn_hip::conformance::{FLOAT_DTYPES, Random, download, round, upload};
use flash_attn_hip::ndarray::{Array3, Array4, ArrayD, Axis, Zip, s};
use flash_attn_hip::reference::Reference;
use flash_attn_hip::{
    Attention, DType, Device, Forward, Output, Partial, Saved, Stream, Tensor, merge,
};

const INFINITY: f64 = f64::INFINITY;

/// An output and its log-sum-exp.
type Values = (Array4<f64>, Array3<f64>);
type AddOptions = fn(Attention) -> Attention;

fn unwritten(stream: &Stream, dtype: DType, shape: &[usize]) -> Tensor {
    upload(stream, dtype, &ArrayD::from_elem(shape, 12345.0)).unwrap()
}

/// Every other part, and the result, have their axes reversed in memory.
fn merged(stream: &Stream, parts: &[(DType, Values)], dtype: DType) -> Values {
    let put = |index: usize, dtype, x: ArrayD<f64>| {
        upload(stream, dtype, &if index % 2 == 1 { x.reversed_axes() } else { x }).unwrap()
    };
    let tensors: Vec<_> = (parts.iter().cloned().enumerate())
        .map(|(n, (dtype, (out, lse)))| {
            (put(n, dtype, out.into_dyn()), put(n, DType::F32, lse.into_dyn()))
        })
        .collect();
    let partials: Vec<_> = (tensors.iter().enumerate())
        .map(|(index, (out, lse))| match index % 2 {
            0 => Partial::new(out, lse),
            _ => Partial::new(
                out.view().permute(&[3, 2, 1, 0]).unwrap(),
                lse.view().permute(&[2, 1, 0]).unwrap(),
            ),
        })
        .collect();
    let (like_out, like_lse) = &parts[0].1;
    let mut out = unwritten(stream, dtype, like_out.t().shape());
    let mut lse = unwritten(stream, DType::F32, like_lse.t().shape());
    let results = Forward::new(out.view_mut().permute(&[3, 2, 1, 0]).unwrap());
    merge(stream, &partials, results.lse(lse.view_mut().permute(&[2, 1, 0]).unwrap())).unwrap();
    let [out, lse] = [out, lse].map(|x| download(stream, &x).unwrap().reversed_axes());
    (out.into_dimensionality().unwrap(), lse.into_dimensionality().unwrap())
}

/// For finite values of a moderate size.
fn by_definition(parts: &[(DType, Values)]) -> Values {
    let sum = parts.iter().map(|(_, (_, lse))| lse.exp()).reduce(|a, b| a + b).unwrap();
    let share =
        |lse: &Array3<f64>| (lse.exp() / &sum).permuted_axes([0, 2, 1]).insert_axis(Axis(3));
    let out = parts.iter().map(|(_, (out, lse))| out * &share(lse)).reduce(|a, b| a + b);
    (out.unwrap(), sum.ln())
}

#[test]
fn any_parts_are_summed_in_fp32_and_rounded_once() {
    let sizes = [
        (1, [1, 1, 1, 1]),
        (2, [2, 5, 3, 59]),
        (3, [1, 3, 2, 300]),
        (Partial::MAX_PER_MERGE, [1, 24, 3, 64]),
        (2, [1, 0, 2, 8]),
        (2, [1, 3, 2, 0]),
    ];
    for stream in common::streams() {
        let mut random = Random::new(0);
        for ((count, shape), dtype) in sizes.into_iter().zip(FLOAT_DTYPES.into_iter().cycle()) {
            let part = |_| {
                let dtype = random.pick(&FLOAT_DTYPES);
                let out = random.normals(shape).mapv(|x| round(dtype, x));
                let lse = random.normals([shape[0], shape[2], shape[1]]);
                (dtype, (out, lse.mapv(|x| round(DType::F32, 3.0 * x))))
            };
            let parts: Vec<_> = (0..count).map(part).collect();
            let ((out, lse), exact) = (merged(&stream, &parts, dtype), by_definition(&parts));
            let label = format!("{count} of {shape:?} on {}", common::label(stream.device()));
            Zip::from(&out).and(&exact.0).for_each(|got, exact| {
                let bounds = round(dtype, exact - 2e-6)..=round(dtype, exact + 2e-6);
                assert!(bounds.contains(got), "{label}: {got} for {exact}");
            });
            assert!((lse - exact.1).iter().all(|error| error.abs() < 2e-6), "{label}");
        }
    }
}

#[test]
fn empty_rows_are_passed_over_and_nan_shows() {
    let nan = f64::NAN;
    // Each row is (out, lse) of two parts and of the result.
    let rows = [
        [(nan, -INFINITY), (3.0, -5.0), (3.0, -5.0)],
        [(3.0, -3e38), (INFINITY, INFINITY), (3.0, -3e38)],
        [(nan, -INFINITY), (7.0, INFINITY), (0.0, -INFINITY)],
        [(1.0, nan), (3.0, 0.0), (nan, nan)],
        [(1.0, nan), (3.0, -INFINITY), (nan, nan)],
        [(nan, -500.0), (3.0, 0.0), (nan, 0.0)],
        [(1.0, 3e38), (3.0, 3e38), (2.0, 3e38)],
        [(1.0, -3e38), (3.0, 3e38), (3.0, 3e38)],
    ];
    let [first, second, expected] = [0, 1, 2].map(|part| {
        let out = Array4::from_shape_fn((1, rows.len(), 1, 2), |(_, row, ..)| rows[row][part].0);
        let lse = Array3::from_shape_fn((1, 1, rows.len()), |(.., row)| rows[row][part].1);
        (out, lse.mapv(|x| round(DType::F32, x)))
    });
    let text = |(out, lse): &Values| format!("{:?}", out.iter().chain(lse).collect::<Vec<_>>());
    for stream in common::streams() {
        for dtype in FLOAT_DTYPES {
            let got =
                merged(&stream, &[(dtype, first.clone()), (DType::F32, second.clone())], dtype);
            assert_eq!(
                text(&got),
                text(&expected),
                "{dtype} on {}",
                common::label(stream.device())
            );
        }
    }
}

/// Attention over parts of the keys, one of them empty, merged by their states.
fn in_parts(stream: &Stream, [q, k, v]: [&Tensor; 3], with: AddOptions) -> Output {
    let ([_, queries, heads, _], keys) = (*q.shape().first_chunk().unwrap(), k.shape()[1]);
    let parts = [0..1, 1..1, 1..keys].map(|keys| {
        let [k, v] = [k, v].map(|x| x.view().narrow(1, keys.clone()).unwrap());
        let attention = with(Attention::new(q, k, v));
        let mut out = unwritten(stream, DType::F32, q.shape());
        let mut state = unwritten(stream, DType::F32, &[1, heads, queries, 2]);
        attention.run(stream, Forward::new(&mut out).state(&mut state)).unwrap();
        (attention, out, state)
    });
    let partials = parts.each_ref().map(|(call, out, state)| Partial::with_state(call, out, state));
    let mut whole = with(Attention::new(q, k, v)).forward(stream).unwrap();
    for result in [&mut whole.out, &mut whole.lse, &mut whole.state] {
        *result = unwritten(stream, result.dtype(), result.shape());
    }
    let results = Forward::new(&mut whole.out).lse(&mut whole.lse).state(&mut whole.state);
    merge(stream, &partials, results).unwrap();
    whole
}

#[test]
fn a_merged_state_serves_the_backward_pass() {
    let (dtype, mut random) = (DType::BF16, Random::new(1));
    let [q, k, v, dout] =
        [20, 40, 40, 20].map(|rows| random.normals([1, rows, 2, 32]).mapv(|x| round(dtype, x)));
    let plain = Reference::new(q.view(), k.view(), v.view()).unwrap().scale(-0.25);
    let variants: [(AddOptions, _); 2] = [
        (|call| call.scale(-0.25), plain.clone()),
        (|call| call.scale(-0.25).softcap(2.0), plain.softcap(2.0).unwrap()),
    ];
    for stream in common::streams() {
        let [q, k, v, on_device] = [&q, &k, &v, &dout].map(|x| upload(&stream, dtype, x).unwrap());
        for (with, reference) in &variants {
            let whole = in_parts(&stream, [&q, &k, &v], *with);
            let saved = Saved::new(&whole.out, &whole.state, &on_device);
            let dv = with(Attention::new(&q, &k, &v)).backward_from(&stream, saved).unwrap().dv;

            let (exact, label) = (reference.forward(), common::label(stream.device()));
            let lse_errors = download(&stream, &whole.lse).unwrap() - exact.lse;
            assert!(lse_errors.iter().all(|error| error.abs() < 1e-5), "{label}");
            for (got, exact) in
                [(whole.out, exact.out), (dv, reference.backward(dout.view()).unwrap().dv)]
            {
                let error = (download(&stream, &got).unwrap() - &exact).pow2().sum();
                let floor = (exact.mapv(|x| round(dtype, x)) - &exact).pow2().sum();
                assert!((error / floor).sqrt() < 2.0, "{label}: {error} over {floor}");
            }
        }
    }
}

#[test]
fn states_keep_count_of_tied_huge_scores() {
    // One key in a part and three in another. Both log-sum-exps round to the score.
    let (q, k) = (Array4::from_elem((1, 1, 1, 8), 4096.0), Array4::from_elem((1, 4, 1, 8), 4096.0));
    let mut v = Array4::zeros(k.dim());
    v.slice_mut(s![.., 0, .., ..]).fill(8.0);
    for stream in common::streams() {
        let [q, k, v] = [&q, &k, &v].map(|x| upload(&stream, DType::BF16, x).unwrap());
        let whole = in_parts(&stream, [&q, &k, &v], |call| call.scale(0.5));
        assert!(download(&stream, &whole.out).unwrap().iter().all(|&x| x == 2.0));
        let state = download(&stream, &whole.state).unwrap();
        assert_eq!(state.as_slice().unwrap(), [8.0 * 4096.0 * 4096.0, 4.0]);
    }
}

#[test]
fn states_in_other_units_merge_with_a_log_sum_exp() {
    for stream in common::streams() {
        let put = |shape: &[usize], values: &[f64]| {
            upload(&stream, DType::F32, &ArrayD::from_shape_vec(shape, values.into()).unwrap())
                .unwrap()
        };
        let outs = [1.0, 2.0, 5.0].map(|x| put(&[1; 4], &[x]));
        // All three have the logit 3, with sums of 1, 2 and 1.
        let (first, second) = (put(&[1, 1, 1, 2], &[6.0, 1.0]), put(&[1, 1, 1, 2], &[0.75, 2.0]));
        let (call, third) = (Attention::new(&outs[0], &outs[0], &outs[0]), put(&[1; 3], &[3.0]));
        let parts = [
            Partial::with_state(&call.clone().scale(0.5), &outs[0], &first),
            Partial::with_state(&call.scale(-4.0), &outs[1], &second),
            Partial::new(&outs[2], &third),
        ];
        let (mut out, mut lse) = (put(&[1; 4], &[0.0]), put(&[1; 3], &[0.0]));
        merge(&stream, &parts, Forward::new(&mut out).lse(&mut lse)).unwrap();
        assert_eq!(download(&stream, &out).unwrap().sum(), 2.5);
        assert!((download(&stream, &lse).unwrap().sum() - 3.0 - 4f64.ln()).abs() < 1e-6);
    }
}

#[test]
fn mistakes_are_refused_before_anything_is_written() {
    let stream = Stream::new(&Device::cpu()).unwrap();
    let (x, bytes) = (Array4::<f32>::ones((1, 3, 2, 4)), Array4::<u8>::ones((1, 3, 2, 4)));
    let (lse, state) = (Array3::<f32>::ones((1, 2, 3)), Array4::<f32>::ones((1, 2, 3, 2)));
    let refuses = |parts: &[Partial], words: &str| {
        let (mut out, mut merged) = (Array4::<f32>::zeros(x.dim()), state.clone());
        let error = merge(&stream, parts, Forward::new(&mut out).state(&mut merged)).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
        assert!(out.sum() == 0.0 && merged == state);
    };
    let call = Attention::new(&x, &x, &x);
    let good = Partial::with_state(&call, &x, &state);
    let beside_good = |part, words| refuses(&[good.clone(), part], words);
    refuses(&[], "there are 0");
    refuses(&vec![good.clone(); 33], "from 1 to 32");
    beside_good(Partial::new(&x, &lse), "part 1 has only a log-sum-exp");
    beside_good(Partial::with_state(&call.clone().softcap(9.0), &x, &state), "units of 1, not 0.5");
    beside_good(Partial::with_state(&call.clone().scale(f32::NAN), &x, &state), "`scale`");
    beside_good(
        Partial::with_state(&call, &x, &lse),
        "the state of part 1: its shape is [1, 2, 3]",
    );
    beside_good(Partial::with_state(&call, &state, &state), "value_dim) = [1, 3, 2, 4]");
    beside_good(Partial::with_state(&call, &bytes, &state), "the out of part 1: it is u8");
}
