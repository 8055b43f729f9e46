//! What only the CUDA driver has.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null, null_mut, with_exposed_provenance_mut};
use std::sync::{Mutex, PoisonError};

use super::api::{Api, ExchangeCaptureMode, Function, Handle, Status};
use super::library::{self, Library};
use super::{Runtime, call};
use crate::gpu::table::Vendor;
use crate::machine::{gpus, libraries};
use crate::{DeviceId, DeviceInfo, Error, Result};

const ATTRIBUTE_MULTIPROCESSORS: c_int = 16;
pub const ATTRIBUTE_KERNEL_TIMEOUT: c_int = 17;
const ATTRIBUTE_CAPABILITY_MAJOR: c_int = 75;
const ATTRIBUTE_CAPABILITY_MINOR: c_int = 76;
const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: c_int = 8;

pub struct Cuda {
    error_string: Function<unsafe extern "C" fn(Status, *mut *const c_char) -> Status>,
    device: Function<unsafe extern "C" fn(*mut c_int, c_int) -> Status>,
    device_name: Function<unsafe extern "C" fn(*mut u8, c_int, c_int) -> Status>,
    retain_primary_context: Function<unsafe extern "C" fn(*mut Handle, c_int) -> Status>,
    push_context: Function<unsafe extern "C" fn(Handle) -> Status>,
    pop_context: Function<unsafe extern "C" fn(*mut Handle) -> Status>,
    set_function_attribute: Function<unsafe extern "C" fn(Handle, c_int, c_int) -> Status>,
    pub exchange_capture_mode: ExchangeCaptureMode,
    /// The address of each open device's primary context. They are never released.
    contexts: Mutex<BTreeMap<u32, usize>>,
}

impl Cuda {
    pub fn load() -> Result<(Api, Self)> {
        let path = library::named_library(Vendor::Nvidia).unwrap_or(libraries::CUDA.into());
        let library = Library::open(path, "NVIDIA's driver 450").map_err(|reason| {
            let variable = library::library_variable(Vendor::Nvidia);
            let install = gpus::system().install_nvidia_driver();
            let fix = format!("{install}, or set {variable} to its {}", libraries::CUDA);
            Error::unavailable(reason, fix)
        })?;
        // SAFETY: each type is the function's signature in `cuda.h`.
        let cuda = unsafe {
            Self {
                error_string: library.function("cuGetErrorString")?,
                device: library.function("cuDeviceGet")?,
                device_name: library.function("cuDeviceGetName")?,
                retain_primary_context: library.function("cuDevicePrimaryCtxRetain")?,
                push_context: library.function("cuCtxPushCurrent_v2")?,
                pop_context: library.function("cuCtxPopCurrent_v2")?,
                set_function_attribute: library.function("cuFuncSetAttribute")?,
                exchange_capture_mode: library.function("cuThreadExchangeStreamCaptureMode")?,
                contexts: Mutex::default(),
            }
        };
        Ok((Api::of_cuda(&library)?, cuda))
    }

    /// Null, or static text.
    pub fn explain(&self, code: Status) -> *const c_char {
        let mut text = null();
        // SAFETY: the call takes any code, and `text` outlives it.
        unsafe { (self.error_string.call)(code, &mut text) };
        text
    }

    pub fn describe(&self, runtime: &Runtime, index: u32) -> Result<DeviceInfo> {
        let (device, mut name) = (self.device(runtime, index)?, [0; 256]);
        // SAFETY: the call is told how long `name` is.
        unsafe {
            call!(runtime, self.device_name, name.as_mut_ptr(), name.len() as c_int, device)?
        };
        let major = runtime.attribute(ATTRIBUTE_CAPABILITY_MAJOR, device)?;
        let minor = runtime.attribute(ATTRIBUTE_CAPABILITY_MINOR, device)?;
        Ok(DeviceInfo {
            id: DeviceId::of(Vendor::Nvidia, index),
            name: CStr::from_bytes_until_nul(&name).unwrap_or(c"").to_string_lossy().into(),
            arch: format!("sm_{major}{minor}"),
            processors: runtime.attribute(ATTRIBUTE_MULTIPROCESSORS, device)?,
        })
    }

    /// Uses the primary context, which frameworks share, so that their pointers and streams work.
    pub fn on_device<T>(
        &self,
        runtime: &Runtime,
        index: u32,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut context = self.primary_context(runtime, index)?;
        // SAFETY: the context is retained.
        unsafe { call!(runtime, self.push_context, context)? };
        let result = work();
        // SAFETY: this undoes the push, and `context` outlives the call that writes it.
        let restored = unsafe { call!(runtime, self.pop_context, &mut context) };
        result.and_then(|value| restored.map(|()| value))
    }

    /// A kernel gets more than 48 KB only on request.
    ///
    /// # Safety
    ///
    /// `function` must be a loaded kernel.
    pub unsafe fn allow_lds(&self, runtime: &Runtime, function: Handle, bytes: u32) -> Result<()> {
        let attribute = FUNCTION_MAX_DYNAMIC_SHARED_BYTES;
        // SAFETY: see above.
        unsafe { call!(runtime, self.set_function_attribute, function, attribute, bytes as c_int) }
    }

    pub fn device(&self, runtime: &Runtime, index: u32) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: `device` outlives the call that writes it.
        unsafe { call!(runtime, self.device, &mut device, index as c_int) }.map(|()| device)
    }

    fn primary_context(&self, runtime: &Runtime, index: u32) -> Result<Handle> {
        let mut contexts = self.contexts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&address) = contexts.get(&index) {
            return Ok(with_exposed_provenance_mut(address));
        }
        let (device, mut context) = (self.device(runtime, index)?, null_mut());
        // SAFETY: `context` outlives the call that writes it.
        unsafe { call!(runtime, self.retain_primary_context, &mut context, device)? };
        contexts.insert(index, context.expose_provenance());
        Ok(context)
    }
}
