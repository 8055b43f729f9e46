//! What is particular to this backend, on every set of kernels that this machine can run: the edges
//! of its blocks, tiles and vectors, its threads and its workspace. [`conformance`](crate::conformance)
//! runs the calls and judges them.

mod decode;
mod float_mode;
mod growth;
mod long_sums;
mod mixtures;
mod phases;
mod plain;
mod sparse;
mod variants;
mod workspace;

use std::ptr::without_provenance_mut;

use crate::conformance::{
    Call, FLOAT_DTYPES, Inputs, InstructionSet, Kind, Limits, Options, Placement, Random, Results,
    Shape,
};
use crate::{DType, DeviceId, Stream, TensorViewMut};
pub use growth::count_lookup;

const HALVES: [DType; 2] = [DType::F16, DType::BF16];

/// A call on random inputs, after `change` has had its way with them and with the options.
fn call(dtype: DType, shape: Shape, change: impl FnOnce(&mut Inputs, &mut Options)) -> Call {
    let mut inputs = Inputs::random(dtype, shape, &mut Random::new(0));
    let mut options = Options::default();
    change(&mut inputs, &mut options);
    Call::new(shape, inputs).with(options).unwrap()
}

/// One in each dtype, without options.
fn calls(shape: Shape) -> [Call; 3] {
    FLOAT_DTYPES.map(|dtype| call(dtype, shape, |_, _| {}))
}

/// With all its tensors placed this way.
fn placed(call: &Call, placement: Placement) -> Call {
    let options = Options { placement, ..call.options().clone() };
    call.clone().placed([placement; 4]).with(options).unwrap()
}

/// A tensor that is only addresses, other ones for each `index`, for sizes that would not fit in
/// memory. It may go only to `workspace_size`.
fn addresses(index: usize, dtype: DType, shape: [usize; 4]) -> TensorViewMut<'static> {
    let [_, _, rows, dim] = shape;
    let (data, strides) = ((index + 1) << 40, [0, (rows * dim) as isize, dim as isize, 1]);
    let data = without_provenance_mut(data);
    // SAFETY: `workspace_size` touches no element.
    unsafe { TensorViewMut::from_raw(DeviceId::Cpu, data, dtype, &shape, &strides) }.unwrap()
}

fn sets_for(call: &Call) -> impl Iterator<Item = InstructionSet> + use<> {
    InstructionSet::available(call.inputs().dtype)
}

fn run(call: &Call, set: InstructionSet, workers: usize) -> Results {
    let results = call.run(&Stream::new(&set.device(workers)).unwrap()).unwrap();
    assert_eq!(results.strays, 0, "{set}: {call}");
    results
}

/// The results of each set of kernels, on one thread.
fn run_each(call: &Call) -> Vec<Results> {
    sets_for(call).map(|set| run(call, set, 1)).collect()
}

fn strictly(kind: Kind) -> Limits {
    Limits { is_strict: true, ..Limits::new(kind) }
}

/// Judges one result for each set of kernels.
#[track_caller]
fn assert_pass(limits: &Limits, call: &Call, results: &[Results]) {
    for (set, verdict) in sets_for(call).zip(limits.judge_each(call, results).unwrap()) {
        assert!(verdict.passed(), "{set}: {call}\n{verdict}");
    }
}

#[track_caller]
fn assert_holds(kind: Kind, call: &Call) -> Vec<Results> {
    let results = run_each(call);
    assert_pass(&strictly(kind), call, &results);
    results
}

/// `other` runs on so many `workers`, and `call` on one.
#[track_caller]
fn assert_same_bits(call: &Call, other: &Call, workers: usize) {
    for set in sets_for(call) {
        let (expected, got) = (run(call, set, 1), run(other, set, workers));
        assert!(got.is_identical_to(&expected), "{set}, {workers} workers: {other}");
        assert!(got.out.iter().chain(&got.dq).chain(&got.dk).chain(&got.dv).all(|x| !x.is_nan()));
    }
}
