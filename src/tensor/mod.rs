//! Tensors: their element types, views of them, and the one that owns its memory.

mod dtype;
mod edition;
pub(crate) mod fp8;
pub(crate) mod layout;
pub(crate) mod overlap;
mod view;

use std::fmt;

use ndarray::{ArrayD, ArrayViewMut, AsArray, Dimension};

pub use dtype::{DType, Element};
pub(crate) use edition::Edition;
pub use fp8::{F8E4M3, F8E4M3Fnuz};
pub use view::{TensorView, TensorViewMut};

use crate::device::{Memory, host_memory};
use crate::{DeviceId, Error, Result, Stream, gpu};
use layout::Layout;

/// A row-major tensor that owns its memory on one device.
///
/// Work on different streams that uses the same tensor runs in the order it was queued. Dropping a
/// GPU tensor waits for those streams, so a kernel never loses its memory; reuse tensors in hot loops.
pub struct Tensor {
    device: DeviceId,
    dtype: DType,
    layout: Layout,
    memory: Memory,
    edition: Edition,
}

impl Tensor {
    /// A tensor of zeros on the device of `stream`.
    pub fn zeros(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        let tensor = Self::allocate(stream, dtype, shape)?;
        if let Some((stream, memory)) = tensor.on_gpu(stream) {
            stream.zero(memory)?;
        }
        Ok(tensor)
    }

    /// Copies a host array, with any strides, to the device of `stream`.
    pub fn from_array<'a, T: Element, D: Dimension>(
        stream: &Stream,
        array: impl AsArray<'a, T, D>,
    ) -> Result<Self> {
        let array = array.into();
        let mut tensor = Self::allocate(stream, T::DTYPE, array.shape())?;
        tensor.copy_from(stream, array)?;
        Ok(tensor)
    }

    /// Overwrites the tensor with a host array of its shape and dtype, after the work that uses it.
    /// Its address stays the same, so a captured graph sees the new values.
    pub fn copy_from<'a, T: Element, D: Dimension>(
        &mut self,
        stream: &Stream,
        array: impl AsArray<'a, T, D>,
    ) -> Result<()> {
        self.edition = Edition::new();
        let array = array.into();
        stream.check_holds("tensor", self.device)?;
        if (T::DTYPE, array.shape()) != (self.dtype, self.shape()) {
            let reason = format!("it is {} {:?}", T::DTYPE, array.shape());
            let fix = format!("make it {} {:?}, like the tensor", self.dtype, self.shape());
            return Err(Error::invalid("array", reason, fix));
        }
        let mut gathered;
        let elements = match array.as_slice() {
            Some(elements) => elements,
            None => {
                gathered = host_memory::zeros(array.len())?;
                ArrayViewMut::from_shape(array.raw_dim(), &mut gathered)
                    .expect("there is one slot per element")
                    .assign(&array);
                &gathered
            }
        };
        let bytes = bytemuck::cast_slice(elements);
        match self.on_gpu(stream) {
            Some((stream, memory)) => stream.upload(bytes, memory)?,
            // SAFETY: the tensor is host memory of exactly this size.
            None => unsafe { self.view_mut().0.data.copy_from(bytes.as_ptr(), bytes.len()) },
        }
        Ok(())
    }

    /// Waits for the work that writes this tensor and copies it to the host.
    pub fn to_array<T: Element>(&self, stream: &Stream) -> Result<ArrayD<T>> {
        if T::DTYPE != self.dtype {
            let reason = format!("a {} tensor cannot be read as {}", self.dtype, T::DTYPE);
            return Err(Error::invalid("T", reason, "read it as its own type, then convert"));
        }
        stream.check_holds("tensor", self.device)?;
        let mut elements = host_memory::zeros::<T>(self.layout.len())?;
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut elements);
        match self.on_gpu(stream) {
            Some((stream, memory)) => stream.download(memory, bytes)?,
            // SAFETY: the tensor is initialised host memory of exactly this size.
            None => unsafe { self.view().data.copy_to(bytes.as_mut_ptr(), bytes.len()) },
        }
        Ok(ArrayD::from_shape_vec(self.shape(), elements).expect("the layout is row-major"))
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

    /// The whole tensor, to read.
    pub fn view(&self) -> TensorView<'_> {
        let (data, owner) = (self.memory.as_ptr(), self.memory.on_gpu());
        let layout = self.layout.clone();
        TensorView { device: self.device, dtype: self.dtype, data, layout, owner }
    }

    /// The whole tensor, to write.
    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        self.edition = Edition::new();
        TensorViewMut(self.view())
    }

    pub(crate) fn edition(&self) -> Edition {
        self.edition
    }

    /// Any strided view of the buffer, whose first element is at `offset`. All are in elements.
    pub fn strided(
        &self,
        offset: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<TensorView<'_>> {
        let layout = Layout::new(self.dtype, shape, strides)?;
        let (extent, len) = (layout.extent(), self.layout.len());
        if offset > len
            || extent.start.unsigned_abs() > offset
            || extent.end as usize > len - offset
        {
            let reason = format!(
                "{strides:?} with the shape {shape:?} at offset {offset} leaves the tensor"
            );
            let name = if offset > len { "offset" } else { "strides" };
            return Err(Error::invalid(name, reason, format!("stay within its {len} elements")));
        }
        Ok(self.view().moved(offset as isize, layout))
    }

    /// As [`strided`](Self::strided), to write. No two indices may name the same element.
    pub fn strided_mut(
        &mut self,
        offset: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<TensorViewMut<'_>> {
        self.edition = Edition::new();
        let view = self.strided(offset, shape, strides)?;
        view.layout.check_writable("strides")?;
        Ok(TensorViewMut(view))
    }

    /// A tensor for a kernel to fill. On a GPU it holds whatever the memory held.
    pub(crate) fn allocate(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        let memory = Memory::new(stream.device().gpu(), layout.len() * dtype.size())?;
        Ok(Self { device: stream.device().id(), dtype, layout, memory, edition: Edition::new() })
    }

    fn on_gpu<'a>(&'a self, stream: &'a Stream) -> Option<(&'a gpu::Stream, &'a gpu::Memory)> {
        stream.gpu().zip(self.memory.on_gpu())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for TensorViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}
