//! A vendor's runtime: loaded once, with status codes turned into [`Error`]s.

pub mod api;
mod cuda;
mod hip;
pub mod library;
#[cfg(not(feature = "link-hip"))]
mod locate_hip;
mod object;

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Mutex, OnceLock};

use super::table::Vendor;
use crate::{DeviceInfo, Error, Result};
use api::{Api, Handle, Status};
use cuda::Cuda;
use hip::Hip;
pub use object::{Kind, Object};

/// Calls a function of the common table, or any other, and checks its status. It needs an `unsafe`
/// block around it.
macro_rules! call {
    ($runtime:expr, $field:ident($($argument:expr),* $(,)?)) => {
        call!($runtime, $runtime.api.$field $(, $argument)*)
    };
    ($runtime:expr, $function:expr $(, $argument:expr)*) => {
        $runtime.check($function.name, ($function.call)($($argument),*))
    };
}
pub(super) use call;

/// An initialised runtime.
pub struct Runtime {
    pub api: Api,
    pub device_count: u32,
    own: Own,
    /// The process that started it. Its threads and queues do not survive a fork.
    process: u32,
    /// Objects that could not be released when they were dropped.
    orphans: Mutex<Vec<object::Raw>>,
}

/// What a runtime's library tells of itself.
#[cfg(feature = "cli")]
pub struct Identity {
    pub path: Option<std::path::PathBuf>,
    pub version: Option<[c_int; 2]>,
}

/// The functions in which the vendors differ.
enum Own {
    Hip(Hip),
    Cuda(Cuda),
}

/// A kernel that is ready to launch.
#[derive(Clone, Copy)]
pub struct Entry {
    function: Handle,
    dynamic_lds_bytes: u32,
}

// SAFETY: function handles are immutable and may be used from any thread.
unsafe impl Send for Entry {}
// SAFETY: as above.
unsafe impl Sync for Entry {}

