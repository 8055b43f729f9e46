//! The functions that only the CUDA driver has. A primary context is its device's number plus one.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::slice;

use super::common::dead;
use super::{Failure, INVALID_VALUE, Outcome, Status, call, last_message, write_text};
use crate::fault::fault;
use crate::runtime::Handle;
use crate::table::Vendor::Nvidia;

thread_local! {
    static CONTEXTS: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// Unlike HIP, the driver has no default.
pub(super) fn current_device() -> Outcome<usize> {
    let context = CONTEXTS.with_borrow(|stack| stack.last().copied());
    Ok(context.ok_or_else(|| fault!(BadHandle, "this thread has no current context"))? - 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_: Status, text: &mut *const c_char) -> Status {
    *text = last_message();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut c_int, ordinal: c_int) -> Status {
    call(Nvidia, |call| call.chip(ordinal).map(|_| *device = ordinal))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, length: c_int, device: c_int) -> Status {
    // SAFETY: the caller gives the buffer's length.
    let name = unsafe { slice::from_raw_parts_mut(name, length as usize) };
    call(Nvidia, |call| call.chip(device).map(|chip| write_text(&chip.product_name(), name)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int) -> Status {
    call(Nvidia, |call| call.chip(device).map(|_| *context = device as usize + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    call(Nvidia, |call| {
        call.chip(context as c_int - 1).map_err(|_| dead("context", context))?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: &mut Handle) -> Status {
    call(Nvidia, |call| {
        *context = call.device()? + 1;
        CONTEXTS.with_borrow_mut(Vec::pop);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int) -> Status {
    const MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
    call(Nvidia, |call| {
        if attribute != MAX_DYNAMIC_SHARED_BYTES {
            return Err(Failure::Status(INVALID_VALUE));
        }
        let found = call.runtime.functions.get_mut(&function);
        Ok(found.ok_or_else(|| dead("function", function))?.1.allow_dynamic_lds(value as u32)?)
    })
}
