//! The HIP runtime: loaded once, with status codes turned into [`Error`]s.

pub mod api;
pub mod kfd;
#[cfg(not(feature = "link-hip"))]
mod locate;

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use super::table;
use crate::{DeviceId, DeviceInfo, Error, Result};
use api::{Api, Properties, Status};

/// Names the runtime library to load.
pub const RUNTIME_VARIABLE: &str = "FLASH_ATTN_HIP_RUNTIME";

/// Calls a HIP function and checks its status. It needs an `unsafe` block around it.
macro_rules! call {
    ($hip:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $hip.check(stringify!($name), ($hip.api.$name)($($argument),*))
    };
}
pub(super) use call;

/// An initialised runtime.
pub struct Hip {
    pub api: Api,
    pub device_count: u32,
}

impl Hip {
    /// The process's runtime. A failure is not remembered: a framework may load one later.
    pub fn get() -> Result<&'static Self> {
        static HIP: OnceLock<Hip> = OnceLock::new();
        if let Some(hip) = HIP.get() {
            return Ok(hip);
        }
        let mut hip = Self { api: Api::new()?, device_count: 0 };
        let mut count = 0;
        // SAFETY: `count` outlives the call that writes it.
        let counted = unsafe {
            call!(hip, hipInit(0)).and_then(|()| call!(hip, hipGetDeviceCount(&mut count)))
        };
        match counted {
            Err(Error::Runtime { code, .. }) if api::NO_DEVICE.contains(&code) => {}
            other => other?,
        }
        hip.device_count = count.max(0) as u32;
        Ok(HIP.get_or_init(|| hip))
    }

    pub fn check(&self, call: &'static str, code: Status) -> Result<()> {
        if code == api::SUCCESS {
            return Ok(());
        }
        // SAFETY: both calls take any value, and the text is static or null.
        let description = unsafe {
            // Clears the thread's last error, which a framework would take for its own.
            (self.api.hipGetLastError)();
            let text = (self.api.hipGetErrorString)(code);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Err(Error::Runtime { call, code, description: description.to_string_lossy().into() })
    }

    /// Describes the GPU `index`, which is below [`device_count`](Self::device_count).
    pub fn describe(&self, index: u32) -> Result<DeviceInfo> {
        let mut properties = Properties([0; _]);
        let mut processors = 0;
        let (query, device) = (self.api.properties, index as c_int);
        // SAFETY: both results outlive the calls, and `Properties` is larger than the C struct.
        unsafe {
            self.check("hipGetDeviceProperties", (query.call)(&mut properties, device))?;
            let attribute = api::ATTRIBUTE_MULTIPROCESSORS;
            call!(self, hipDeviceGetAttribute(&mut processors, attribute, device))?;
        }
        let text = |offset: usize| {
            CStr::from_bytes_until_nul(&properties.0[offset..]).unwrap_or(c"").to_string_lossy()
        };
        Ok(DeviceInfo {
            id: DeviceId::Hip(index),
            name: text(0).into(),
            arch: table::without_features(&text(query.arch_name_offset)).into(),
            processors: processors.max(0) as usize,
        })
    }

    /// Runs `work` with `index` as the thread's current device, then restores the caller's.
    pub fn on_device<T>(&self, index: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (mut previous, wanted) = (0, index as c_int);
        // SAFETY: `previous` outlives the call that writes it.
        unsafe { call!(self, hipGetDevice(&mut previous))? };
        if previous == wanted {
            return work();
        }
        // SAFETY: the runtime checks the index.
        let select = |device| unsafe { call!(self, hipSetDevice(device)) };
        select(wanted)?;
        let result = work();
        select(previous).and(result)
    }
}
