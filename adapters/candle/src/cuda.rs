//! candle's CUDA device: its stream, its allocator and its addresses.

use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use candle_core::{CudaDevice, CudaStorage};
use flash_attn_hip::{DType, DeviceId, TensorView, TensorViewMut};

use crate::shared::gpu_memory::Allocation;
use crate::shared::{Error, Input, Layout, Queue, element_count};

pub fn queue(device: &CudaDevice) -> Result<Queue, Error> {
    let stream = device.cuda_stream();
    // SAFETY: the caller keeps the device, and with it the stream. candle queues a tensor's kernels
    // and its release there. If that is the per-thread stream, candle does not order the threads, and
    // a program must do so for candle's own kernels as much as for ours.
    unsafe { Queue::within(id_of(&stream), stream.cu_stream().cast()) }
}

pub fn allocate(device: &CudaDevice, dtype: DType, shape: &[usize]) -> Result<CudaStorage, Error> {
    // A device without memory pools refuses to allocate nothing.
    let count = element_count(dtype, shape)?.max(1);
    // SAFETY: the host never reads this memory, and any bits are a number of these types.
    let slice = unsafe {
        match dtype {
            DType::F16 => device.alloc(count).map(Slice::F16),
            DType::BF16 => device.alloc(count).map(Slice::BF16),
            DType::U8 => device.alloc(count).map(Slice::U8),
            _ => device.alloc(count).map(Slice::F32),
        }
    };
    Ok(CudaStorage { slice: slice.map_err(Error::framework)?, device: device.clone() })
}

pub fn view<'a>(input: Input, of: &'a CudaStorage, at: Layout) -> Result<TensorView<'a>, Error> {
    // SAFETY: the storage is borrowed for as long, and a call's tensors are on one device.
    unsafe { to_read(input, of)?.view(input, at) }
}

pub fn view_mut<'a>(
    input: Input,
    of: &'a mut CudaStorage,
    at: Layout,
) -> Result<TensorViewMut<'a>, Error> {
    // SAFETY: as above, and the borrow is exclusive.
    unsafe { to_write(input, of)?.view_mut(input, at) }
}

/// Tells candle of kernels that have just been queued. Where a program has several streams, it
/// orders them by an event for each buffer's last read and write, and asking for an address moves that.
pub fn record_read(storage: &CudaStorage) {
    _ = to_read(Input::Query, storage);
}

/// As [`record_read`].
pub fn record_write(storage: &mut CudaStorage) {
    _ = to_write(Input::Out, storage);
}

macro_rules! locate {
    ($input:expr, $storage:expr, $slice:expr, $address:ident) => {{
        let stream = $storage.device.cuda_stream();
        let (dtype, (address, bytes)) = match $slice {
            Slice::F16(x) => (DType::F16, $address(x, &stream)),
            Slice::BF16(x) => (DType::BF16, $address(x, &stream)),
            Slice::F32(x) => (DType::F32, $address(x, &stream)),
            Slice::F8E4M3(x) => (DType::F8E4M3, $address(x, &stream)),
            Slice::U8(x) => (DType::U8, $address(x, &stream)),
            Slice::I32(x) => (DType::I32, $address(x, &stream)),
            Slice::U32(x) => (DType::I32, $address(x, &stream)),
            _ => return Err(Error::dtype($input, $storage.dtype())),
        };
        Ok(Allocation { device: id_of(&stream), address: address as usize, bytes, dtype })
    }};
}

fn to_read(input: Input, storage: &CudaStorage) -> Result<Allocation, Error> {
    fn address<T>(slice: &CudaSlice<T>, stream: &CudaStream) -> (u64, usize) {
        (slice.device_ptr(stream).0, slice.num_bytes())
    }
    locate!(input, storage, &storage.slice, address)
}

fn to_write(input: Input, storage: &mut CudaStorage) -> Result<Allocation, Error> {
    fn address<T>(slice: &mut CudaSlice<T>, stream: &CudaStream) -> (u64, usize) {
        let bytes = slice.num_bytes();
        (slice.device_ptr_mut(stream).0, bytes)
    }
    locate!(input, storage, &mut storage.slice, address)
}

fn id_of(stream: &CudaStream) -> DeviceId {
    DeviceId::Cuda(stream.context().ordinal() as u32)
}
