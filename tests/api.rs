//! Arguments, errors and workspaces.

mod common;

use common::calls::{assert_blames, random};
use common::streams;
use flash_attn_hip::conformance::{Random, download};
use flash_attn_hip::ndarray::{Array2, Array3, Array4, s};
use flash_attn_hip::reference::Reference;
use flash_attn_hip::{
    Attention, Backward, DType, Device, Dropout, Forward, Saved, Stream, Tensor, TensorView, bf16,
};

#[test]
fn bad_arguments_are_named_before_anything_is_written() {
    for stream in streams() {
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape).unwrap();
        let (q, k) = (random(&stream, 0, &[1, 5, 4, 8]), random(&stream, 1, &[1, 7, 2, 8]));
        let mut out = random(&stream, 2, q.shape());
        let before = download(&stream, &out).unwrap();
        let mut run = |attention: Attention| attention.run(&stream, Forward::new(&mut out));

        let three_heads = zeros(DType::BF16, &[1, 7, 3, 8]);
        assert_blames(run(Attention::new(&q, &three_heads, &three_heads)), "k", "3 heads");
        assert_blames(run(Attention::new(&q, &k, &zeros(DType::BF16, &[1, 6, 2, 8]))), "v", "6");
        assert_blames(run(Attention::new(&q, &k, &zeros(DType::F16, k.shape()))), "v", "fp16");
        assert_blames(run(Attention::new(&zeros(DType::BF16, &[5, 8]), &k, &k)), "q", "[5, 8]");
        assert_blames(run(Attention::new(&q, &k, &k).scale(f32::NAN)), "scale", "NaN");
        assert_blames(run(Attention::new(&k, &k, &k)), "out", "[1, 5, 4, 8]");

        let attention = Attention::new(&q, &k, &k);
        let mut lse = zeros(DType::F32, &[1, 5, 4]);
        let pass = Forward::new(&mut out).lse(&mut lse);
        assert_blames(attention.run(&stream, pass), "lse", "[1, 5, 4]");
        assert_blames(out.strided_mut(0, q.shape(), &[0, 0, 8, 1]), "strides", "0");
        assert_blames(out.strided(1, q.shape(), &[0, 32, 8, 1]), "strides", "offset 1");
        assert_blames(out.strided(161, &[], &[]), "offset", "offset 161");
        assert_blames(out.view_mut().split_at(1, 6), "index", "it is 6");
        assert_eq!(download(&stream, &out).unwrap(), before);
    }
}

