//! Each rule of the contract is broken in turn, in results that are otherwise perfect.

use ndarray::s;

use super::*;
use crate::conformance::{Case, Inputs, Random, Shape};

const LARGE: Shape =
    Shape { batch: 1, queries: 160, keys: 128, heads: 8, kv_heads: 8, head_dim: 64, causal: true };

/// The faults of the exact answer, once it has been spoiled and rounded.
fn faults(dtype: DType, shape: Shape, edit: fn(&mut Inputs), spoil: fn(&mut Results)) -> String {
    let mut inputs = Inputs::random(dtype, shape, &mut Random::new(0));
    edit(&mut inputs);
    faults_of(&Call::new(shape, inputs), spoil)
}

fn faults_of(call: &Call, spoil: fn(&mut Results)) -> String {
    let mut got = call.exact().unwrap();
    spoil(&mut got);
    for tensor in
        [&mut got.out, &mut got.dq, &mut got.dk, &mut got.dv].into_iter().chain(&mut got.dbias)
    {
        tensor.mapv_inplace(|x| round(call.inputs.dtype, x));
    }
    Limits::new(Kind::Random).judge(call, &got).unwrap().faults.join("\n")
}

#[track_caller]
fn assert_only_fault(faults: String, start: &str) {
    assert!(faults.starts_with(start) && faults.lines().count() == 1, "{faults:?}");
}

fn in_bf16(shape: Shape, spoil: fn(&mut Results)) -> String {
    faults(DType::BF16, shape, |_| {}, spoil)
}

#[test]
fn the_exact_answer_rounded_once_passes() {
    for dtype in crate::conformance::FLOAT_DTYPES {
        for shape in [LARGE, Shape::new(1, 9, 3), Shape::new(9, 1, 3)] {
            assert_eq!(faults(dtype, shape, |_| {}, |_| {}), "");
        }
    }
}

#[test]
fn one_bad_head_fails_however_small_its_numbers() {
    let shrink_head =
        |x: &mut Inputs| x.dout.slice_mut(s![.., .., 5, ..]).mapv_inplace(|x| x / 1e6);
    let spoil = |got: &mut Results| got.dk.slice_mut(s![.., .., 5, ..]).mapv_inplace(|x| x * 1.004);
    assert_only_fault(faults(DType::BF16, LARGE, shrink_head, spoil), "dk has an error of 2.");
}

#[test]
fn a_bias_fails_although_the_error_is_within_its_limit() {
    assert_only_fault(in_bf16(LARGE, |got| got.dv *= 0.999), "dv has a bias of -0.001");
}

#[test]
fn fp32_has_its_own_limit() {
    let faults = faults(DType::F32, LARGE, |_| {}, |got| got.out *= 1.00002);
    assert_only_fault(faults, "out has an error of 2.0e-5");
}

#[test]
fn one_bad_element_of_a_small_result_fails() {
    let small = Shape::new(3, 5, 64);
    assert_only_fault(in_bf16(small, |got| got.out[[0, 1, 0, 2]] += 0.05), "out has an error");
    assert_only_fault(in_bf16(small, |got| got.dq[[0, 1, 0, 2]] += 0.1), "dq has an error");
    assert_only_fault(in_bf16(small, |got| got.dk[[0, 1, 0, 2]] += 0.1), "dk has an error");
    assert_only_fault(in_bf16(small, |got| got.dv[[0, 1, 0, 2]] += 0.05), "dv has an error");
}

#[test]
fn one_query_in_each_of_many_heads_is_judged_by_floors_and_per_element() {
    let pooled = Shape::new(1, 200, 64).heads(64, 2);
    assert_eq!(in_bf16(pooled, |_| {}), "");
    // Half an epsilon of each element is far within the bound per element.
    let drift = in_bf16(pooled, |got| got.out *= 1.004);
    assert!(drift.starts_with("out has an error of 2.") && drift.contains("floors"), "{drift}");
    // An error of this size is lost in the pool's average.
    let one_element = in_bf16(pooled, |got| got.out[[0, 0, 5, 9]] += 0.02);
    assert!(one_element.contains("epsilons"), "{one_element}");
}

#[test]
fn a_head_with_few_weights_gets_no_second_try_by_its_average() {
    // Two weights make all of dv, and the spoiled element is too small to move the average.
    let shape = Shape::new(1, 2, 64);
    let mut inputs = Inputs::with_value_dim(DType::BF16, shape, 4096, &mut Random::new(0));
    inputs.dout[[0, 0, 0, 7]] = 1e-3;
    let call = Call::new(shape, inputs);
    assert_eq!(faults_of(&call, |_| {}), "");
    let faults = faults_of(&call, |got| got.dv[[0, 1, 0, 7]] *= 1.03);
    assert!(faults.starts_with("dv has an error") && faults.contains("epsilons"), "{faults}");
}

