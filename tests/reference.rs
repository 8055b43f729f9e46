//! The float64 reference, which everything else is measured against.

use flash_attn_hip::Alignment::TopLeft;
use flash_attn_hip::Result;
use flash_attn_hip::conformance::{Random, Shape};
use flash_attn_hip::ndarray::{Array2, Array4, ArrayD, arr1, s};
use flash_attn_hip::reference::Reference;

/// One head of one sequence, from its rows.
fn head<const DIM: usize>(rows: &[[f64; DIM]]) -> Array4<f64> {
    Array4::from_shape_vec((1, rows.len(), 1, DIM), rows.concat()).unwrap()
}

fn over([q, k, v]: &[Array4<f64>; 3]) -> Reference<'_> {
    Reference::new(q.view(), k.view(), v.view()).unwrap()
}

fn random_inputs(shape: Shape, random: &mut Random) -> [Array4<f64>; 3] {
    [shape.of_q(), shape.of_k(), shape.of_k()].map(|shape| random.normals(shape))
}

#[track_caller]
fn assert_close<'a>(got: impl IntoIterator<Item = &'a f64>, expected: &[f64]) {
    let got: Vec<_> = got.into_iter().copied().collect();
    let close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() < 1e-12;
    assert!(got.len() == expected.len() && got.iter().zip(expected).all(close), "{got:?}");
}

#[test]
fn the_forward_pass_matches_a_calculation_by_hand() {
    // The default scale is 1/2, so the weights are as 1 to 3.
    let q = head(&[[2.0, 0.0, 0.0, 0.0]]);
    let k = head(&[[0.0, 5.0, 0.0, 0.0], [3f64.ln(), 0.0, 7.0, 0.0]]);
    let v = head(&[[4.0, 0.0, 8.0, 1.0], [0.0, 4.0, -8.0, 1.0]]);
    let inputs = [q, k, v];

    let output = over(&inputs).forward();
    assert_close(&output.out, &[1.0, 3.0, -4.0, 1.0]);
    assert_close(&output.lse, &[4f64.ln()]);
    assert_close(&over(&inputs).scale(-0.5).forward().out, &[3.0, 1.0, 4.0, 1.0]);
}

#[test]
fn the_causal_mask_is_aligned_bottom_right() {
    let v = head(&[[1.0], [3.0], [8.0]]);
    let with_queries = |count| [head(&vec![[0.0]; count]), v.clone(), v.clone()];

    assert_close(&over(&with_queries(2)).causal(true).forward().out, &[2.0, 4.0]);
    let output = over(&with_queries(4)).causal(true).forward();
    assert_close(&output.out, &[0.0, 1.0, 2.0, 4.0]);
    assert_close(&output.lse, &[f64::NEG_INFINITY, 0.0, 2f64.ln(), 3f64.ln()]);
}

#[test]
fn neighbouring_query_heads_share_a_key_head() {
    let [q, k, mut v] = random_inputs(Shape::new(1, 3, 1).heads(4, 2), &mut Random::new(0));
    v.slice_mut(s![0, .., .., 0]).assign(&arr1(&[10.0, 20.0]));
    assert_close(&over(&[q, k, v]).forward().out, &[10.0, 10.0, 20.0, 20.0]);
}

#[test]
fn huge_scores_do_not_overflow() {
    let inputs = [head(&[[1e6]]), head(&[[1e6], [1e6], [-1e6]]), head(&[[1.0], [2.0], [100.0]])];
    assert_close(&over(&inputs).forward().out, &[1.5]);
}

/// Which of 4 keys each of 2 queries weighs, as digits.
fn keys_seen(options: fn(Reference) -> Reference) -> Vec<String> {
    let one_hot = Array2::eye(4).into_shape_with_order((1, 4, 1, 4)).unwrap();
    let inputs = [head(&[[0.0]; 2]), head(&[[0.0]; 4]), one_hot];
    let digit = |&weight: &f64| if weight > 0.0 { '1' } else { '0' };
    let out = options(over(&inputs)).forward().out;
    out.rows().into_iter().map(|row| row.iter().map(digit).collect()).collect()
}