#[test]
fn each_wrong_option_is_named_before_anything_is_written() {
    use DType::{BF16, F16, F32, I32, U8, U64};
    for stream in streams() {
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape).unwrap();
        let (q, k) = (random(&stream, 0, &[2, 5, 4, 8]), random(&stream, 1, &[2, 7, 2, 8]));
        let mut out = random(&stream, 2, q.shape());
        let before = download(&stream, &out).unwrap();
        let mut run = |attention: Attention| attention.run(&stream, Forward::new(&mut out));
        let plain = || Attention::new(&q, &k, &k);

        for (cap, shown) in [(0.0, "0"), (-2.0, "-2"), (f32::NAN, "NaN"), (f32::INFINITY, "inf")] {
            assert_blames(run(plain().softcap(cap)), "softcap", shown);
        }
        for (probability, shown) in [(-0.1, "-0.1"), (1.5, "1.5"), (f32::NAN, "NaN")] {
            assert_blames(run(plain().dropout(Dropout::new(probability, 0))), "dropout", shown);
        }
        let tensors: &[(_, _, &[usize], _)] = &[
            ("alibi_slopes", F32, &[2], "[2]"),
            ("alibi_slopes", F32, &[3, 4], "[3, 4]"),
            ("alibi_slopes", BF16, &[4], "bf16"),
            ("bias", BF16, &[5, 7], "[5, 7]"),
            ("bias", BF16, &[2, 2, 5, 7], "[2, 2, 5, 7]"),
            ("bias", BF16, &[1, 1, 5, 8], "[1, 1, 5, 8]"),
            ("bias", F16, &[1, 1, 5, 7], "fp16"),
            ("mask", U8, &[3, 1, 5, 7], "[3, 1, 5, 7]"),
            ("mask", U8, &[1, 1, 4, 7], "[1, 1, 4, 7]"),
            ("mask", BF16, &[1, 1, 5, 7], "bf16"),
            ("sinks", F32, &[2], "[2]"),
            ("sinks", F32, &[2, 4], "[2, 4]"),
            ("sinks", BF16, &[4], "bf16"),
            ("used_queries", I32, &[3], "[3]"),
            ("used_queries", F32, &[2], "fp32"),
            ("used_keys", I32, &[2, 1], "[2, 1]"),
            ("used_keys", U64, &[2], "u64"),
            ("seed", U64, &[2], "[2]"),
            ("seed", I32, &[1], "i32"),
        ];
        for &(name, dtype, shape, shown) in tensors {
            assert_blames(run(with_tensor(plain(), name, &zeros(dtype, shape))), name, shown);
        }
        let narrow_values = zeros(BF16, &[2, 7, 2, 6]);
        assert_blames(run(Attention::new(&q, &k, &narrow_values)), "out", "[2, 5, 4, 8]");
        assert_blames(run(Attention::new(&q, &narrow_values, &k)), "k", "[2, 7, 2, 6]");
        let starts = zeros(I32, &[3]);
        assert_blames(run(plain().packed(&starts, &starts)), "q", "batch is 2");
        assert_eq!(download(&stream, &out).unwrap(), before);
    }
}

/// Sets the option that errors call `name`.
fn with_tensor<'a>(attention: Attention<'a>, name: &str, tensor: &'a Tensor) -> Attention<'a> {
    match name {
        "alibi_slopes" => attention.alibi(tensor),
        "bias" => attention.bias(tensor),
        "mask" => attention.mask(tensor),
        "sinks" => attention.sinks(tensor),
        "used_queries" => attention.used_queries(tensor),
        "used_keys" => attention.used_keys(tensor),
        "cu_seqlens_q" => attention.packed(tensor, tensor),
        "seed" => attention.dropout(Dropout::with_seed_in(0.5, tensor)),
        _ => panic!("there is no option {name}"),
    }
}

#[test]
fn options_of_packed_sequences_are_sized_by_their_count() {
    use DType::{BF16, F32, I32};
    for stream in streams() {
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape).unwrap();
        let (x, starts) = (random(&stream, 0, &[1, 9, 2, 8]), zeros(I32, &[4]));
        let packed = |queries, keys| Attention::new(&x, &x, &x).packed(queries, keys);
        let [none, matrix, floats] = [zeros(I32, &[0]), zeros(I32, &[2, 2]), zeros(F32, &[4])];
        let (fewer, slopes, bias) = (zeros(I32, &[1]), zeros(F32, &[1, 2]), zeros(BF16, &[2; 4]));
        for (attention, name, shown) in [
            (packed(&none, &none), "cu_seqlens_q", "[0]"),
            (packed(&matrix, &starts), "cu_seqlens_q", "[2, 2]"),
            (packed(&floats, &starts), "cu_seqlens_q", "fp32"),
            (packed(&starts, &floats), "cu_seqlens_k", "fp32"),
            (packed(&starts, &fewer), "cu_seqlens_k", "[1]"),
            (packed(&starts, &starts).used_keys(&fewer), "used_keys", "[1]"),
            (packed(&starts, &starts).alibi(&slopes), "alibi_slopes", "[1, 2]"),
            (packed(&starts, &starts).bias(&bias), "bias", "[2, 2, 2, 2]"),
        ] {
            assert_blames(attention.forward(&stream), name, shown);
        }
    }
}

