//! Memory on its way from a framework and back to it.

use flash_attn_hip::ndarray::{ArrayViewD, ArrayViewMutD, IxDyn, ShapeBuilder};
use flash_attn_hip::{DType, Element, TensorView, TensorViewMut, bf16, f16};

use super::{Error, Input};

/// Views a framework's storage in place. The element whose indices are all zero is at `offset`.
pub fn view<'a, T: Element>(
    input: Input,
    storage: &'a [T],
    offset: usize,
    shape: &[usize],
    strides: &[isize],
) -> Result<TensorView<'a>, Error> {
    let array = if shape.contains(&0) {
        ArrayViewD::from_shape(shape, &[]).ok()
    } else {
        // `ndarray` starts at the lowest address, and takes negative strides wrapped.
        let reach = |(&size, &stride): (&usize, &isize)| (size - 1) * stride.min(0).unsigned_abs();
        let lowest = offset.checked_sub(shape.iter().zip(strides).map(reach).sum());
        let wrapped: Vec<_> = strides.iter().map(|stride| stride.cast_unsigned()).collect();
        let layout = IxDyn(shape).strides(IxDyn(&wrapped));
        lowest.and_then(|lowest| ArrayViewD::from_shape(layout, storage.get(lowest..)?).ok())
    };
    array.map(TensorView::from).ok_or_else(|| {
        let reason = format!("the shape {shape:?} with the strides {strides:?} leaves its storage");
        Error::tensor(input, reason, "make it contiguous")
    })
}

/// A row-major result, whose memory a framework's tensor can take over.
#[derive(Debug)]
pub struct Buffer {
    pub shape: Vec<usize>,
    pub elements: Elements,
}

#[derive(Debug)]
pub enum Elements {
    F16(Vec<f16>),
    BF16(Vec<bf16>),
    F32(Vec<f32>),
}

impl Buffer {
    /// Any dtype that is not one of 16 bits gives fp32.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self, Error> {
        fn zeros<T: Element>(shape: &[usize]) -> Option<Vec<T>> {
            // Even in an empty array, `ndarray` limits the product of the other axes.
            let times =
                |bytes: isize, &size: &usize| bytes.checked_mul(size.max(1).try_into().ok()?);
            shape.iter().try_fold(size_of::<T>() as isize, times)?;
            bytemuck::try_zeroed_vec(shape.iter().product()).ok()
        }
        let elements = match dtype {
            DType::F16 => zeros(shape).map(Elements::F16),
            DType::BF16 => zeros(shape).map(Elements::BF16),
            _ => zeros(shape).map(Elements::F32),
        };
        let elements = elements.ok_or_else(|| Error::OutOfMemory { shape: shape.into() })?;
        Ok(Self { shape: shape.into(), elements })
    }

    pub fn view(&self) -> TensorView<'_> {
        fn view<'a, T: Element>(shape: &[usize], elements: &'a [T]) -> TensorView<'a> {
            ArrayViewD::from_shape(shape, elements).expect("`zeros` sized it").into()
        }
        match &self.elements {
            Elements::F16(elements) => view(&self.shape, elements),
            Elements::BF16(elements) => view(&self.shape, elements),
            Elements::F32(elements) => view(&self.shape, elements),
        }
    }

    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        fn view<'a, T: Element>(shape: &[usize], elements: &'a mut [T]) -> TensorViewMut<'a> {
            ArrayViewMutD::from_shape(shape, elements).expect("`zeros` sized it").into()
        }
        match &mut self.elements {
            Elements::F16(elements) => view(&self.shape, elements),
            Elements::BF16(elements) => view(&self.shape, elements),
            Elements::F32(elements) => view(&self.shape, elements),
        }
    }
}
