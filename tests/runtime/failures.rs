//! Each call into the runtime fails in turn.

use std::collections::BTreeSet;
use std::fmt::Debug;

use flash_attn_hip::{DType, Device, DeviceId, Error, Result, Stream, Tensor};

use crate::common::rerun::simulating;
use crate::common::simulator::{self, failing, live_objects};
use crate::{both_passes, random};

/// The other HIP device is the caller's, so that the library has to switch.
const CALLERS_DEVICE: i32 = 0;
const ARCHS: &str = "gfx1101,gfx90a,sm_80";

/// If these fail, nothing can give the caller its device back.
const RESTORING: [&str; 2] = ["hipSetDevice", "cuCtxPopCurrent_v2"];
/// Parts of the names of the calls that a drop makes. It has nobody to tell of a failure.
const IN_A_DROP: [&str; 8] = [
    "Free",
    "Destroy",
    "CaptureMode",
    "StreamSynchronize",
    "hipGetDevice",
    "hipSetDevice",
    "CtxPush",
    "CtxPop",
];

/// Fails the first call of `work`, then the second, until it has no more. `after` follows each
/// failure. Returns the functions whose failure came back as an error.
fn fail_each_call<T: PartialEq + Debug>(
    work: impl Fn() -> Result<T>,
    after: impl Fn(&str),
) -> BTreeSet<&'static str> {
    let (mut reported, mut survivors) = (BTreeSet::new(), Vec::new());
    for index in 0.. {
        simulator::select(CALLERS_DEVICE);
        let (result, failed) = failing(index, &work);
        let Some(name) = failed else {
            let expected = result.unwrap();
            assert!(survivors.iter().all(|result| *result == expected));
            break;
        };
        match result {
            Err(Error::Runtime { call, .. }) if call == name => _ = reported.insert(name),
            Err(Error::OutOfMemory { .. }) if name.contains("lloc") => _ = reported.insert(name),
            Ok(value) if IN_A_DROP.iter().any(|part| name.contains(part)) => survivors.push(value),
            other => panic!("{name}, call {index}, failed and gave {other:?}"),
        }
        if !RESTORING.contains(&name) {
            assert_eq!(simulator::current_devices(), (CALLERS_DEVICE, 0), "after {name}");
        }
        if name.starts_with("hip") {
            assert_eq!(simulator::last_hip_error(), 0, "{name} left its error behind");
        }
        after(name);
    }
    reported
}

/// Releases what a failure has left, as any allocation does.
fn allocate(stream: &Stream) -> Result<()> {
    Tensor::zeros(stream, DType::U8, &[1]).map(drop)
}

fn assert_survives_each_failure(id: DeviceId, expected: &[&str]) {
    // A runtime that has started is remembered, which shifts the later calls. So start it apart.
    let beyond = if matches!(id, DeviceId::Hip(_)) { DeviceId::Hip(9) } else { DeviceId::Cuda(9) };
    let start = || match Device::open(beyond) {
        Err(Error::InvalidArgument { argument: "device", .. }) => Ok(()),
        other => other.map(drop),
    };
    let mut reported = fail_each_call(start, |_| {});
    reported.extend(fail_each_call(|| Device::open(id).map(drop), |_| {}));
    let stream = Stream::new(&Device::open(id).unwrap()).unwrap();
    allocate(&stream).unwrap();
    let loads_on_first_use = |name: &str| name.contains("16_d") || name.contains("32_d");
    let objects = flash_attn_hip::code_objects().iter();
    let modules = match id {
        DeviceId::Hip(_) => objects.filter(|x| x.arch == "gfx90a").count(),
        _ => objects.filter(|x| x.arch == "sm_80" && !loads_on_first_use(x.name)).count(),
    };
    assert_eq!(live_objects(), modules as u64 + 1, "opening leaked");

    let work = || {
        let (first, second) = (Stream::new(stream.device())?, Stream::new(stream.device())?);
        let (q, zeros) = (random(&first, 0)?, Tensor::zeros(&second, DType::BF16, &[1, 4, 2, 20])?);
        second.time(|| Ok(()))?;
        let results = both_passes([&first, &second], &q, &zeros)?;
        // As bits, since they stay NaN where the simulator runs no kernels.
        Ok(results.iter().map(|result| result.mapv(f64::to_bits)).collect::<Vec<_>>())
    };
    let right = work().unwrap();
    // NVIDIA has now loaded the kernels of both backward passes.
    let baseline = modules as u64 + if matches!(id, DeviceId::Hip(_)) { 1 } else { 3 };
    assert_eq!(live_objects(), baseline, "the first calls leaked");
    reported.extend(fail_each_call(work, |name| {
        assert_eq!(work().unwrap(), right, "after {name}");
        assert_eq!(live_objects(), baseline, "{name} leaked");
    }));

    // A second failure, while the first is being cleared up.
    let leave_one = |_: &str| {
        allocate(&stream).unwrap();
        assert_eq!(live_objects(), baseline);
        let tensor = random(&stream, 0).unwrap();
        failing(0, || drop(tensor));
        assert_eq!(live_objects(), baseline + 1);
    };
    leave_one("");
    reported.extend(fail_each_call(|| allocate(&stream), leave_one));

    let missing: Vec<_> = expected.iter().filter(|name| !reported.contains(*name)).collect();
    assert!(missing.is_empty(), "no error came from {missing:?}");
}

#[test]
fn on_hip() {
    let expected = "hipInit hipGetDeviceCount hipGetDevicePropertiesR0600 hipDeviceGetAttribute \
        hipGetDevice hipSetDevice hipModuleLoadData hipModuleGetFunction hipModuleLaunchKernel \
        hipMalloc hipMemcpyHtoDAsync hipMemcpyDtoHAsync hipMemsetD8Async hipStreamCreateWithFlags \
        hipStreamSynchronize hipStreamWaitEvent hipEventCreateWithFlags hipEventRecord \
        hipEventSynchronize hipEventElapsedTime hipDeviceSynchronize";
    let expected: Vec<_> = expected.split(' ').collect();
    simulating(ARCHS, |_| assert_survives_each_failure(DeviceId::Hip(1), &expected));
}

#[test]
fn on_cuda() {
    let expected = "cuInit cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute \
        cuDevicePrimaryCtxRetain cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuModuleLoadData \
        cuModuleGetFunction cuFuncSetAttribute cuLaunchKernel cuMemAlloc_v2 cuMemcpyHtoDAsync_v2 \
        cuMemcpyDtoHAsync_v2 cuMemsetD8Async cuStreamCreate cuStreamSynchronize cuStreamWaitEvent \
        cuEventCreate cuEventRecord cuEventSynchronize cuEventElapsedTime cuCtxSynchronize";
    let expected: Vec<_> = expected.split(' ').collect();
    simulating(ARCHS, |_| assert_survives_each_failure(DeviceId::Cuda(0), &expected));
}

#[test]
fn a_tensor_larger_than_the_device_is_an_error_with_its_size() {
    for device in crate::common::devices() {
        let stream = Stream::new(&device).unwrap();
        let error = Tensor::zeros(&stream, DType::F32, &[1 << 58]).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { bytes, .. } if bytes == 1 << 60), "{error}");
        allocate(&stream).unwrap();
    }
}