#[test]
fn each_wrong_tensor_of_the_backward_pass_is_named() {
    use DType::{BF16, F16, F32};
    for stream in streams() {
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape).unwrap();
        let (x, state) = (random(&stream, 0, &[1, 5, 2, 8]), zeros(F32, &[1, 2, 5, 2]));
        let (bias, sinks) = (zeros(BF16, &[1, 1, 5, 5]), zeros(F32, &[2]));
        let plain = Attention::new(&x, &x, &x);
        let full = plain.clone().bias(&bias).sinks(&sinks);
        let [mut dq, mut dk, mut dv] = [0; 3].map(|seed| random(&stream, seed, x.shape()));
        let tensors: &[(_, _, _, &[usize], _)] = &[
            (&plain, "dbias", BF16, &[1, 1, 5, 5], "no bias"),
            (&full, "dbias", BF16, &[1, 2, 5, 5], "[1, 2, 5, 5]"),
            (&full, "dbias", F16, &[1, 1, 5, 5], "fp16"),
            (&plain, "dsinks", F32, &[2], "no sinks"),
            (&full, "dsinks", F32, &[1], "[1]"),
            (&full, "dsinks", BF16, &[2], "bf16"),
            (&plain, "dlse", F32, &[1, 5, 2], "[1, 5, 2]"),
            (&plain, "dlse", BF16, &[1, 2, 5], "bf16"),
        ];
        for &(attention, name, dtype, shape, shown) in tensors {
            let (mut tensor, saved) = (zeros(dtype, shape), Saved::new(&x, &state, &x));
            let pass = match name {
                "dlse" => Backward::new(saved.dlse(&tensor), &mut dq, &mut dk, &mut dv),
                "dbias" => Backward::new(saved, &mut dq, &mut dk, &mut dv).dbias(&mut tensor),
                _ => Backward::new(saved, &mut dq, &mut dk, &mut dv).dsinks(&mut tensor),
            };
            assert_blames(attention.run(&stream, pass), name, shown);
        }
        let untouched = |result| download(&stream, result) == download(&stream, &x);
        assert!([&dq, &dk, &dv].into_iter().all(untouched));
    }
}

#[test]
fn a_wrong_tensor_for_the_dropout_mask_is_named() {
    for stream in streams() {
        let dropout = Dropout::new(0.5, 0);
        let mut floats = Tensor::zeros(&stream, DType::F32, &[1, 1, 2, 2]).unwrap();
        let mut matrix = Tensor::zeros(&stream, DType::U8, &[2, 2]).unwrap();
        assert_blames(dropout.write_mask(&stream, &mut floats), "mask", "fp32");
        assert_blames(dropout.write_mask(&stream, &mut matrix), "mask", "[2, 2]");
        assert_blames(Dropout::new(2.0, 0).mask(&stream, [1; 4]), "dropout", "2");
    }
}

#[test]
fn only_a_learned_bias_and_sinks_get_new_gradients() {
    for stream in streams() {
        let [x, bias] = [[1, 5, 2, 8], [1, 1, 5, 5]].map(|shape| random(&stream, 0, &shape));
        let sinks = Tensor::from_array(&stream, &[0.5f32, 1.0]).unwrap();
        let gradients = |attention: Attention| {
            attention.backward(&stream, &attention.forward(&stream).unwrap(), &x).unwrap()
        };
        let fixed = gradients(Attention::new(&x, &x, &x).bias(&bias));
        assert!(fixed.dbias.is_none() && fixed.dsinks.is_none());

        let learned = gradients(Attention::new(&x, &x, &x).learned_bias(&bias).sinks(&sinks));
        for (gradient, input) in
            [(learned.dbias.unwrap(), &bias), (learned.dsinks.unwrap(), &sinks)]
        {
            assert_eq!((gradient.dtype(), gradient.shape()), (input.dtype(), input.shape()));
            assert!(download(&stream, &gradient).unwrap().iter().all(|x| x.is_normal()));
        }
    }
}