#[test]
fn windows_measure_from_the_diagonal() {
    assert_eq!(keys_seen(|r| r.window(Some(1), Some(0))), ["0110", "0011"]);
    assert_eq!(keys_seen(|r| r.window(Some(0), None)), ["0011", "0001"]);
    assert_eq!(keys_seen(|r| r.window(Some(0), Some(2)).causal(true)), ["0010", "0001"]);
    assert_eq!(keys_seen(|r| r.window(Some(usize::MAX), Some(usize::MAX))), ["1111", "1111"]);
    assert_eq!(keys_seen(|r| r.alignment(TopLeft).causal(true)), ["1000", "1100"]);
    assert_eq!(keys_seen(|r| r.alignment(TopLeft).window(Some(0), Some(1))), ["1100", "0110"]);
    assert_eq!(keys_seen(|r| r.used_keys(&[3]).unwrap().causal(true)), ["1100", "1110"]);
    assert_eq!(keys_seen(|r| r.used_queries(&[1]).unwrap().causal(true)), ["1111", "0000"]);
    assert_eq!(keys_seen(|r| r.packed(&[0, 1, 2], &[0, 1, 3]).unwrap()), ["1000", "0110"]);
}

#[test]
fn the_options_apply_in_order() -> Result<()> {
    let inputs = [head(&[[1.0]]), head(&[[3.0], [-1.0], [9.0]]), head(&[[10.0], [20.0], [30.0]])];
    let per_key = |values: [f64; 3]| arr1(&values).into_shape_with_order((1, 1, 1, 3)).unwrap();
    let [mask, kept] = [[1.0, 7.0, 0.0], [1.0, 0.0, 1.0]].map(|x| per_key(x).mapv(|x| x as u8));
    let (slopes, bias, sinks) = (arr1(&[0.25]), per_key([5.0, 6.0, 7.0]), arr1(&[4.0]));
    let reference =
        over(&inputs).scale(0.5).softcap(2.0)?.alibi(slopes.view())?.bias(bias.view())?;
    let reference = reference.mask(mask.view())?.sinks(sinks.view())?.dropout(0.2, kept.view())?;

    let first = f64::exp(2.0 * f64::tanh(0.75) - 0.5 + 5.0);
    let second = f64::exp(2.0 * f64::tanh(-0.25) - 0.25 + 6.0);
    let sum = first + second + f64::exp(4.0);
    assert_close(&reference.forward().out, &[first / sum / 0.8 * 10.0]);
    assert_close(&reference.forward().lse, &[sum.ln()]);
    Ok(())
}

#[test]
fn a_row_without_keys_has_only_its_sink_and_an_unused_row_has_nothing() -> Result<()> {
    let inputs = [head(&[[1.0], [f64::NAN]]), head(&[[1.0]]), head(&[[1.0]])];
    let (bias, sinks) = (head(&[[f64::NEG_INFINITY]]), arr1(&[3.0]));
    let reference = over(&inputs).used_queries(&[1])?.bias(bias.view())?;
    assert_close(&reference.forward().out, &[0.0, 0.0]);
    assert_close(&reference.forward().lse, &[f64::NEG_INFINITY; 2]);
    assert_close(&reference.sinks(sinks.view())?.forward().lse, &[3.0, f64::NEG_INFINITY]);
    Ok(())
}

/// `q`, `k`, `v`, the bias and the sinks.
type Variables = [ArrayD<f64>; 5];

