//! burn's tensors as views, and results as its tensors. Neither way copies.

use burn::backend::flex::FlexTensor;
use burn::backend::{BackendTensor, DispatchTensorKind, TensorMetadata};
use burn::tensor::{BoolStore, DType, TensorData};
use flash_attn_hip::{Element, TensorView, bf16, f16};

use crate::shared::{self, Buffer, Elements, Error, Input};

/// The tensor under burn's dispatch and its autodiff.
pub fn on_flex(input: Input, kind: &DispatchTensorKind) -> Result<FlexTensor, Error> {
    use BackendTensor::{Autodiff, Bool, Float, Int, Quantized};
    match kind {
        DispatchTensorKind::Autodiff(inner) => on_flex(input, inner),
        DispatchTensorKind::Flex(Float(tensor) | Int(tensor) | Bool(tensor)) => Ok(tensor.clone()),
        DispatchTensorKind::Flex(Autodiff(tensor)) => Ok(tensor.primitive().clone()),
        DispatchTensorKind::Flex(Quantized(_)) => Err(Error::dtype(input, kind.dtype())),
        #[allow(unreachable_patterns, reason = "the program's features decide what else there is")]
        _ => {
            let fix = "move it to `Device::flex()`, as this adapter cannot reach other backends";
            Err(Error::tensor(input, format!("it is on {:?}", kind.device()), fix))
        }
    }
}

pub fn view(input: Input, tensor: &FlexTensor) -> Result<TensorView<'_>, Error> {
    match tensor.dtype() {
        DType::F16 => view_as::<f16>(input, tensor),
        DType::BF16 => view_as::<bf16>(input, tensor),
        DType::F32 => view_as::<f32>(input, tensor),
        DType::I32 | DType::U32 => view_as::<i32>(input, tensor),
        DType::Bool(BoolStore::Native | BoolStore::U8) => view_as::<u8>(input, tensor),
        dtype => Err(Error::dtype(input, dtype)),
    }
}

fn view_as<T: Element>(input: Input, tensor: &FlexTensor) -> Result<TensorView<'_>, Error> {
    // Storage that does not cast has no elements, and so fits only an empty tensor.
    let storage: &[T] = bytemuck::try_cast_slice(tensor.bytes()).unwrap_or_default();
    let layout = tensor.layout();
    shared::view(input, storage, layout.start_offset(), layout.shape(), layout.strides())
}

pub fn into_tensor(Buffer { shape, elements }: Buffer) -> FlexTensor {
    FlexTensor::from_data(match elements {
        Elements::F16(elements) => TensorData::new(elements, shape),
        Elements::BF16(elements) => TensorData::new(elements, shape),
        Elements::F32(elements) => TensorData::new(elements, shape),
    })
}