#[test]
fn an_option_of_another_device_is_refused() {
    let cpu = Stream::new(&Device::cpu()).unwrap();
    for gpu in common::gpus() {
        let stream = Stream::new(&gpu).unwrap();
        let x = random(&stream, 0, &[1, 2, 1, 8]);
        for (name, dtype, axes) in [
            ("alibi_slopes", DType::F32, 1),
            ("bias", DType::BF16, 4),
            ("mask", DType::U8, 4),
            ("sinks", DType::F32, 1),
            ("used_queries", DType::I32, 1),
            ("used_keys", DType::I32, 1),
            ("cu_seqlens_q", DType::I32, 1),
            ("seed", DType::U64, 1),
        ] {
            let on_host = Tensor::zeros(&cpu, dtype, &[1; 4][..axes]).unwrap();
            let attention = with_tensor(Attention::new(&x, &x, &x), name, &on_host);
            assert_blames(attention.forward(&stream), name, "cpu");
        }
    }
}

#[test]
fn a_tensor_of_another_device_is_refused() {
    let host = Array4::<f32>::zeros((1, 2, 1, 8)).mapv(flash_attn_hip::f16::from_f32);
    for gpu in common::gpus() {
        let result = Attention::new(&host, &host, &host).forward(&Stream::new(&gpu).unwrap());
        assert_blames(result, "q", "cpu");
    }
}

#[test]
fn host_arrays_go_in_and_out_with_their_strides() {
    let stream = Stream::new(&Device::cpu()).unwrap();
    let packed = Random::new(0).normals((2, 3, 9, 3, 10)).mapv(|x| x as f32);
    let [q, k, v] =
        [0, 1, 2].map(|i| packed.slice(s![.., .., ..;-1, i, ..]).permuted_axes([0, 2, 1, 3]));
    let (mut out, mut lse) = (Array4::<f32>::zeros((2, 9, 3, 20)), Array3::<f32>::zeros((2, 3, 9)));
    let pass = Forward::new(out.slice_mut(s![.., .., .., ..;2])).lse(&mut lse);
    Attention::new(q, k, v).causal(true).run(&stream, pass).unwrap();

    let [q, k, v] = [q, k, v].map(|x| x.mapv(f64::from));
    let exact = Reference::new(q.view(), k.view(), v.view()).unwrap().causal(true).forward();
    let close = |got: &f32, exact: &f64| (f64::from(*got) - exact).abs() < 1e-5;
    assert!(out.slice(s![.., .., .., ..;2]).iter().zip(&exact.out).all(|(a, b)| close(a, b)));
    assert!(out.slice(s![.., .., .., 1..;2]).iter().all(|&x| x == 0.0));
    assert!(lse.iter().zip(&exact.lse).all(|(a, b)| close(a, b)));
}

#[test]
fn empty_batches_queries_and_keys_give_zeros() {
    for stream in streams() {
        for (batch, queries, keys) in [(0, 3, 4), (2, 0, 4), (2, 3, 0)] {
            let q = random(&stream, 0, &[batch, queries, 2, 12]);
            let k = random(&stream, 1, &[batch, keys, 1, 12]);
            let attention = Attention::new(&q, &k, &k);
            let output = attention.forward(&stream).unwrap();
            let gradients = attention.backward(&stream, &output, &q).unwrap();
            let all =
                |tensor, value| download(&stream, tensor).unwrap().iter().all(|&x| x == value);
            assert!(all(&output.out, 0.0) && all(&output.lse, f64::NEG_INFINITY), "{stream:?}");
            assert!([&gradients.dq, &gradients.dk, &gradients.dv].iter().all(|x| all(x, 0.0)));
        }
    }
}

