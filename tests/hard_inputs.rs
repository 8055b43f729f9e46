//! Hard inputs that are too long, or need too many draws, to be cases of `check`.

mod common;

use flash_attn_hip::conformance::{Call, Inputs, Kind, Limits, Options, Quantity, Random, Shape};
use flash_attn_hip::{DType, Device, Stream};

fn assert_holds(devices: &[Device], limits: &Limits, call: &Call, seed: u64) {
    for device in devices {
        let results = call.run(&Stream::new(device).unwrap()).unwrap();
        let verdict = limits.judge(call, &results).unwrap();
        eprintln!("{} {verdict}", common::label(device));
        assert!(verdict.passed(), "{}, seed {seed}: {call}\n{verdict}", common::label(device));
    }
}

/// Each weight of the tail is 2^-27 of the sink's. Without them, 32,768 keys are off by 16 floors.
#[test]
fn a_long_tail_behind_a_sink_keeps_three_floors_in_both_passes() {
    let seed = common::fuzz_seeds(1).start;
    let shape = Shape::new(64, 32_768, 64);
    let mut inputs = Inputs::random(DType::F16, shape, &mut Random::new(seed));
    inputs.put_tail_behind_sink(19.0, 0.1);
    inputs.dout *= 256.0;
    assert_holds(&common::devices(), &Limits::new(Kind::Extreme), &Call::new(shape, inputs), seed);
}

/// The two slopes of a row can differ a thousandfold. The correction of dq then moves the rounding
/// of the larger dS to an element whose other terms are tiny.
#[test]
fn two_keys_under_a_tight_softcap_keep_the_bound_per_element() {
    let shape = Shape::new(127, 2, 64);
    let limits = Limits { per_element: Quantity::ALL.into(), ..Limits::new(Kind::Random) };
    for seed in common::fuzz_seeds(50) {
        let random = &mut Random::new(seed);
        let options = Options {
            softcap: Some(1.0),
            bias: Some(random.normals((1, 1, 127, 2))),
            dropout: Some((0.5, seed)),
            ..Options::default()
        };
        let call = Call::new(shape, Inputs::random(DType::BF16, shape, random));
        assert_holds(&common::devices(), &limits, &call.with(options).unwrap(), seed);
    }
}