/// Compares every gradient with finite differences, for a call that has all the variables.
fn assert_derivatives(
    shape: Shape,
    bias_shape: [usize; 4],
    options: impl Fn(Reference) -> Result<Reference>,
) -> Result<()> {
    const STEP: f64 = 1e-5;
    const VALUE_DIM: usize = 2;
    let Shape { batch, queries, keys, heads, kv_heads, .. } = shape;
    let random = &mut Random::new(1);
    let v_shape = [batch, keys, kv_heads, VALUE_DIM];
    let shapes: [&[usize]; 5] = [&shape.of_q(), &shape.of_k(), &v_shape, &bias_shape, &[heads]];
    let variables: Variables = shapes.map(|shape| random.normals(shape));
    let dout = random.normals((batch, queries, heads, VALUE_DIM));
    let (dlse, slopes) = (random.normals((batch, heads, queries)), random.normals(heads));
    let [mask, kept] =
        [(); 2].map(|()| random.normals((1, heads, queries, keys)).mapv(|x| u8::from(x < 0.8)));

    let run = |variables: &Variables| {
        let [q, k, v, bias] = [0, 1, 2, 3].map(|i| variables[i].view().into_dimensionality());
        let reference = options(Reference::new(q.unwrap(), k.unwrap(), v.unwrap())?)?
            .causal(shape.causal)
            .bias(bias.unwrap())?
            .sinks(variables[4].view().into_dimensionality().unwrap())?
            .alibi(slopes.view())?
            .mask(mask.view())?
            .dropout(0.3, kept.view())?
            .dlse(dlse.view())?;
        let output = reference.forward();
        let lse = output.lse.mapv(|lse| if lse.is_finite() { lse } else { 0.0 });
        let loss = (output.out * &dout).sum() + (lse * &dlse).sum();
        Result::Ok((loss, reference.backward(dout.view())?))
    };

    let (_, gradients) = run(&variables)?;
    let gradients = [
        ("dq", gradients.dq.into_dyn()),
        ("dk", gradients.dk.into_dyn()),
        ("dv", gradients.dv.into_dyn()),
        ("dbias", gradients.dbias.unwrap().into_dyn()),
        ("dsinks", gradients.dsinks.unwrap().into_dyn()),
    ];
    for (variable, (name, gradient)) in gradients.iter().enumerate() {
        for (index, &derivative) in gradient.indexed_iter() {
            let loss_after = |step: f64| {
                let mut moved = variables.clone();
                moved[variable][&index] += step;
                run(&moved).map(|(loss, _)| loss)
            };
            let slope = (loss_after(STEP)? - loss_after(-STEP)?) / (2.0 * STEP);
            let is_close = (slope - derivative).abs() < 1e-8;
            assert!(is_close, "{shape}: {name} at {index:?} is {derivative}, not {slope}");
        }
    }
    Ok(())
}

#[test]
fn the_gradients_under_every_option_match_finite_differences() -> Result<()> {
    let grouped = Shape::new(4, 6, 3).heads(4, 2);
    assert_derivatives(grouped.batch(2), [2, 4, 4, 6], |r| r.softcap(0.8))?;
    assert_derivatives(grouped.batch(2).causal(), [1, 4, 1, 6], |r| {
        r.scale(-0.7).used_queries(&[4, 2])?.used_keys(&[3, 5])
    })?;
    assert_derivatives(grouped, [1, 1, 4, 1], |r| {
        Ok(r.window(Some(1), Some(2)).alignment(TopLeft).scale(0.0))
    })?;
    assert_derivatives(Shape::new(9, 8, 3).heads(2, 1), [4, 1, 3, 4], |r| {
        r.softcap(2.0)?.packed(&[1, 1, 4, 6, 8], &[0, 2, 6, 6, 8])?.used_keys(&[2, 3, 0, 2])
    })
}

