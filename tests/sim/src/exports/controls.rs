//! The simulator's own functions, with which tests watch a program and make its calls fail.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::ptr::null;
use std::sync::atomic::Ordering;

use super::{OUT_OF_MEMORY, Status, lock};
use crate::block::GLOBAL_ACCESSES;
use crate::launch::SKIPS_KERNELS;
use crate::table::Vendor;

thread_local! {
    pub(super) static BLOCKING_CALLS: Cell<u64> = const { Cell::new(0) };
    static CALLS_BEFORE_FAILURE: Cell<Option<u64>> = const { Cell::new(None) };
    static FAILED_CALL: Cell<Option<&'static CStr>> = const { Cell::new(None) };
}

/// A failure that a test has asked for.
pub(super) struct Injected {
    pub status: Status,
    /// A release takes effect all the same, since its caller can do no more.
    pub takes_effect: bool,
}

/// Counts a call of `function`.
pub(super) fn injected_failure(function: &'static CStr) -> Option<Injected> {
    let before = CALLS_BEFORE_FAILURE.get()?;
    CALLS_BEFORE_FAILURE.set(before.checked_sub(1));
    if before > 0 {
        return None;
    }
    FAILED_CALL.set(Some(function));
    let has = |word| function.to_string_lossy().contains(word);
    let statuses = [
        ("Malloc", OUT_OF_MEMORY),
        ("MemAlloc", OUT_OF_MEMORY),
        ("ModuleLoad", 209),
        ("GetFunction", 500),
        ("Launch", 719),
    ];
    let status = statuses.into_iter().find(|&(word, _)| has(word)).map_or(999, |(_, code)| code);
    Some(Injected { status, takes_effect: ["Free", "Destroy", "Unload"].into_iter().any(has) })
}

/// Lets this thread make so many calls, and fails the next.
#[unsafe(no_mangle)]
extern "C" fn flashSimFailAfter(calls: u64) {
    CALLS_BEFORE_FAILURE.set(Some(calls));
}

/// The name of the call that was failed, or null if it has not come. Then none will be.
#[unsafe(no_mangle)]
extern "C" fn flashSimTakeFailedCall() -> *const c_char {
    CALLS_BEFORE_FAILURE.set(None);
    FAILED_CALL.take().map_or(null(), CStr::as_ptr)
}

/// How many calls this thread has made that allocate, free or wait.
#[unsafe(no_mangle)]
extern "C" fn flashSimBlockingCalls() -> u64 {
    BLOCKING_CALLS.get()
}

/// How many allocations, streams, events and modules the process has.
#[unsafe(no_mangle)]
extern "C" fn flashSimLiveObjects() -> u64 {
    [Vendor::Amd, Vendor::Nvidia].map(|vendor| lock(vendor).live_objects() as u64).iter().sum()
}

/// How many loads and stores of global memory the process's kernels have made, over all lanes.
#[unsafe(no_mangle)]
extern "C" fn flashSimGlobalAccesses() -> u64 {
    GLOBAL_ACCESSES.load(Ordering::Relaxed)
}

/// From now on, the process's launches are checked and logged, but not run.
#[unsafe(no_mangle)]
extern "C" fn flashSimSkipKernels() {
    SKIPS_KERNELS.store(true, Ordering::Relaxed);
}
