//! The raw layer: one table of the HIP functions that the library calls.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::Result;

/// A stream, event, module or function.
pub type Handle = *mut c_void;
/// Error codes stay integers, since every release adds some.
pub type Status = c_int;

pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
/// What `hipInit` returns without a GPU: HIP 6 and later the first, HIP 5 the second.
pub const NO_DEVICE: [Status; 2] = [100, 101];

pub const ATTRIBUTE_MULTIPROCESSORS: c_int = 63;
pub const HOST_TO_DEVICE: c_uint = 1;
pub const DEVICE_TO_HOST: c_uint = 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_TIMED: c_uint = 0;
pub const EVENT_UNTIMED: c_uint = 2;
pub const LAUNCH_BUFFER_POINTER: usize = 1;
pub const LAUNCH_BUFFER_SIZE: usize = 2;
pub const LAUNCH_END: usize = 3;

/// Room for every release's `hipDeviceProp_t`. The product name is its first field.
#[repr(C, align(8))]
pub struct Properties(pub [u8; 4096]);

/// The call that fills [`Properties`], whose layout changed with HIP 6.
#[derive(Clone, Copy)]
pub struct PropertiesCall {
    pub call: GetProperties,
    pub arch_name_offset: usize,
}

type GetProperties = unsafe extern "C" fn(*mut Properties, c_int) -> Status;
const HIP_5_ARCH_NAME_OFFSET: usize = 396;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[expect(non_snake_case, reason = "the fields are named after the C functions")]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            pub properties: PropertiesCall,
        }

        #[cfg(not(feature = "link-hip"))]
        impl Api {
            /// Finds and loads the runtime.
            pub fn new() -> Result<Self> {
                const HIP_6_ARCH_NAME_OFFSET: usize = 1160;
                let library = super::locate::Runtime::load()?;
                // SAFETY: each type is the function's signature in `hip_runtime_api.h`.
                unsafe {
                    let properties = match library.function("hipGetDevicePropertiesR0600") {
                        Ok(call) => {
                            PropertiesCall { call, arch_name_offset: HIP_6_ARCH_NAME_OFFSET }
                        }
                        Err(_) => PropertiesCall {
                            call: library.function("hipGetDeviceProperties")?,
                            arch_name_offset: HIP_5_ARCH_NAME_OFFSET,
                        },
                    };
                    Ok(Self { $($name: library.function(stringify!($name))?,)* properties })
                }
            }
        }

        #[cfg(feature = "link-hip")]
        impl Api {
            /// Takes the functions from the runtime that was linked.
            pub fn new() -> Result<Self> {
                use hip_sys::hiprt;
                use std::mem::transmute;

                if let Some(path) = std::env::var_os(super::RUNTIME_VARIABLE) {
                    return Err(crate::Error::unavailable(
                        format!("{} is {path:?}, but HIP was linked in", super::RUNTIME_VARIABLE),
                        "unset it, or build without the `link-hip` feature",
                    ));
                }
                // SAFETY: the signatures differ only in integers for C enums, which may hold
                // values that `hip-sys` lacks, and in the types behind pointers. `hip-sys` binds
                // the unversioned properties call, which keeps HIP 5's layout in later releases.
                unsafe {
                    Ok(Self {
                        $($name: transmute::<*const (), unsafe extern "C" fn($($argument),*) -> $result>(
                            hiprt::$name as *const ()
                        ),)*
                        properties: PropertiesCall {
                            call: transmute::<*const (), GetProperties>(
                                hiprt::hipGetDeviceProperties as *const (),
                            ),
                            arch_name_offset: HIP_5_ARCH_NAME_OFFSET,
                        },
                    })
                }
            }
        }
    };
}

functions! {
    hipInit(c_uint) -> Status;
    hipGetErrorString(Status) -> *const c_char;
    hipGetLastError() -> Status;
    hipGetDeviceCount(*mut c_int) -> Status;
    hipGetDevice(*mut c_int) -> Status;
    hipSetDevice(c_int) -> Status;
    hipDeviceGetAttribute(*mut c_int, c_int, c_int) -> Status;
    hipDeviceSynchronize() -> Status;
    hipMalloc(*mut *mut c_void, usize) -> Status;
    hipFree(*mut c_void) -> Status;
    hipMemcpyAsync(*mut c_void, *const c_void, usize, c_uint, Handle) -> Status;
    hipMemsetAsync(*mut c_void, c_int, usize, Handle) -> Status;
    hipStreamCreateWithFlags(*mut Handle, c_uint) -> Status;
    hipStreamDestroy(Handle) -> Status;
    hipStreamSynchronize(Handle) -> Status;
    hipStreamWaitEvent(Handle, Handle, c_uint) -> Status;
    hipEventCreateWithFlags(*mut Handle, c_uint) -> Status;
    hipEventDestroy(Handle) -> Status;
    hipEventRecord(Handle, Handle) -> Status;
    hipEventSynchronize(Handle) -> Status;
    hipEventElapsedTime(*mut f32, Handle, Handle) -> Status;
    hipModuleLoadData(*mut Handle, *const c_void) -> Status;
    hipModuleUnload(Handle) -> Status;
    hipModuleGetFunction(*mut Handle, Handle, *const c_char) -> Status;
    hipModuleLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *mut *mut c_void, *mut *mut c_void
    ) -> Status;
}
