//! candle's storage as views, and results as its storage. Neither way copies.

use std::collections::{BTreeMap, HashMap};
use std::ptr;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Layout, Shape, Storage, StorageRef, Tensor, TensorId};
use flash_attn_hip::TensorView;

use crate::shared::{self, Buffer, Call, Elements, Error, Input};

/// Tensors that nothing can write meanwhile.
///
/// Each storage is locked once, since a second lock would wait behind a writer that waits for the
/// first. They are locked in the order of their addresses.
pub struct Locked<'a> {
    addresses: HashMap<TensorId, *const Storage>,
    storages: BTreeMap<*const Storage, StorageRef<'a>>,
}

impl<'a> Locked<'a> {
    pub fn new(tensors: impl Iterator<Item = &'a Tensor>) -> Self {
        let lock = |tensor: &'a Tensor| tensor.storage_and_layout().0;
        let (mut addresses, mut distinct) = (HashMap::new(), BTreeMap::new());
        for tensor in tensors {
            let address = ptr::from_ref::<Storage>(&lock(tensor));
            addresses.insert(tensor.id(), address);
            distinct.insert(address, tensor);
        }
        let storages = distinct.into_iter().map(|(address, tensor)| (address, lock(tensor)));
        Self { addresses, storages: storages.collect() }
    }

    /// `tensor` must be one of them.
    pub fn view(&self, input: Input, tensor: &Tensor) -> Result<TensorView<'_>, Error> {
        view(input, &self.storages[&self.addresses[&tensor.id()]], tensor.layout())
    }

    pub fn views(&self, call: &Call<Tensor>) -> Result<Call<TensorView<'_>>, Error> {
        call.try_map(|input, tensor| self.view(input, tensor))
    }
}

fn view<'a>(input: Input, storage: &'a Storage, layout: &Layout) -> Result<TensorView<'a>, Error> {
    let on_gpu = |device| {
        let fix = "move it to the CPU, as this adapter cannot reach candle's GPU backends";
        Err(Error::tensor(input, format!("it is on a {device} device"), fix))
    };
    let (offset, shape) = (layout.start_offset(), layout.dims());
    let strides: &[isize] = bytemuck::cast_slice(layout.stride());
    match storage {
        Storage::Cuda(_) => on_gpu("CUDA"),
        Storage::Metal(_) => on_gpu("Metal"),
        Storage::Cpu(CpuStorage::F16(x)) => shared::view(input, x, offset, shape, strides),
        Storage::Cpu(CpuStorage::BF16(x)) => shared::view(input, x, offset, shape, strides),
        Storage::Cpu(CpuStorage::F32(x)) => shared::view(input, x, offset, shape, strides),
        Storage::Cpu(CpuStorage::U8(x)) => shared::view(input, x, offset, shape, strides),
        Storage::Cpu(CpuStorage::I32(x)) => shared::view(input, x, offset, shape, strides),
        Storage::Cpu(CpuStorage::U32(x)) => {
            shared::view::<i32>(input, bytemuck::cast_slice(x), offset, shape, strides)
        }
        Storage::Cpu(_) => Err(Error::dtype(input, storage.dtype())),
    }
}

pub fn into_storage(buffer: Buffer) -> (CpuStorage, Shape) {
    let storage = match buffer.elements {
        Elements::F16(elements) => CpuStorage::F16(elements),
        Elements::BF16(elements) => CpuStorage::BF16(elements),
        Elements::F32(elements) => CpuStorage::F32(elements),
    };
    (storage, buffer.shape.into())
}

pub fn into_tensor(buffer: Buffer) -> Tensor {
    let (storage, shape) = into_storage(buffer);
    Tensor::from_storage(Storage::Cpu(storage), shape, BackpropOp::none(), false)
}

#[cfg(test)]
mod tests {
    use candle_core::{CudaStorage, MetalStorage};

    use super::*;

    /// Without its GPU features, candle has such storage but cannot make a tensor of it.
    #[test]
    fn storage_on_a_gpu_is_refused() {
        for (storage, device) in
            [(Storage::Cuda(CudaStorage), "CUDA"), (Storage::Metal(MetalStorage), "Metal")]
        {
            let error = view(Input::Key, &storage, &Layout::contiguous(4)).unwrap_err().to_string();
            assert!(error.starts_with(&format!("invalid `k`: it is on a {device} device; move")));
        }
    }
}
