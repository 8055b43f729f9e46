//! Calls into the simulator that go around the library.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use flash_attn_hip::{DeviceId, Stream};
use libloading::Library;

/// Calls a function of the simulator.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: each use gives the signature that the function has in `tests/sim/src/exports/`.
        unsafe {
            let function = SIMULATOR.get::<extern "C" fn($($type),*) -> $result>(stringify!($name));
            function.unwrap()($($argument),*)
        }
    };
}

static SIMULATOR: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: it has no initialisers.
    unsafe { Library::new(env::var_os("FLASH_ATTN_HIP_RUNTIME").unwrap()).unwrap() }
});

/// The count of this thread's calls that allocate, free or wait.
pub fn blocking_calls() -> u64 {
    call!(flashSimBlockingCalls() -> u64)
}

/// The count of the process's allocations, streams, events and modules.
pub fn live_objects() -> u64 {
    call!(flashSimLiveObjects() -> u64)
}

/// The count of loads and stores of global memory by all lanes of the process's kernels.
pub fn global_accesses() -> u64 {
    call!(flashSimGlobalAccesses() -> u64)
}

/// From now on, the process's launches are checked and logged, but not run.
pub fn skip_kernels() {
    call!(flashSimSkipKernels() -> ());
}

/// Runs `work`, of whose calls into the runtime that of this `index` fails. Also returns its name.
pub fn failing<T>(index: u64, work: impl FnOnce() -> T) -> (T, Option<&'static str>) {
    call!(flashSimFailAfter(index => u64) -> ());
    let result = work();
    let name = call!(flashSimTakeFailedCall() -> *const c_char);
    // SAFETY: what is not null is static text.
    (result, (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_str().unwrap()))
}

/// The error that a framework would find on this thread.
pub fn last_hip_error() -> c_int {
    call!(hipGetLastError() -> c_int)
}

/// This thread's HIP device and CUDA context. Both makers must be simulated.
pub fn current_devices() -> (c_int, usize) {
    let (mut device, mut context) = (-1, usize::MAX);
    assert_eq!(call!(hipGetDevice(&mut device => *mut c_int) -> c_int), 0);
    assert_eq!(call!(cuCtxGetCurrent(&mut context => *mut usize) -> c_int), 0);
    (device, context)
}

/// Makes a HIP device current, and no CUDA context.
pub fn select(device: c_int) {
    assert_eq!(call!(hipSetDevice(device => c_int) -> c_int), 0);
    while current_devices().1 != 0 {
        call!(cuCtxPopCurrent_v2(&mut 0 => *mut usize) -> c_int);
    }
}

/// Whether a capture of a stream of `hip:0` survives `work`.
pub fn captures(stream: &Stream, work: impl FnOnce()) -> bool {
    assert_eq!(stream.device().id(), DeviceId::Hip(0));
    let (stream, graph) = (stream.as_raw().unwrap(), &mut null_mut());
    assert_eq!(call!(hipStreamBeginCapture(stream => *mut c_void, 0 => c_int) -> c_int), 0);
    work();
    call!(hipStreamEndCapture(stream => *mut c_void, graph => *mut *mut c_void) -> c_int) == 0
}
