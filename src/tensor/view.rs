//! Borrowed, strided tensors on any device.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;

use ndarray::{ArrayBase, ArrayView, ArrayViewMut, Data, DataMut, Dimension};

use crate::tensor::layout::Layout;
use crate::{DType, DeviceId, Element, Error, Result, gpu};

/// A tensor to read: host memory from `ndarray`, a [`Tensor`](crate::Tensor), or a raw pointer.
///
/// Strides are in elements and may be zero or negative.
#[derive(Clone)]
pub struct TensorView<'a> {
    pub(crate) device: DeviceId,
    pub(crate) dtype: DType,
    /// The element whose indices are all zero.
    pub(crate) data: *mut u8,
    pub(crate) layout: Layout,
    /// The GPU memory of the `Tensor` behind this view, which orders the streams that use it.
    pub(crate) owner: Option<&'a gpu::Memory>,
}

/// A tensor to write: the exclusive counterpart of [`TensorView`].
#[derive(Debug)]
pub struct TensorViewMut<'a>(pub(crate) TensorView<'a>);

// SAFETY: a view is a borrow of plain numbers, shared or (inside `TensorViewMut`) exclusive.
unsafe impl Send for TensorView<'_> {}
// SAFETY: nothing writes through a shared reference to a view.
unsafe impl Sync for TensorView<'_> {}

impl<'a> TensorView<'a> {
    /// Views memory that someone else owns, such as a framework's tensor.
    ///
    /// # Safety
    ///
    /// Every element that `shape` and `strides` reach from `data` must be initialised memory that
    /// `device` can read. Nothing may free or write it during `'a`, nor afterwards until the work
    /// that was queued with this view has run. Work on the call's own stream counts in the order in
    /// which it was queued, here and for [`TensorViewMut::from_raw`].
    pub unsafe fn from_raw(
        device: DeviceId,
        data: *const c_void,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        let layout = Layout::new(dtype, shape, strides)?;
        if layout.len() > 0 && (data.is_null() || !data.addr().is_multiple_of(dtype.size())) {
            let reason = format!("{data:p} cannot be the address of a {dtype} element");
            let fix = format!("pass a non-null pointer aligned to {} bytes", dtype.size());
            return Err(Error::invalid("data", reason, fix));
        }
        Ok(Self { device, dtype, data: data.cast_mut().cast(), layout, owner: None })
    }

    /// The device that holds the elements.
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.layout.strides
    }

    /// The address, on the view's device, of the element whose indices are all zero.
    pub fn as_ptr(&self) -> *const c_void {
        self.data.cast()
    }

    /// Reorders the axes: `&[0, 2, 1, 3]` turns `(batch, heads, seq, dim)` into
    /// `(batch, seq, heads, dim)`.
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.permuted(axes)?, ..self })
    }

    /// Keeps the indices in `range` along `axis`.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (layout, offset) = self.layout.narrowed(axis, range)?;
        Ok(self.moved(offset, layout))
    }

    pub(crate) fn moved(self, offset: isize, layout: Layout) -> Self {
        let data = self.data.wrapping_offset(offset * self.dtype.size() as isize);
        Self { data, layout, ..self }
    }

    fn host<T: Element>(data: *const T, shape: &[usize], strides: &[isize]) -> Self {
        let layout = Layout { shape: shape.into(), strides: strides.into() };
        let data = data.cast_mut().cast();
        Self { device: DeviceId::Cpu, dtype: T::DTYPE, data, layout, owner: None }
    }
}

impl<'a> TensorViewMut<'a> {
    /// Views memory that someone else owns, such as a framework's tensor.
    ///
    /// # Safety
    ///
    /// Every element that `shape` and `strides` reach from `data` must be memory that `device` can
    /// write. Nothing else may free, read or write it during `'a`, nor afterwards until the work
    /// that was queued with this view has run. Other views in the same call need no such promise: a
    /// call in which a result overlaps itself or another tensor is refused.
    ///
    /// It may hold any bits. But host memory is borrowed as slices, so it must not be what Rust
    /// knows as uninitialised, such as the spare capacity of a `Vec`.
    pub unsafe fn from_raw(
        device: DeviceId,
        data: *mut c_void,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        // SAFETY: the caller's promise includes that of a view to read.
        unsafe { TensorView::from_raw(device, data, dtype, shape, strides) }.map(Self)
    }

    /// As [`TensorView::permute`].
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        self.0.permute(axes).map(Self)
    }

    /// As [`TensorView::narrow`].
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.0.narrow(axis, range).map(Self)
    }

    /// Splits the view before `index` along `axis`, so that one tensor can take several results.
    pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        if let Some(size) = self.0.shape().get(axis).filter(|&&size| index > size) {
            let reason = format!("it is {index}, past axis {axis} of {:?}", self.0.shape());
            return Err(Error::invalid("index", reason, format!("keep it from 0 to {size}")));
        }
        let front = self.0.clone().narrow(axis, 0..index)?;
        let size = self.0.shape()[axis];
        Ok((Self(front), self.narrow(axis, index..size)?))
    }

    /// Borrows the view again, to use it for one call and keep it for the next.
    ///
    /// ```
    /// use flash_attn_hip::{Attention, DType, Device, Forward, Stream, Tensor};
    ///
    /// let stream = Stream::new(&Device::cpu())?;
    /// let zeros = || Tensor::zeros(&stream, DType::F32, &[1, 16, 2, 8]);
    /// let (x, mut out) = (zeros()?, zeros()?);
    /// let mut view = out.view_mut();
    /// for causal in [false, true] {
    ///     Attention::new(&x, &x, &x).causal(causal).run(&stream, Forward::new(view.reborrow()))?;
    /// }
    /// # Ok::<(), flash_attn_hip::Error>(())
    /// ```
    pub fn reborrow(&mut self) -> TensorViewMut<'_> {
        TensorViewMut(self.0.clone())
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, dtype, layout: Layout { shape, strides }, .. } = self;
        write!(f, "{dtype} {shape:?} on {device}, strides {strides:?}")
    }
}

impl<'a> From<&TensorView<'a>> for TensorView<'a> {
    fn from(view: &TensorView<'a>) -> Self {
        view.clone()
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayView<'a, T, D>> for TensorView<'a> {
    fn from(array: ArrayView<'a, T, D>) -> Self {
        Self::host(array.as_ptr(), array.shape(), array.strides())
    }
}

impl<'a, S: Data<Elem: Element>, D: Dimension> From<&'a ArrayBase<S, D>> for TensorView<'a> {
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        array.view().into()
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayViewMut<'a, T, D>> for TensorViewMut<'a> {
    fn from(mut array: ArrayViewMut<'a, T, D>) -> Self {
        Self(TensorView::host(array.as_mut_ptr(), array.shape(), array.strides()))
    }
}

impl<'a, S: DataMut<Elem: Element>, D: Dimension> From<&'a mut ArrayBase<S, D>>
    for TensorViewMut<'a>
{
    fn from(array: &'a mut ArrayBase<S, D>) -> Self {
        array.view_mut().into()
    }
}
