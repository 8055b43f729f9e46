//! Calls that are nearly right. Whatever the library makes of one, it neither panics nor strays.

mod call;
#[path = "../common/mod.rs"]
mod common;
mod run;
mod tensor;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use flash_attn_hip::{DType, Device, DeviceId, Error, Stream};

use call::Call;
use common::mapping::Mapping;
use tensor::Buffer;

/// Says which call failed, and that the calls are neither all refused nor all accepted.
fn fuzz(count: u64, huge: bool, accepts: impl Fn(&Call, &mut Rng) -> bool) {
    let (seeds, mut accepted) = (common::fuzz_seeds(count), 0);
    for seed in seeds.clone() {
        let random = &mut Rng::with_seed(seed);
        let call = Call::draw(random, huge);
        let outcome = catch_unwind(AssertUnwindSafe(|| accepts(&call, random)));
        accepted += u64::from(outcome.unwrap_or_else(|_| panic!("seed {seed}: {call:#?}")));
    }
    let count = seeds.end - seeds.start;
    assert!(
        count < 100 || (count / 20..count * 3 / 4).contains(&accepted),
        "{accepted} of {count}"
    );
}

fn assert_helpful(error: &Error) {
    match error {
        Error::InvalidArgument { reason, fix, .. } | Error::Unsupported { reason, fix, .. } => {
            assert!(!reason.is_empty() && !fix.is_empty(), "{error}");
        }
        Error::OutOfMemory { bytes, .. } => assert!(*bytes > 1 << 40, "{error}"),
        _ => panic!("{error}"),
    }
}

/// Only the results of a call that is accepted may change, and only in their own elements.
fn writes_only_its_results(stream: &Stream, call: &Call, random: &mut Rng) -> bool {
    let buffers: Vec<_> = (0..call.tensors.len())
        .map(|index| Buffer::new(stream, call.contents_of(index, random), random.bool()))
        .collect();
    let read = || buffers.iter().map(|buffer| buffer.bytes(stream)).collect::<Vec<_>>();
    let mut expected = read();
    // SAFETY: each buffer holds its tensors, and is read only on this stream.
    let outcome = unsafe { call.run(stream, |index| buffers[index].address(), true) };
    let got = read();
    for result in call.tensors.iter().filter(|tensor| tensor.is_result && outcome.is_ok()) {
        result.each_element(|at| {
            expected[result.buffer][at.clone()].copy_from_slice(&got[result.buffer][at])
        });
    }
    assert!(got == expected, "it wrote outside its results, and gave {outcome:?}");
    outcome.inspect_err(assert_helpful).is_ok()
}

#[test]
fn small_calls_on_the_cpu() {
    let stream = Stream::new(&Device::cpu()).unwrap();
    fuzz(4000, false, |call, random| writes_only_its_results(&stream, call, random));
}

#[test]
fn small_calls_on_gpus() {
    for gpu in common::gpus() {
        let stream = Stream::new(&gpu).unwrap();
        fuzz(150, false, |call, random| writes_only_its_results(&stream, call, random));
    }
}

/// These are only checked and planned. The tests' profile makes any overflow panic.
#[test]
#[cfg_attr(windows, ignore = "Windows grants no more memory than it has")]
fn huge_calls_are_sized_or_refused() {
    const ROOM: usize = 1 << 41;
    let mapping = Mapping::new(32 * ROOM);
    for device in common::devices() {
        let stream = Stream::new(&device).unwrap();
        fuzz(4000, true, |call, _| {
            // The CPU would read each of them.
            let is_slow = device.id() == DeviceId::Cpu
                && call.tensors.iter().any(|x| x.dtype == DType::I32 && x.len() > 1 << 16);
            if is_slow || call.tensors.iter().any(|tensor| tensor.end() > ROOM as u128) {
                return false;
            }
            let address = |index| mapping.start().wrapping_add(index * ROOM);
            // SAFETY: the mapping holds the tensors, and no GPU touches it without a launch.
            unsafe { call.run(&stream, address, false) }.inspect_err(assert_helpful).is_ok()
        });
    }
}
