//! What candle and burn call, and the library does not: enough for them to open a device, and to
//! allocate, copy and free on it. Their own kernels cannot run here.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint};
use std::sync::{LazyLock, Mutex, PoisonError};

use super::common::copy;
use super::{Call, Failure, INVALID_VALUE, OUT_OF_MEMORY, Outcome, Status};
use crate::memory::CAPACITY;
use crate::runtime::{Handle, Work};

/// Pinned memory is ordinary memory here, by its address.
static PINNED: LazyLock<Mutex<HashMap<usize, Vec<Page>>>> = LazyLock::new(Mutex::default);

#[derive(Clone)]
#[repr(C, align(4096))]
struct Page([u8; 4096]);

fn allocate_pinned(address: &mut usize, bytes: usize) -> Outcome {
    let mut pages = vec![Page([0; _]); bytes.div_ceil(size_of::<Page>()).max(1)];
    *address = pages.as_mut_ptr().expose_provenance();
    PINNED.lock().unwrap_or_else(PoisonError::into_inner).insert(*address, pages);
    Ok(())
}

export! {
    fn hipFreeHost | cuMemFreeHost(_call, address: usize) {
        let pages = PINNED.lock().unwrap_or_else(PoisonError::into_inner).remove(&address);
        pages.map(drop).ok_or(Failure::Status(INVALID_VALUE))
    }

    fn hipMemcpyDtoDAsync | cuMemcpyDtoDAsync_v2(
        call, to: usize, from: usize, bytes: usize, stream: Handle,
    ) {
        call.runtime.push(call.stream(stream)?, Work::Copy { to, from, bytes });
        Ok(())
    }

    // A simulated device is on no bus.
    fn hipDeviceGetPCIBusId | cuDeviceGetPCIBusId(_call, _name: usize, _length: c_int, _device: c_int) {
        Err(Failure::Status(INVALID_VALUE))
    }
}

export_as! {
    Amd,

    fn hipSetDeviceFlags(_call, _flags: c_uint) {
        Ok(())
    }

    fn hipMemGetInfo(_call, free: &mut usize, total: &mut usize) {
        (*free, *total) = (CAPACITY, CAPACITY);
        Ok(())
    }

    fn hipHostMalloc(_call, address: &mut usize, bytes: usize, _flags: c_uint) {
        allocate_pinned(address, bytes)
    }

    fn hipMemcpy2DAsync(
        call, to: usize, to_pitch: usize, from: usize, from_pitch: usize,
        width: usize, height: usize, kind: c_int, stream: Handle,
    ) {
        const HOST_TO_DEVICE: c_int = 1;
        let ends = [(to, to_pitch), (from, from_pitch)];
        // SAFETY: the caller vouches for the host's side.
        unsafe { copy_rows(&mut call, ends, kind == HOST_TO_DEVICE, [height, width], stream) }
    }
}

/// One end of `CUDA_MEMCPY2D`.
#[repr(C)]
struct End {
    origin: [usize; 2],
    memory_type: c_uint,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct RowsCopy {
    from: End,
    to: End,
    width: usize,
    height: usize,
}

export_as! {
    Nvidia,

    fn cuDevicePrimaryCtxRelease_v2(call, device: c_int) {
        call.chip(device).map(drop)
    }

    fn cuMemAllocAsync(call, address: &mut usize, bytes: usize, stream: Handle) {
        let device = call.stream(stream).and(call.device())?;
        let memory = &mut call.runtime.devices[device].memory;
        *address = if bytes == 0 { Some(0) } else { memory.allocate(bytes) }
            .ok_or(Failure::Status(OUT_OF_MEMORY))?;
        Ok(())
    }

    fn cuMemFreeAsync(call, address: usize, stream: Handle) {
        if address != 0 {
            call.runtime.push(call.stream(stream)?, Work::Free { address });
        }
        Ok(())
    }

    fn cuMemAllocHost_v2(_call, address: &mut usize, bytes: usize) {
        allocate_pinned(address, bytes)
    }

    fn cuMemcpy2DAsync_v2(call, rows: &RowsCopy, stream: Handle) {
        const ON_DEVICE: c_uint = 2;
        let ends = [&rows.to, &rows.from].map(|end| {
            let start = if end.memory_type == ON_DEVICE { end.device } else { end.host };
            (start + end.origin[1] * end.pitch + end.origin[0], end.pitch)
        });
        let is_upload = rows.to.memory_type == ON_DEVICE;
        // SAFETY: the caller vouches for the host's side.
        unsafe { copy_rows(&mut call, ends, is_upload, [rows.height, rows.width], stream) }
    }
}

/// `ends` are the start and the pitch of the target, and of the source.
///
/// # Safety
///
/// The end on the host must hold these rows.
unsafe fn copy_rows(
    call: &mut Call,
    ends: [(usize, usize); 2],
    is_upload: bool,
    [rows, bytes]: [usize; 2],
    stream: Handle,
) -> Outcome {
    (0..rows).try_for_each(|row| {
        let [to, from] = ends.map(|(start, pitch)| start + row * pitch);
        // SAFETY: the caller's promise.
        unsafe { copy(call, [to, from], if is_upload { to } else { from }, bytes, stream) }
    })
}

/// candle makes a handle of cuBLAS and one of cuRAND for each device, whether it uses them or not.
macro_rules! unused_handles {
    ($($create:ident: $($function:ident),*;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $create(handle: &mut Handle) -> Status {
            *handle = 1;
            0
        }
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $function() -> Status {
                0
            }
        )*
    )*};
}
unused_handles! {
    cublasCreate_v2: cublasSetStream_v2, cublasDestroy_v2;
    curandCreateGenerator: curandSetStream, curandSetPseudoRandomGeneratorSeed, curandDestroyGenerator;
}
