//! The functions that only the CUDA driver has. A primary context is its device's number plus one.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::slice;

use super::common::dead;
use super::{Failure, INVALID_VALUE, Outcome, Status, last_message, write_text};
use crate::fault::fault;
use crate::runtime::Handle;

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
extern "C" fn cuGetErrorName(status: Status, text: &mut *const c_char) -> Status {
    cuGetErrorString(status, text)
}

export_as! {
    Nvidia,

    fn cuDeviceGet(call, device: &mut c_int, ordinal: c_int) {
        call.chip(ordinal).map(|_| *device = ordinal)
    }

    fn cuDeviceGetName(call, name: *mut u8, length: c_int, device: c_int) {
        // SAFETY: the caller gives the buffer's length.
        let name = unsafe { slice::from_raw_parts_mut(name, length as usize) };
        call.chip(device).map(|chip| write_text(&chip.product_name(), name))
    }

    fn cuDevicePrimaryCtxRetain(call, context: &mut Handle, device: c_int) {
        call.chip(device).map(|_| *context = device as usize + 1)
    }

    fn cuCtxGetCurrent(_call, context: &mut Handle) {
        *context = CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0));
        Ok(())
    }

    fn cuCtxPushCurrent_v2(call, context: Handle) {
        call.chip(context as c_int - 1).map_err(|_| dead("context", context))?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    }

    fn cuCtxSetCurrent(call, context: Handle) {
        call.chip(context as c_int - 1).map_err(|_| dead("context", context))?;
        CONTEXTS.with_borrow_mut(|stack| {
            stack.pop();
            stack.push(context);
        });
        Ok(())
    }

    fn cuCtxPopCurrent_v2(call, context: &mut Handle) {
        *context = call.device()? + 1;
        CONTEXTS.with_borrow_mut(Vec::pop);
        Ok(())
    }

    fn cuFuncSetAttribute(call, function: Handle, attribute: c_int, value: c_int) {
        const MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
        if attribute != MAX_DYNAMIC_SHARED_BYTES {
            return Err(Failure::Status(INVALID_VALUE));
        }
        let found = call.runtime.functions.get_mut(&function);
        Ok(found.ok_or_else(|| dead("function", function))?.1.allow_dynamic_lds(value as u32)?)
    }
}
