//! The functions that only HIP has, as in HIP 6.

use std::cell::Cell;
use std::ffi::{c_char, c_int};

use super::{LAST_ERROR, Status, call, last_message, write_text};
use crate::table::Vendor::Amd;

thread_local! {
    static DEVICE: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn current_device() -> usize {
    DEVICE.get()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(_: Status) -> *const c_char {
    last_message()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> Status {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevice(device: &mut c_int) -> Status {
    *device = DEVICE.get() as c_int;
    0
}

#[unsafe(no_mangle)]
extern "C" fn hipSetDevice(device: c_int) -> Status {
    call(Amd, |call| call.chip(device).map(|_| DEVICE.set(device as usize)))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevicePropertiesR0600(properties: &mut [u8; 1472], device: c_int) -> Status {
    const ARCH_NAME_OFFSET: usize = 1160;
    call(Amd, |call| {
        let chip = call.chip(device)?;
        write_text(&chip.product_name(), properties);
        write_text(&chip.arch_with_features(), &mut properties[ARCH_NAME_OFFSET..]);
        Ok(())
    })
}
