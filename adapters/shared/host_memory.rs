//! A framework's memory on the CPU, as views.

use flash_attn_hip::ndarray::{ArrayViewD, ArrayViewMutD, IxDyn, ShapeBuilder, StrideShape};
use flash_attn_hip::{Element, TensorView, TensorViewMut};

use super::{Error, Input, Layout, element_count};

pub fn view<'a, T: Element>(
    input: Input,
    storage: &'a [T],
    layout: Layout,
) -> Result<TensorView<'a>, Error> {
    let (lowest, shape) = for_ndarray(input, storage.len(), layout)?;
    let array = ArrayViewD::from_shape(shape, &storage[lowest..]);
    array.map(TensorView::from).map_err(|_| layout.refusal(input, "is too large"))
}

pub fn view_mut<'a, T: Element>(
    input: Input,
    storage: &'a mut [T],
    layout: Layout,
) -> Result<TensorViewMut<'a>, Error> {
    let (lowest, shape) = for_ndarray(input, storage.len(), layout)?;
    let array = ArrayViewMutD::from_shape(shape, &mut storage[lowest..]);
    array.map(TensorViewMut::from).map_err(|_| layout.refusal(input, "overlaps itself"))
}

/// `ndarray` starts at the lowest address, and takes negative strides wrapped.
fn for_ndarray(
    input: Input,
    elements: usize,
    layout: Layout,
) -> Result<(usize, StrideShape<IxDyn>), Error> {
    let Some(lowest) = layout.lowest_within(input, elements)? else {
        return Ok((0, IxDyn(layout.shape).into()));
    };
    let wrapped: Vec<_> = layout.strides.iter().map(|stride| stride.cast_unsigned()).collect();
    Ok((lowest, IxDyn(layout.shape).strides(IxDyn(&wrapped))))
}

/// Memory that a framework's tensor can take over.
pub fn zeros<T: Element>(shape: &[usize]) -> Result<Vec<T>, Error> {
    let count = element_count(T::DTYPE, shape)?;
    bytemuck::try_zeroed_vec(count).map_err(|()| Error::out_of_memory(shape))
}