impl Runtime {
    /// The process's runtime. A failure is not remembered: a framework may load one later.
    pub fn get(vendor: Vendor) -> Result<&'static Self> {
        static LOADED: [OnceLock<Runtime>; 2] = [const { OnceLock::new() }; 2];
        let slot = &LOADED[vendor as usize];
        if let Some(runtime) = slot.get() {
            return Ok(runtime);
        }
        let mut runtime = Self::load(vendor)?;
        let mut count = 0;
        // SAFETY: `count` outlives the call that writes it.
        let counted = unsafe {
            call!(runtime, init(0)).and_then(|()| call!(runtime, device_count(&mut count)))
        };
        match counted {
            Err(Error::Runtime { code, .. }) if api::NO_DEVICE.contains(&code) => {}
            other => other?,
        }
        runtime.device_count = count.max(0) as u32;
        Ok(slot.get_or_init(|| runtime))
    }

    /// Which library [`get`](Self::get) uses, even if it then fails to start.
    #[cfg(feature = "cli")]
    pub fn identify(vendor: Vendor) -> Result<Identity> {
        let runtime = Self::load(vendor)?;
        let path = crate::machine::libraries::holding(runtime.api.init.call as *const c_void);
        Ok(Identity { path, version: runtime.version() })
    }

    /// Major and minor. HIP's are those of its ROCm release.
    pub fn version(&self) -> Option<[c_int; 2]> {
        let mut number = 0;
        // SAFETY: `number` outlives the call that writes it, which needs no `init`.
        unsafe { call!(self, version(&mut number)) }.ok()?;
        Some(match self.own {
            Own::Hip(_) => [number / 10_000_000, number / 100_000 % 100],
            Own::Cuda(_) => [number / 1000, number / 10 % 100],
        })
    }

    fn load(vendor: Vendor) -> Result<Self> {
        let (api, own) = match vendor {
            Vendor::Amd => Hip::load().map(|(api, hip)| (api, Own::Hip(hip)))?,
            Vendor::Nvidia => Cuda::load().map(|(api, cuda)| (api, Own::Cuda(cuda)))?,
        };
        let process = std::process::id();
        Ok(Self { api, device_count: 0, own, process, orphans: Mutex::default() })
    }

    pub fn check(&self, call: &'static str, code: Status) -> Result<()> {
        if code == api::SUCCESS {
            return Ok(());
        }
        let text = match &self.own {
            Own::Hip(hip) => hip.explain(code),
            Own::Cuda(cuda) => cuda.explain(code),
        };
        // SAFETY: what is not null is a static C string.
        let text = if text.is_null() { c"unknown error" } else { unsafe { CStr::from_ptr(text) } };
        Err(Error::Runtime { call, code, description: text.to_string_lossy().into() })
    }

    /// Describes the GPU `index`, which is below [`device_count`](Self::device_count).
    pub fn describe(&self, index: u32) -> Result<DeviceInfo> {
        self.check_process()?;
        match &self.own {
            Own::Hip(hip) => hip.describe(self, index),
            Own::Cuda(cuda) => cuda.describe(self, index),
        }
    }

    /// The bytes of memory that the GPU `index` has in all.
    pub fn memory(&self, index: u32) -> Result<usize> {
        let device = match &self.own {
            Own::Hip(_) => index as c_int,
            Own::Cuda(cuda) => cuda.device(self, index)?,
        };
        let mut bytes = 0;
        // SAFETY: `bytes` outlives the call that writes it.
        unsafe { call!(self, device_memory(&mut bytes, device))? };
        Ok(bytes)
    }

    /// Whether the runtime says that the GPU `index` limits the time of a launch.
    pub fn reports_a_watchdog(&self, index: u32) -> Result<bool> {
        let Own::Cuda(cuda) = &self.own else { return Ok(false) };
        Ok(self.attribute(cuda::ATTRIBUTE_KERNEL_TIMEOUT, cuda.device(self, index)?)? != 0)
    }

    /// Runs `work` with `index` as the thread's current device, then restores the caller's.
    pub fn on_device<T>(&self, index: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_process()?;
        match &self.own {
            Own::Hip(hip) => hip.on_device(self, index, work),
            Own::Cuda(cuda) => cuda.on_device(self, index, work),
        }
    }

    /// Lets `work` wait and free while a graph is being captured on another stream. Otherwise
    /// that would fail, and spoil the capture.
    pub fn beside_captures(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let exchange = match &self.own {
            Own::Hip(hip) => hip.exchange_capture_mode,
            Own::Cuda(cuda) => cuda.exchange_capture_mode,
        };
        let mut mode = api::CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` outlives the call that writes it.
        let mut exchange = || unsafe { call!(self, exchange, &mut mode) };
        exchange()?;
        let result = work();
        result.and(exchange())
    }

    /// # Safety
    ///
    /// `module` must be loaded on the current device.
    pub unsafe fn entry(&self, module: Handle, symbol: &CStr, lds_bytes: u32) -> Result<Entry> {
        let mut function = null_mut();
        // SAFETY: the caller vouches for the module, which gives the function.
        unsafe {
            call!(self, module_function(&mut function, module, symbol.as_ptr()))?;
            // An AMD code object holds the size of its LDS, and PTX leaves it to the launch.
            let Own::Cuda(cuda) = &self.own else {
                return Ok(Entry { function, dynamic_lds_bytes: 0 });
            };
            cuda.allow_lds(self, function, lds_bytes)?;
        }
        Ok(Entry { function, dynamic_lds_bytes: lds_bytes })
    }

    /// # Safety
    ///
    /// The stream and the kernel must be of the current device. `argument` must be the kernel's,
    /// and all that the kernel touches in these blocks must be valid until it has run.
    pub unsafe fn launch(
        &self,
        stream: Handle,
        entry: Entry,
        blocks: u32,
        threads: u32,
        argument: &mut [u8],
    ) -> Result<()> {
        let mut size = argument.len();
        let is_hip = matches!(self.own, Own::Hip(_));
        let end = if is_hip { api::HIP_LAUNCH_END } else { api::CUDA_LAUNCH_END };
        let mut extra: [*mut c_void; 5] = [
            without_provenance_mut(api::LAUNCH_BUFFER_POINTER),
            argument.as_mut_ptr().cast(),
            without_provenance_mut(api::LAUNCH_BUFFER_SIZE),
            (&raw mut size).cast(),
            without_provenance_mut(end),
        ];
        let (Entry { function, dynamic_lds_bytes: lds }, extra) = (entry, extra.as_mut_ptr());
        // SAFETY: the runtime copies the argument during the call; the caller vouches for the rest.
        unsafe {
            call!(
                self,
                launch(function, blocks, 1, 1, threads, 1, 1, lds, stream, null_mut(), extra)
            )
        }
    }

    pub fn gpus(&self) -> Result<Vec<DeviceInfo>> {
        (0..self.device_count).map(|index| self.describe(index)).collect()
    }

    fn check_process(&self) -> Result<()> {
        if std::process::id() == self.process {
            return Ok(());
        }
        let reason = "this process was forked from one that had started the GPU's runtime";
        let fix = "spawn workers instead, or fork them before any GPU is listed or opened";
        Err(Error::unavailable(reason, fix))
    }

    fn attribute(&self, attribute: c_int, device: c_int) -> Result<usize> {
        let mut value = 0;
        // SAFETY: `value` outlives the call that writes it.
        unsafe { call!(self, device_attribute(&mut value, attribute, device))? };
        Ok(value.max(0) as usize)
    }
}