#[test]
fn rows_far_apart_and_many_heads_give_the_same_bits() {
    // GPU kernels take rows up to 2^21 elements apart in place, and deal key heads to dies in eights.
    for (stream, stride) in streams().iter().flat_map(|s| [(s, 1 << 21), (s, (1 << 21) + 8)]) {
        let (shape, strides) = ([1, 3, 19, 8], [0, stride as isize, 8, 1]);
        let values = Random::new(0).normals((3, 19 * 8)).mapv(bf16::from_f64);
        let mut buffer = Array2::from_elem((3, stride), bf16::NAN);
        buffer.slice_mut(s![.., ..19 * 8]).assign(&values);
        let buffer = Tensor::from_array(stream, &buffer).unwrap();
        let results = |x: TensorView| {
            let attention = Attention::new(&x, &x, &x);
            let output = attention.forward(stream).unwrap();
            let gradients = attention.backward(stream, &output, &x).unwrap();
            [output.out, gradients.dq, gradients.dk].map(|x| download(stream, &x).unwrap())
        };
        let together = results(buffer.strided(0, &shape, &strides).unwrap());
        let dense = Tensor::from_array(stream, values.to_shape(shape).unwrap().view()).unwrap();
        for head in 0..19 {
            let alone = results(dense.view().narrow(2, head..head + 1).unwrap());
            for (all, one) in together.iter().zip(alone) {
                assert_eq!(all.slice(s![.., .., head..=head, ..]).into_dyn(), one, "{stream:?}");
            }
        }
    }
}

#[test]
fn a_scale_of_zero_keeps_a_nan_in_a_query() {
    for stream in streams() {
        let mut q = Array4::from_elem((1, 2, 1, 8), bf16::ONE);
        let k = Tensor::from_array(&stream, &q).unwrap();
        q[[0, 1, 0, 3]] = bf16::NAN;
        let q = Tensor::from_array(&stream, &q).unwrap();
        let out = Attention::new(&q, &k, &k).scale(0.0).forward(&stream).unwrap().out;
        let out = download(&stream, &out).unwrap();
        assert!(out[[0, 0, 0, 0]] == 1.0 && out[[0, 1, 0, 0]].is_nan(), "{out} on {stream:?}");
    }
}

#[test]
fn a_supplied_workspace_may_hold_anything_at_any_alignment() {
    for stream in streams() {
        let [q, k, v, dout] = [0, 1, 2, 3].map(|seed| random(&stream, seed, &[1, 40, 2, 21]));
        let attention = Attention::new(&q, &k, &v);
        let output = attention.forward(&stream).unwrap();
        let expected = attention.backward(&stream, &output, &dout).unwrap();

        let [mut dq, mut dk, mut dv] = [4, 5, 6].map(|seed| random(&stream, seed, q.shape()));
        let saved = Saved::new(&output.out, &output.state, &dout);
        let pass = Backward::new(saved.clone(), &mut dq, &mut dk, &mut dv);
        let bytes = attention.workspace_size(&stream, &pass).unwrap();
        let mut workspace = Tensor::from_array(&stream, &vec![0xff_u8; bytes + 1]).unwrap();

        let short = workspace.view_mut().narrow(0, 2..bytes + 1).unwrap();
        let needed = bytes.to_string();
        assert_blames(attention.run_with_workspace(&stream, pass, short), "workspace", &needed);
        let pass = Backward::new(saved, &mut dq, &mut dk, &mut dv);
        let exact = workspace.view_mut().narrow(0, 1..bytes + 1).unwrap();
        attention.run_with_workspace(&stream, pass, exact).unwrap();
        for (got, expected) in [(dq, expected.dq), (dk, expected.dk), (dv, expected.dv)] {
            assert_eq!(download(&stream, &got).unwrap(), download(&stream, &expected).unwrap());
        }
    }
}

#[test]
fn the_workspace_is_linear_in_the_sequence_length() {
    for stream in streams() {
        let bytes_at = |tokens| {
            let zeros = || Tensor::zeros(&stream, DType::F16, &[1, tokens, 1, 20]).unwrap();
            let (x, state) =
                (zeros(), Tensor::zeros(&stream, DType::F32, &[1, 1, tokens, 2]).unwrap());
            let (mut dq, mut dk, mut dv) = (zeros(), zeros(), zeros());
            let pass = Backward::new(Saved::new(&x, &state, &x), &mut dq, &mut dk, &mut dv);
            Attention::new(&x, &x, &x).workspace_size(&stream, &pass).unwrap()
        };
        let (short, long) = (bytes_at(8192), bytes_at(81_920));
        assert!(short > 0 && long <= 10 * short, "{short} and {long} bytes on {stream:?}");
    }
}
