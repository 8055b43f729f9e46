//! The functions that only HIP has, as in HIP 6.4 or 5.7.

use std::cell::Cell;
use std::ffi::{c_char, c_int};

use super::{Call, Failure, IS_HIP_5, LAST_ERROR, Outcome, Status, last_message, write_text};
use crate::fault::fault;
use crate::machine::libraries;

const NO_BINARY_FOR_GPU: Status = 209;

thread_local! {
    static DEVICE: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn current_device() -> usize {
    DEVICE.get()
}

/// What HIP asks of a module's image, beside that it fits the chip.
pub(super) fn check_image(image: &[u8]) -> Outcome {
    const ABI_VERSION_OFFSET: usize = 8;
    const CODE_OBJECT_V5: u8 = 3;
    if libraries::holding(image.as_ptr().cast()).is_some() {
        let why = "HIP would open that file again, and fail if its path had a space";
        return Err(fault!(WrongCodeObject, "the image is static data: {why}").into());
    }
    match image.get(ABI_VERSION_OFFSET) {
        Some(&version) if IS_HIP_5 && version > CODE_OBJECT_V5 => {
            Err(Failure::Status(NO_BINARY_FOR_GPU))
        }
        _ => Ok(()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(_: Status) -> *const c_char {
    last_message()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> Status {
    LAST_ERROR.take()
}

export_as! {
    Amd,

    fn hipGetDevice(_call, device: &mut c_int) {
        *device = DEVICE.get() as c_int;
        Ok(())
    }

    fn hipSetDevice(call, device: c_int) {
        call.chip(device).map(|_| DEVICE.set(device as usize))
    }

    // Later releases keep this one, with HIP 5's layout.
    fn hipGetDeviceProperties(call, properties: &mut [u8; 792], device: c_int) {
        describe(call, device, properties, 396)
    }
}

#[cfg(not(feature = "hip-5"))]
export_as! {
    Amd,

    fn hipGetDevicePropertiesR0600(call, properties: &mut [u8; 1472], device: c_int) {
        const WARP_SIZE: usize = 308;
        let wave_size = call.chip(device)?.wave_size as u32;
        describe(call, device, properties, 1160)?;
        properties[WARP_SIZE..][..4].copy_from_slice(&wave_size.to_ne_bytes());
        Ok(())
    }
}

fn describe(call: Call, device: c_int, properties: &mut [u8], arch_name_offset: usize) -> Outcome {
    let chip = call.chip(device)?;
    write_text(&chip.product_name(), properties);
    write_text(&chip.arch_with_features(), &mut properties[arch_name_offset..]);
    Ok(())
}
