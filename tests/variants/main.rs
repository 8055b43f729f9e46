//! Inputs that broke other implementations of the variants, on every device.

mod block_lists;
#[path = "../common/mod.rs"]
mod common;
mod dropout;
mod hidden_keys;
mod logits;
mod packed_mask;
mod sequences;

use common::streams;
use flash_attn_hip::conformance::{Call, Inputs, Kind, Limits, Options, Random, Results, Shape};
use flash_attn_hip::{DType, Stream};

/// Whether the device has the time for the large form of a call.
fn takes_large_calls(stream: &Stream) -> bool {
    !common::is_simulated(stream.device()) || common::is_full_run()
}

/// The same for calls that take a simulated GPU minutes. They test how blocks find their work, in
/// which chips differ only by their waves and dies.
fn takes_huge_calls(stream: &Stream) -> bool {
    let device = stream.device();
    let is_chosen = ["gfx942", "gfx1101"].contains(&device.info().arch.as_str());
    !common::is_simulated(device) || common::is_full_run() && is_chosen
}

fn random_inputs(dtype: DType, shape: Shape) -> Inputs {
    Inputs::random(dtype, shape, &mut Random::new(0))
}

fn random_call(dtype: DType, shape: Shape, options: Options) -> Call {
    Call::new(shape, random_inputs(dtype, shape)).with(options).unwrap()
}

/// The results of a call, which must keep the contract.
#[track_caller]
fn judged(stream: &Stream, kind: Kind, call: &Call) -> Results {
    let results = call.run(stream).unwrap();
    let verdict = Limits::new(kind).judge(call, &results).unwrap();
    let call: String = call.to_string().chars().take(500).collect();
    assert!(verdict.passed(), "{}: {call}\n  {verdict}", common::label(stream.device()));
    results
}