#[test]
fn a_nan_fails_by_heads_and_per_element() {
    for shape in [LARGE, Shape::new(3, 5, 64).causal()] {
        assert_only_fault(in_bf16(shape, |got| got.dk[[0, 2, 0, 0]] = f64::NAN), "dk holds NaN");
    }
}

#[test]
fn a_lost_overflow_fails() {
    let overflow = |x: &mut Inputs| x.dout[[0, 0, 0, 0]] = f64::INFINITY;
    let shape = Shape::new(3, 5, 64);
    assert_eq!(faults(DType::F16, shape, overflow, |_| {}), "");
    let lost = faults(DType::F16, shape, overflow, |got| got.dq.fill(0.0));
    assert_only_fault(lost, "dq has numbers where");
}

#[test]
fn an_empty_row_must_be_exact() {
    assert_only_fault(in_bf16(LARGE, |got| got.dq[[0, 31, 0, 0]] = 1e-20), "dq is not zero");
    assert_only_fault(in_bf16(LARGE, |got| got.lse[[0, 0, 31]] = -1e30), "lse is -1e30");
}

#[test]
fn the_lse_is_held_to_fp32_in_every_dtype() {
    assert_only_fault(in_bf16(LARGE, |got| got.lse[[0, 3, 99]] += 2e-4), "lse is");
}

#[test]
fn an_lse_that_is_missing_or_cut_short_fails() {
    let small = Shape::new(3, 5, 64);
    assert_only_fault(in_bf16(small, |got| got.lse = Default::default()), "lse has the shape");
    let short = in_bf16(small, |got| got.lse.slice_collapse(s![.., .., ..2]));
    assert_only_fault(short, "lse has the shape [1, 1, 2], not [1, 1, 3]");
}

#[test]
fn a_stray_write_fails() {
    assert_only_fault(in_bf16(LARGE, |got| got.strays = 3), "3 elements were written");
}

fn in_case(name: &str, spoil: fn(&mut Results)) -> String {
    faults_of(&Case::named(name).unwrap().call(DType::F16).unwrap(), spoil)
}

#[test]
fn each_packed_sequence_is_judged_alone() {
    assert_eq!(in_case("packed", |_| {}), "");
    let spoil_long =
        |got: &mut Results| got.dq.slice_mut(s![0, ..70, 1, ..]).mapv_inplace(|x| x * 1.0005);
    assert_only_fault(in_case("packed", spoil_long), "dq has an error of 2.");
    let short = in_case("packed", |got| got.out[[0, 71, 0, 0]] += 0.004);
    assert!(short.starts_with("out has an error") && short.contains("epsilons"), "{short}");
}

#[test]
fn unused_rows_and_hidden_scores_must_be_zero() {
    let unused = in_case("used-lengths", |got| got.dv[[1, 99, 0, 0]] = f64::NAN);
    assert_only_fault(unused, "dv is not zero");
    let hidden = in_case("bias", |got| got.dbias.as_mut().unwrap()[[0, 0, 0, 99]] = 1e-7);
    assert_only_fault(hidden, "dbias is not zero");
}

#[test]
fn the_gradients_of_a_bias_and_of_sinks_are_judged() {
    assert_only_fault(in_case("bias", |got| *got.dbias.as_mut().unwrap() *= 1.0005), "dbias has");
    let summed = in_case("key-bias", |got| *got.dbias.as_mut().unwrap() *= 1.02);
    assert_only_fault(summed, "dbias has an error");
    assert_only_fault(in_case("sinks", |got| *got.dsinks.as_mut().unwrap() *= 1.05), "dsinks has");
}

#[test]
fn one_bit_or_one_stray_write_makes_results_differ() {
    let shape = Shape::new(3, 5, 4);
    let call = Call::new(shape, Inputs::random(DType::F32, shape, &mut Random::new(0)));
    let (first, mut second) = (call.exact().unwrap(), call.exact().unwrap());
    assert!(first.is_identical_to(&second));
    assert!(!first.is_identical_to(&Results { strays: 1, ..second.clone() }));
    second.dv[[0, 4, 0, 3]] = second.dv[[0, 4, 0, 3]].next_up();
    assert!(!first.is_identical_to(&second));
}
