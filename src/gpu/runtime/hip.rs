//! What only HIP has.

use std::ffi::{CStr, c_char, c_int};

use super::api::{Api, ExchangeCaptureMode, Function, Status};
use super::{Runtime, call};
use crate::gpu::table::{self, Vendor};
use crate::{DeviceId, DeviceInfo, Result};

const ATTRIBUTE_MULTIPROCESSORS: c_int = 63;
const HIP_5_ARCH_NAME_OFFSET: usize = 396;

/// Room for every release's `hipDeviceProp_t`. The product name is its first field.
#[repr(C, align(8))]
struct Properties([u8; 4096]);

pub struct Hip {
    error_string: Function<unsafe extern "C" fn(Status) -> *const c_char>,
    take_last_error: Function<unsafe extern "C" fn() -> Status>,
    get_device: Function<unsafe extern "C" fn(*mut c_int) -> Status>,
    set_device: Function<unsafe extern "C" fn(c_int) -> Status>,
    properties: Function<unsafe extern "C" fn(*mut Properties, c_int) -> Status>,
    pub exchange_capture_mode: ExchangeCaptureMode,
    /// In [`Properties`], whose layout changed with HIP 6.
    arch_name_offset: usize,
}

impl Hip {
    #[cfg(not(feature = "link-hip"))]
    pub fn load() -> Result<(Api, Self)> {
        const HIP_6_ARCH_NAME_OFFSET: usize = 1160;
        let library = super::locate_hip::load()?;
        // SAFETY: each type is the function's signature in `hip_runtime_api.h`.
        let hip = unsafe {
            let (properties, arch_name_offset) =
                match library.function("hipGetDevicePropertiesR0600") {
                    Ok(function) => (function, HIP_6_ARCH_NAME_OFFSET),
                    Err(_) => (library.function("hipGetDeviceProperties")?, HIP_5_ARCH_NAME_OFFSET),
                };
            Self {
                error_string: library.function("hipGetErrorString")?,
                take_last_error: library.function("hipGetLastError")?,
                get_device: library.function("hipGetDevice")?,
                set_device: library.function("hipSetDevice")?,
                properties,
                exchange_capture_mode: library.function("hipThreadExchangeStreamCaptureMode")?,
                arch_name_offset,
            }
        };
        Ok((Api::of_hip(&library)?, hip))
    }

    #[cfg(feature = "link-hip")]
    pub fn load() -> Result<(Api, Self)> {
        use super::api::linked;

        // `hip-sys` links the library, but has no binding of this.
        unsafe extern "C" {
            fn hipThreadExchangeStreamCaptureMode(mode: *mut c_int) -> Status;
        }

        if let Some(path) = super::library::named_library(Vendor::Amd) {
            let variable = super::library::library_variable(Vendor::Amd);
            let reason = format!("{variable} is {path:?}, but HIP was linked in");
            let fix = "unset it, or build without the `link-hip` feature";
            return Err(crate::Error::unavailable(reason, fix));
        }
        // SAFETY: as for the common functions. `hip-sys` binds the unversioned properties call,
        // which keeps HIP 5's layout in later releases.
        let hip = unsafe {
            Self {
                error_string: linked!(hipGetErrorString),
                take_last_error: linked!(hipGetLastError),
                get_device: linked!(hipGetDevice),
                set_device: linked!(hipSetDevice),
                properties: linked!(hipGetDeviceProperties),
                exchange_capture_mode: Function {
                    name: "hipThreadExchangeStreamCaptureMode",
                    call: hipThreadExchangeStreamCaptureMode,
                },
                arch_name_offset: HIP_5_ARCH_NAME_OFFSET,
            }
        };
        Ok((Api::of_linked_hip(), hip))
    }

    /// Null, or static text.
    pub fn explain(&self, code: Status) -> *const c_char {
        // SAFETY: both calls take any value.
        unsafe {
            // A framework would take the thread's last error for its own.
            (self.take_last_error.call)();
            (self.error_string.call)(code)
        }
    }

    pub fn describe(&self, runtime: &Runtime, index: u32) -> Result<DeviceInfo> {
        let mut properties = Properties([0; _]);
        // SAFETY: `Properties` is larger than the C struct.
        unsafe { call!(runtime, self.properties, &mut properties, index as c_int)? };
        let text = |offset: usize| {
            CStr::from_bytes_until_nul(&properties.0[offset..]).unwrap_or(c"").to_string_lossy()
        };
        Ok(DeviceInfo {
            id: DeviceId::of(Vendor::Amd, index),
            name: text(0).into(),
            arch: table::without_features(&text(self.arch_name_offset)).into(),
            processors: runtime.attribute(ATTRIBUTE_MULTIPROCESSORS, index as c_int)?,
        })
    }

    pub fn on_device<T>(
        &self,
        runtime: &Runtime,
        index: u32,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (mut previous, wanted) = (0, index as c_int);
        // SAFETY: `previous` outlives the call that writes it.
        unsafe { call!(runtime, self.get_device, &mut previous)? };
        if previous == wanted {
            return work();
        }
        // SAFETY: the runtime checks the index.
        let select = |device| unsafe { call!(runtime, self.set_device, device) };
        select(wanted)?;
        let result = work();
        let restored = select(previous);
        result.and_then(|value| restored.map(|()| value))
    }
}