#[test]
fn the_gradients_match_finite_differences() {
    const STEP: f64 = 1e-5;
    let calls = [
        (Shape::new(4, 5, 3), 0.6),
        (Shape::new(5, 5, 2).causal(), 1.0),
        (Shape::new(3, 6, 4).causal().batch(2).heads(4, 2), -0.7),
        (Shape::new(6, 3, 2).causal().heads(3, 1), 0.4),
        (Shape::new(3, 4, 1).causal(), 0.0),
    ];
    let mut random = Random::new(1);
    for (shape, scale) in calls {
        let (inputs, dout) = (random_inputs(shape, &mut random), random.normals(shape.of_q()));
        let reference = over(&inputs).causal(shape.causal).scale(scale);
        let gradients = reference.backward(dout.view()).unwrap();

        for (input, gradient) in [gradients.dq, gradients.dk, gradients.dv].iter().enumerate() {
            for (index, &derivative) in gradient.indexed_iter() {
                let loss_after = |step: f64| {
                    let mut moved = inputs.clone();
                    moved[input][index] += step;
                    (over(&moved).causal(shape.causal).scale(scale).forward().out * &dout).sum()
                };
                let slope = (loss_after(STEP) - loss_after(-STEP)) / (2.0 * STEP);
                let name = ["dq", "dk", "dv"][input];
                assert!(
                    (slope - derivative).abs() < 1e-8,
                    "{shape}: {name}{index:?} is {derivative}, not {slope}"
                );
            }
        }
    }
}

#[test]
fn shapes_that_do_not_fit_are_errors() {
    let [q, k, v] = random_inputs(Shape::new(2, 3, 4).heads(4, 2), &mut Random::new(0));
    let refusal = |k, v| Reference::new(q.view(), k, v).unwrap_err().to_string();
    let three_heads = Array4::zeros((1, 3, 3, 4));
    assert!(refusal(three_heads.view(), three_heads.view()).contains("3 heads do not divide"));
    assert!(refusal(k.slice(s![.., .., .., ..3]), v.view()).starts_with("invalid `k`"));
    assert!(refusal(k.view(), v.slice(s![.., ..2, .., ..])).starts_with("invalid `v`"));

    let reference = Reference::new(q.view(), k.view(), v.view()).unwrap();
    assert!(reference.backward(v.view()).unwrap_err().to_string().starts_with("invalid `dout`"));

    let vast = Array4::zeros((1 << 60, 0, 1, 1));
    let refusal = Reference::new(vast.view(), vast.view(), vast.view()).unwrap_err();
    assert!(refusal.to_string().contains("out of memory"), "{refusal}");
}

#[test]
fn options_that_do_not_fit_are_errors() {
    let inputs = random_inputs(Shape::new(2, 3, 4).heads(4, 2), &mut Random::new(0));
    let (three, short) = (arr1(&[0.0; 3]), Array4::zeros((1, 1, 2, 2)));
    let (bytes, five_heads) = (short.mapv(|_| 1), Array4::zeros((1, 5, 2, 3)));
    for (name, result) in [
        ("cu_seqlens_q", over(&inputs).packed(&[0, 2, 1], &[0, 1, 2])),
        ("cu_seqlens_k", over(&inputs).packed(&[0, 2], &[0, 4])),
        ("cu_seqlens_k", over(&inputs).packed(&[0, 2], &[0, 1, 2])),
        ("cu_seqlens_q", over(&inputs).used_keys(&[1]).unwrap().packed(&[0, 2], &[0, 3])),
        ("softcap", over(&inputs).softcap(0.0)),
        ("dropout", over(&inputs).dropout(2.0, bytes.slice(s![.., .., ..1, ..1]))),
        ("bias", over(&inputs).bias(five_heads.view())),
        ("used_queries", over(&inputs).used_queries(&[-1])),
        ("used_keys", over(&inputs).used_keys(&[1, 1])),
        ("alibi_slopes", over(&inputs).alibi(three.view())),
        ("sinks", over(&inputs).sinks(three.view())),
        ("bias", over(&inputs).bias(short.view())),
        ("mask", over(&inputs).mask(bytes.view())),
        ("kept", over(&inputs).dropout(0.5, bytes.view())),
        ("dlse", over(&inputs).dlse(short.slice(s![0, .., .., ..]))),
    ] {
        assert!(result.unwrap_err().to_string().starts_with(&format!("invalid `{name}`")));
    }
}
