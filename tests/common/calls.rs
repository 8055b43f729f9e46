//! Inputs for calls, and what a refused call must say.

use flash_attn_hip::conformance::{Random, upload};
use flash_attn_hip::{DType, Error, Result, Stream, Tensor};

/// Normal values in bf16.
pub fn random(stream: &Stream, seed: u64, shape: &[usize]) -> Tensor {
    upload(stream, DType::BF16, &Random::new(seed).normals(shape)).unwrap()
}

/// Expects an error about the argument `name`, with `text` in its reason or its fix.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, name: &str, text: &str) {
    let message = refusal(result, name).join("; ");
    assert!(message.contains(text), "{message}");
}

/// Expects an error about the argument `name`, whose reason quotes the offending `value`.
#[track_caller]
pub fn assert_blames<T>(result: Result<T>, name: &str, value: &str) {
    let [reason, _] = refusal(result, name);
    assert!(reason.contains(value), "{reason}");
}

/// The reason and the fix.
#[track_caller]
fn refusal<T>(result: Result<T>, name: &str) -> [String; 2] {
    match result.map(drop) {
        Err(Error::InvalidArgument { argument, reason, fix, .. }) => {
            assert!(argument == name && !fix.is_empty(), "`{argument}`: {reason}; {fix}");
            [reason, fix]
        }
        other => panic!("expected an error about {name}, got {other:?}"),
    }
}
