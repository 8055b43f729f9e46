//! The float64 reference, which everything else is measured against.

use flash_attn_hip::conformance::{Random, Shape};
use flash_attn_hip::ndarray::{Array4, arr1, s};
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
}
