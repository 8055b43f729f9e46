//! Hard inputs that are too long, or need too many draws, to be cases of `check`.

mod common;

use flash_attn_hip::conformance::{
    Answer, Call, Inputs, Kind, Limits, Options, Quantity, Random, Shape,
};
use flash_attn_hip::{DType, Device, Stream};

fn assert_holds(devices: &[Device], limits: &Limits, call: &Call, seed: u64) {
    let answer = Answer::of(call).unwrap();
    for device in devices {
        let results = call.run(&Stream::new(device).unwrap()).unwrap();
        let verdict = limits.judge_by(&answer, call, &results).unwrap();
        println!("{} {verdict}", common::label(device));
        assert!(verdict.passed(), "{}, seed {seed}: {call}\n{verdict}", common::label(device));
    }
}

/// Each weight of the tail is 2^-27 of the sink's.
fn assert_tail_is_kept(devices: &[Device], keys: usize) {
    let (shape, seed) = (Shape::new(64, keys, 64), common::fuzz_seeds(1).start);
    let mut inputs = Inputs::random(DType::F16, shape, &mut Random::new(seed));
    inputs.put_tail_behind_sink(19.0, 0.1);
    inputs.dout *= 256.0;
    assert_holds(devices, &Limits::new(Kind::Extreme), &Call::new(shape, inputs), seed);
}

#[test]
fn a_long_tail_behind_a_sink_keeps_three_floors_in_both_passes() {
    assert_tail_is_kept(&common::devices(), 32_768);
    if common::is_full_run() {
        // `tests/long_sums.rs` has the chips whose sums drift at this length.
        let devices = [Some(Device::cpu()), common::simulated("gfx90a")];
        assert_tail_is_kept(&devices.into_iter().flatten().collect::<Vec<_>>(), 131_072);
    }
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
