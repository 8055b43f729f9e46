//! The sample of the conformance cases that every GPU gets, even those that get nothing else.
//!
//! The simulator builds each kernel at its first launch, so these stay with one kernel apiece.

mod common;

use flash_attn_hip::conformance::Case;
use flash_attn_hip::{DType, Stream};

fn assert_holds_on_every_gpu(name: &str, dtype: DType) {
    let case = Case::named(name).unwrap();
    let call = case.call(dtype).unwrap();
    for gpu in common::usable_gpus() {
        let results = call.run(&Stream::new(&gpu).unwrap()).unwrap();
        let verdict = case.limits.judge(&call, &results).unwrap();
        assert!(verdict.passed(), "{}: {verdict}", common::label(&gpu));
    }
}

#[test]
fn small_gradients_in_fp16() {
    assert_holds_on_every_gpu("small-gradient", DType::F16);
}

#[test]
fn narrower_values_in_bf16() {
    assert_holds_on_every_gpu("narrow-values", DType::BF16);
}

#[test]
fn head_dim_256_in_bf16() {
    assert_holds_on_every_gpu("head-dim-256", DType::BF16);
}

#[test]
fn the_widest_heads_in_bf16() {
    assert_holds_on_every_gpu("head-dim-512", DType::BF16);
}

#[test]
fn lists_over_a_latent_cache_in_fp8() {
    assert_holds_on_every_gpu("top-k-fp8", DType::BF16);
}

#[test]
fn every_option_in_fp16() {
    assert_holds_on_every_gpu("everything-packed", DType::F16);
}

#[test]
fn an_fp8_cache_in_fp16() {
    assert_holds_on_every_gpu("fp8-cache", DType::F16);
}

#[test]
fn every_option_in_fp32() {
    assert_holds_on_every_gpu("everything-packed", DType::F32);
}
