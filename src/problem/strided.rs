//! Borrowed memory, as a backend addresses it.

use std::marker::PhantomData;

use crate::{DType, Element, TensorView};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A tensor with four axes. Per-row tensors have their few values along `dim`, and per-score
/// tensors have the keys there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strided<'a> {
    pub data: *mut u8,
    pub dtype: DType,
    /// `(batch, seq, heads, dim)`.
    pub shape: [usize; 4],
    /// In elements, in the same order; 0 along an axis of one element.
    pub strides: [isize; 4],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: this is only an address; every access through it is `unsafe` and argued there.
unsafe impl Send for Strided<'_> {}
// SAFETY: as above.
unsafe impl Sync for Strided<'_> {}

impl<'a> Strided<'a> {
    /// `view` with its axis `n` at `places[n]`, and axes of one element elsewhere.
    pub fn of(view: &TensorView<'a>, places: &[usize]) -> Self {
        let (mut shape, mut strides) = ([1; 4], [0; 4]);
        for ((&size, &stride), &place) in view.shape().iter().zip(view.strides()).zip(places) {
            shape[place] = size;
            strides[place] = if size > 1 { stride } else { 0 };
        }
        Self { data: view.data, dtype: view.dtype, shape, strides, borrow: PhantomData }
    }

    /// A tensor that a backend lays out at the start of `workspace`.
    pub fn within(
        workspace: Workspace<'a>,
        dtype: DType,
        shape: [usize; 4],
        strides: [isize; 4],
    ) -> Self {
        Self { data: workspace.data, dtype, shape, strides, borrow: PhantomData }
    }

    /// With 1 along the axes that it is broadcast over.
    pub fn distinct_shape(&self) -> [usize; 4] {
        std::array::from_fn(|axis| match self.strides[axis] {
            0 => self.shape[axis].min(1),
            _ => self.shape[axis],
        })
    }

    /// One element. Any index will do along an axis of one element.
    ///
    /// # Safety
    ///
    /// The tensor must be in host memory, and no thread may be writing the element.
    pub unsafe fn element<T: Element>(&self, index: [usize; 4]) -> T {
        assert!(T::DTYPE == self.dtype);
        let steps = (0..4).filter(|&axis| self.shape[axis] != 1).map(|axis| {
            assert!(index[axis] < self.shape[axis]);
            index[axis] as isize * self.strides[axis]
        });
        // SAFETY: the caller's promise; the tensor is borrowed, and the index is within it.
        unsafe { self.data.cast::<T>().offset(steps.sum()).read() }
    }
}

/// Scratch memory for one call, with any alignment and any contents.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workspace<'a> {
    pub data: *mut u8,
    pub bytes: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl Workspace<'_> {
    pub const EMPTY: Self = Self::new(std::ptr::dangling_mut(), 0);

    /// The caller chooses the lifetime. Whatever accesses the memory is `unsafe`, and asks for it.
    pub const fn new(data: *mut u8, bytes: usize) -> Self {
        Self { data, bytes, borrow: PhantomData }
    }

    /// What is left after the first `bytes`.
    pub fn after(self, bytes: usize) -> Self {
        Self::new(self.data.wrapping_add(bytes), self.bytes - bytes)
    }
}
