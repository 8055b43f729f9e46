//! burn's Flex backend, on the CPU. Nothing is copied on the way in or out.

use burn::backend::flex::FlexTensor;
use burn::backend::{BackendTensor, Flex};
use burn::tensor::{BoolStore, DType, TensorData};
use flash_attn_hip::{Element, TensorView, TensorViewMut, bf16, f16};

use crate::backend::{BurnPlace, Reachable};
use crate::shared::{Error, Input, Layout, Place, Queue, host_memory};

impl Reachable for Flex {
    type Place = Host;

    fn resolve(tensor: BackendTensor<Self>) -> Result<FlexTensor, Error> {
        Ok(match tensor {
            BackendTensor::Int(tensor) | BackendTensor::Bool(tensor) => tensor,
            tensor => tensor.float(),
        })
    }

    fn adopt(buffer: FlexTensor) -> BackendTensor<Self> {
        BackendTensor::Float(buffer)
    }
}

pub struct Host(Queue);

impl Place for Host {
    type Buffer = FlexTensor;

    fn queue(&self) -> &Queue {
        &self.0
    }

    fn allocate(&self, dtype: flash_attn_hip::DType, shape: &[usize]) -> Result<FlexTensor, Error> {
        use host_memory::zeros;
        Ok(FlexTensor::from_data(match dtype {
            flash_attn_hip::DType::F16 => TensorData::new(zeros::<f16>(shape)?, shape),
            flash_attn_hip::DType::BF16 => TensorData::new(zeros::<bf16>(shape)?, shape),
            _ => TensorData::new(zeros::<f32>(shape)?, shape),
        }))
    }

    fn view_mut<'a>(&'a self, buffer: &'a mut FlexTensor) -> Result<TensorViewMut<'a>, Error> {
        self.view_to_update(Input::Out, buffer)
    }
}

impl BurnPlace for Host {
    fn of(_: &FlexTensor) -> Result<Self, Error> {
        Queue::host().map(Self)
    }

    fn view<'a>(&'a self, input: Input, tensor: &'a FlexTensor) -> Result<TensorView<'a>, Error> {
        match tensor.dtype() {
            DType::F16 => view_as::<f16>(input, tensor),
            DType::BF16 => view_as::<bf16>(input, tensor),
            DType::F32 => view_as::<f32>(input, tensor),
            DType::I32 | DType::U32 => view_as::<i32>(input, tensor),
            DType::U8 | DType::Bool(BoolStore::Native | BoolStore::U8) => {
                view_as::<u8>(input, tensor)
            }
            dtype => Err(Error::dtype(input, dtype)),
        }
    }

    fn view_to_update<'a>(
        &'a self,
        input: Input,
        tensor: &'a mut FlexTensor,
    ) -> Result<TensorViewMut<'a>, Error> {
        use host_memory::view_mut;
        let layout = tensor.layout().clone();
        match tensor.dtype() {
            DType::F16 => view_mut::<f16>(input, tensor.storage_mut(), layout_of(&layout)),
            DType::BF16 => view_mut::<bf16>(input, tensor.storage_mut(), layout_of(&layout)),
            DType::F32 => view_mut::<f32>(input, tensor.storage_mut(), layout_of(&layout)),
            dtype => Err(Error::dtype(input, dtype)),
        }
    }
}

fn view_as<T: Element>(input: Input, tensor: &FlexTensor) -> Result<TensorView<'_>, Error> {
    // Storage that does not cast has no elements, and so fits only an empty tensor.
    let storage: &[T] = bytemuck::try_cast_slice(tensor.bytes()).unwrap_or_default();
    host_memory::view(input, storage, layout_of(tensor.layout()))
}

fn layout_of(layout: &burn::backend::flex::Layout) -> Layout<'_> {
    Layout { offset: layout.start_offset(), shape: layout.shape(), strides: layout.strides() }
}
