//! The C functions that the library calls. `FLASH_SIM_ARCHS` lists the devices of both makers.
//!
//! # Safety
//!
//! Each function asks of its pointers what `hip_runtime_api.h` or `cuda.h` asks.

mod common;
mod cuda;
mod hip;

use std::cell::{Cell, RefCell};
use std::env;
use std::ffi::{CString, c_char, c_int};
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::runtime::Runtime;
use crate::table::Vendor;
use crate::{Chip, Fault};

type Status = c_int;
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;

/// An error that a correct program can meet, or a fault.
enum Failure {
    Status(Status),
    Fault(Fault),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

type Outcome<T = ()> = Result<T, Failure>;

thread_local! {
    static LAST_ERROR: Cell<Status> = const { Cell::new(0) };
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
    static BLOCKING_CALLS: Cell<u64> = const { Cell::new(0) };
}

/// One call into a vendor's runtime.
struct Call<'a> {
    vendor: Vendor,
    runtime: &'a mut Runtime,
}

fn call(vendor: Vendor, body: impl FnOnce(Call) -> Outcome) -> Status {
    static RUNTIMES: LazyLock<[Mutex<Runtime>; 2]> = LazyLock::new(|| {
        let archs = env::var("FLASH_SIM_ARCHS").unwrap_or_default();
        [Vendor::Amd, Vendor::Nvidia].map(|vendor| {
            let chips = archs.split(',').filter_map(Chip::new).filter(|chip| chip.vendor == vendor);
            Mutex::new(Runtime::new(chips.collect()))
        })
    });
    let runtime = &mut *RUNTIMES[vendor as usize].lock().unwrap_or_else(PoisonError::into_inner);
    let outcome = match runtime.devices.len() {
        0 => Err(Failure::Status(NO_DEVICE)),
        _ => body(Call { vendor, runtime }),
    };
    let (status, message) = match outcome {
        Ok(()) => return 0,
        Err(Failure::Status(status)) => (status, format!("simulated error {status}")),
        Err(Failure::Fault(fault)) => {
            fault.report();
            (fault.status(), fault.to_string())
        }
    };
    LAST_ERROR.set(status);
    LAST_MESSAGE.set(CString::new(message).unwrap_or_default());
    status
}

impl Call<'_> {
    /// The thread's current device.
    fn device(&self) -> Outcome<usize> {
        match self.vendor {
            Vendor::Amd => Ok(hip::current_device()),
            Vendor::Nvidia => cuda::current_device(),
        }
    }

    /// The same, for a call that allocates, frees or waits, and so cannot be captured in a graph.
    fn blocking(&self) -> Outcome<usize> {
        BLOCKING_CALLS.set(BLOCKING_CALLS.get() + 1);
        self.device()
    }

    fn chip(&self, device: c_int) -> Outcome<&Chip> {
        let device = self.runtime.devices.get(device as usize);
        Ok(&device.ok_or(Failure::Status(INVALID_DEVICE))?.chip)
    }
}

/// Describes the thread's latest error, which says more than its code.
fn last_message() -> *const c_char {
    LAST_MESSAGE.with_borrow(|message| message.as_ptr())
}

fn write_text(text: &str, to: &mut [u8]) {
    to.fill(0);
    let length = text.len().min(to.len().saturating_sub(1));
    to[..length].copy_from_slice(&text.as_bytes()[..length]);
}

/// The simulator's own: how many blocking calls this thread has made.
#[unsafe(no_mangle)]
extern "C" fn flashSimBlockingCalls() -> u64 {
    BLOCKING_CALLS.get()
}
