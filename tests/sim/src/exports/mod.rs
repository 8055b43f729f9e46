//! The C functions that the library calls. `FLASH_SIM_ARCHS` lists the devices of both makers.
//!
//! # Safety
//!
//! Each function asks of its pointers what `hip_runtime_api.h` or `cuda.h` asks.

/// Exports each body as a vendor's function. Its first argument is the [`Call`].
macro_rules! export_as {
    ($vendor:ident, $(fn $name:ident($call:ident $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $crate::exports::Status {
            let name = concat!(stringify!($name), "\0").as_bytes();
            let name = std::ffi::CStr::from_bytes_with_nul(name).expect("it is an identifier");
            $crate::exports::call($crate::table::Vendor::$vendor, name, |#[allow(unused_mut)] mut $call| $body)
        }
    )*};
}

/// The same under both makers' names.
macro_rules! export {
    ($(fn $hip:ident | $cuda:ident $arguments:tt $body:block)*) => {$(
        export_as!(Amd, fn $hip $arguments $body);
        export_as!(Nvidia, fn $cuda $arguments $body);
    )*};
}

mod capture;
mod common;
mod controls;
mod cuda;
mod frameworks;
mod hip;

use std::cell::{Cell, RefCell};
use std::env;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::runtime::Runtime;
use crate::table::Vendor;
use crate::{Chip, Fault};
use controls::{BLOCKING_CALLS, Injected};

const IS_HIP_5: bool = cfg!(feature = "hip-5");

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
}

/// One call into a vendor's runtime.
struct Call<'a> {
    vendor: Vendor,
    runtime: &'a mut Runtime,
}

fn lock(vendor: Vendor) -> MutexGuard<'static, Runtime> {
    static RUNTIMES: LazyLock<[Mutex<Runtime>; 2]> = LazyLock::new(|| {
        let archs = env::var("FLASH_SIM_ARCHS").ok().filter(|_| !is_blind()).unwrap_or_default();
        [Vendor::Amd, Vendor::Nvidia].map(|vendor| {
            let chips = archs.split(',').filter_map(Chip::new).filter(|chip| chip.vendor == vendor);
            Mutex::new(Runtime::new(chips.collect()))
        })
    });
    RUNTIMES[vendor as usize].lock().unwrap_or_else(PoisonError::into_inner)
}

/// A copy of this library in a folder named `blind` sees no device, as a wrong release of HIP does.
fn is_blind() -> bool {
    let own = crate::machine::libraries::holding(is_blind as *const _);
    own.is_some_and(|file| file.iter().any(|folder| folder == "blind"))
}

fn call(vendor: Vendor, name: &'static CStr, body: impl FnOnce(Call) -> Outcome) -> Status {
    let call = Call { vendor, runtime: &mut lock(vendor) };
    let outcome = match controls::injected_failure(name) {
        Some(Injected { status, takes_effect }) => {
            if takes_effect { body(call) } else { Ok(()) }.and(Err(Failure::Status(status)))
        }
        None if !call.runtime.devices.is_empty() || name == c"hipRuntimeGetVersion" => body(call),
        None if IS_HIP_5 && name == c"hipInit" => Err(Failure::Status(INVALID_DEVICE)),
        None => Err(Failure::Status(NO_DEVICE)),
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
    fn blocking(&mut self) -> Outcome<usize> {
        self.count_as_blocking()?;
        self.device()
    }

    fn count_as_blocking(&mut self) -> Outcome {
        BLOCKING_CALLS.set(BLOCKING_CALLS.get() + 1);
        self.spoil_capture_if(|_| !capture::is_relaxed())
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
