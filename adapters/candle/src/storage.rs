//! candle's storage as views, and new storage for results. Neither way copies.

use candle_core::backend::BackendStorage;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Device, Layout, Storage, Tensor};
use flash_attn_hip::{DType, F8E4M3, TensorView, TensorViewMut};

use crate::cuda;
use crate::shared::{self, Error, Input, Place, Queue, host_memory};

/// A row-major result, before it is a tensor.
pub struct Buffer {
    pub storage: Storage,
    pub layout: Layout,
}

impl Buffer {
    /// Call this once the pass that writes it is queued.
    pub fn record_write(&mut self) {
        if let Storage::Cuda(storage) = &mut self.storage {
            cuda::record_write(storage);
        }
    }

    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.layout.shape(), BackpropOp::none(), false)
    }
}

/// The device that all of a call's tensors are on.
pub struct CandlePlace {
    device: Device,
    queue: Queue,
}

impl CandlePlace {
    pub fn new(device: &Device) -> Result<Self, Error> {
        let queue = match device {
            Device::Cpu => Queue::host(),
            Device::Cuda(device) => cuda::queue(device),
            Device::Metal(_) => Err(on_metal(Input::Query)),
        };
        Ok(Self { device: device.clone(), queue: queue? })
    }
}

impl Place for CandlePlace {
    type Buffer = Buffer;

    fn queue(&self) -> &Queue {
        &self.queue
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Buffer, Error> {
        let storage = match (&self.device, dtype) {
            (Device::Cuda(device), _) => Storage::Cuda(cuda::allocate(device, dtype, shape)?),
            (_, DType::F16) => Storage::Cpu(CpuStorage::F16(host_memory::zeros(shape)?)),
            (_, DType::BF16) => Storage::Cpu(CpuStorage::BF16(host_memory::zeros(shape)?)),
            _ => Storage::Cpu(CpuStorage::F32(host_memory::zeros(shape)?)),
        };
        Ok(Buffer { storage, layout: Layout::contiguous(shape) })
    }

    fn view_mut<'a>(&'a self, buffer: &'a mut Buffer) -> Result<TensorViewMut<'a>, Error> {
        match &mut buffer.storage {
            Storage::Cpu(storage) => host_view_mut(Input::Out, storage, &buffer.layout),
            Storage::Cuda(storage) => {
                cuda::view_mut(Input::Out, storage, layout_of(&buffer.layout))
            }
            Storage::Metal(_) => Err(on_metal(Input::Out)),
        }
    }
}

pub fn view<'a>(input: Input, storage: &'a Storage, of: &Layout) -> Result<TensorView<'a>, Error> {
    use host_memory::view;
    let layout = layout_of(of);
    match storage {
        Storage::Cuda(storage) => cuda::view(input, storage, layout),
        Storage::Metal(_) => Err(on_metal(input)),
        Storage::Cpu(CpuStorage::F16(x)) => view(input, x, layout),
        Storage::Cpu(CpuStorage::BF16(x)) => view(input, x, layout),
        Storage::Cpu(CpuStorage::F32(x)) => view(input, x, layout),
        Storage::Cpu(CpuStorage::U8(x)) => view(input, x, layout),
        Storage::Cpu(CpuStorage::I32(x)) => view(input, x, layout),
        Storage::Cpu(CpuStorage::U32(x)) => view::<i32>(input, bytemuck::cast_slice(x), layout),
        Storage::Cpu(CpuStorage::F8E4M3(x)) => {
            view::<F8E4M3>(input, bytemuck::cast_slice(x), layout)
        }
        Storage::Cpu(_) => Err(Error::dtype(input, storage.dtype())),
    }
}

pub fn host_view_mut<'a>(
    input: Input,
    storage: &'a mut CpuStorage,
    layout: &Layout,
) -> Result<TensorViewMut<'a>, Error> {
    use host_memory::view_mut;
    let layout = layout_of(layout);
    match storage {
        CpuStorage::F16(x) => view_mut(input, x, layout),
        CpuStorage::BF16(x) => view_mut(input, x, layout),
        CpuStorage::F32(x) => view_mut(input, x, layout),
        CpuStorage::F8E4M3(x) => view_mut::<F8E4M3>(input, bytemuck::cast_slice_mut(x), layout),
        _ => Err(Error::dtype(input, storage.dtype())),
    }
}

pub fn layout_of(layout: &Layout) -> shared::Layout<'_> {
    let strides = bytemuck::cast_slice(layout.stride());
    shared::Layout { offset: layout.start_offset(), shape: layout.dims(), strides }
}

fn on_metal(input: Input) -> Error {
    let fix = "move it to the CPU, as there are no kernels for Metal";
    Error::tensor(input, "it is on a Metal device".into(), fix)
}

#[cfg(test)]
mod tests {
    use candle_core::MetalStorage;

    use super::*;

    /// Without its feature, candle has such storage but cannot make a tensor of it.
    #[test]
    fn storage_on_metal_is_refused() {
        let storage = Storage::Metal(MetalStorage);
        let error = view(Input::Key, &storage, &Layout::contiguous(4)).unwrap_err().to_string();
        assert!(error.starts_with("invalid `k`: it is on a Metal device; move"), "{error}");
    }

    #[test]
    #[cfg(not(feature = "cuda"))]
    fn storage_on_cuda_is_refused_without_the_feature() {
        let storage = Storage::Cuda(candle_core::CudaStorage);
        let error = view(Input::Key, &storage, &Layout::contiguous(4)).unwrap_err().to_string();
        assert!(error.starts_with("invalid `k`: it is on a CUDA device; turn on"), "{error}");
    }
}
