//! The raw layer: the functions that HIP and the CUDA driver have in common.
//!
//! HIP's module API mirrors the driver's, down to most flags, so one table serves both.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub use super::library::Function;
use super::library::Library;
use crate::Result;

/// An allocation, stream, event, module, function or context.
pub type Handle = *mut c_void;
/// Error codes stay integers, since every release adds some.
pub type Status = c_int;

pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
/// What `init` returns without a GPU. HIP 5 returns the second.
pub const NO_DEVICE: [Status; 2] = [100, 101];
/// What HIP makes of any failure to load a module, a lack of memory included.
pub const NO_BINARY_FOR_GPU: Status = 209;

/// The handles that both runtimes reserve, beside null.
pub const STREAM_LEGACY: usize = 1;
pub const STREAM_PER_THREAD: usize = 2;

pub const CAPTURE_MODE_RELAXED: c_int = 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_TIMED: c_uint = 0;
pub const EVENT_UNTIMED: c_uint = 2;
pub const LAUNCH_BUFFER_POINTER: usize = 1;
pub const LAUNCH_BUFFER_SIZE: usize = 2;
pub const HIP_LAUNCH_END: usize = 3;
pub const CUDA_LAUNCH_END: usize = 0;

/// Swaps the thread's rule on which calls may run while a graph is being captured.
pub type ExchangeCaptureMode = Function<unsafe extern "C" fn(*mut c_int) -> Status>;

/// A function of `hip-sys` under this crate's signature for it. It needs an `unsafe` block.
#[cfg(feature = "link-hip")]
macro_rules! linked {
    ($name:ident) => {
        $crate::gpu::runtime::api::Function {
            name: stringify!($name),
            call: std::mem::transmute_copy(&(hip_sys::hiprt::$name as *const ())),
        }
    };
}
#[cfg(feature = "link-hip")]
pub(super) use linked;

macro_rules! functions {
    ($($field:ident = $hip:ident | $cuda:ident($($argument:ty),*);)*) => {
        pub struct Api {
            $(pub $field: Function<unsafe extern "C" fn($($argument),*) -> Status>,)*
        }

        impl Api {
            #[cfg(not(feature = "link-hip"))]
            pub fn of_hip(library: &Library) -> Result<Self> {
                // SAFETY: each type is the function's signature in `hip_runtime_api.h`.
                unsafe { Ok(Self { $($field: library.function(stringify!($hip))?,)* }) }
            }

            #[cfg(feature = "link-hip")]
            pub fn of_linked_hip() -> Self {
                // SAFETY: the signatures differ only in integers for C enums, which may hold
                // values that `hip-sys` lacks, and in the types behind pointers.
                unsafe { Self { $($field: linked!($hip),)* } }
            }

            pub fn of_cuda(library: &Library) -> Result<Self> {
                // SAFETY: each type is the function's signature in `cuda.h`, where a device
                // pointer is an integer of the same size.
                unsafe { Ok(Self { $($field: library.function(stringify!($cuda))?,)* }) }
            }
        }
    };
}

functions! {
    init = hipInit | cuInit(c_uint);
    version = hipRuntimeGetVersion | cuDriverGetVersion(*mut c_int);
    device_count = hipGetDeviceCount | cuDeviceGetCount(*mut c_int);
    device_attribute = hipDeviceGetAttribute | cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    device_memory = hipDeviceTotalMem | cuDeviceTotalMem_v2(*mut usize, c_int);
    device_synchronize = hipDeviceSynchronize | cuCtxSynchronize();
    allocate = hipMalloc | cuMemAlloc_v2(*mut Handle, usize);
    free = hipFree | cuMemFree_v2(Handle);
    upload = hipMemcpyHtoDAsync | cuMemcpyHtoDAsync_v2(*mut u8, *const u8, usize, Handle);
    download = hipMemcpyDtoHAsync | cuMemcpyDtoHAsync_v2(*mut u8, *const u8, usize, Handle);
    fill = hipMemsetD8Async | cuMemsetD8Async(*mut u8, u8, usize, Handle);
    stream_create = hipStreamCreateWithFlags | cuStreamCreate(*mut Handle, c_uint);
    stream_destroy = hipStreamDestroy | cuStreamDestroy_v2(Handle);
    stream_synchronize = hipStreamSynchronize | cuStreamSynchronize(Handle);
    stream_wait = hipStreamWaitEvent | cuStreamWaitEvent(Handle, Handle, c_uint);
    event_create = hipEventCreateWithFlags | cuEventCreate(*mut Handle, c_uint);
    event_destroy = hipEventDestroy | cuEventDestroy_v2(Handle);
    event_record = hipEventRecord | cuEventRecord(Handle, Handle);
    event_synchronize = hipEventSynchronize | cuEventSynchronize(Handle);
    event_elapsed = hipEventElapsedTime | cuEventElapsedTime(*mut f32, Handle, Handle);
    module_load = hipModuleLoadData | cuModuleLoadData(*mut Handle, *const u8);
    module_unload = hipModuleUnload | cuModuleUnload(Handle);
    module_function = hipModuleGetFunction | cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    launch = hipModuleLaunchKernel | cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *mut *mut c_void, *mut *mut c_void
    );
}
