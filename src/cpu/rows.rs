//! Access to the caller's tensors, whatever their strides.

use std::ops::Range;
use std::slice;

use crate::problem::{MAX_HEAD_DIM, Strided};
use crate::{DType, Element};

/// Some of the rows of `heads` in one sequence, counted with the head varying fastest.
#[derive(Clone)]
pub struct Selection {
    pub batch: usize,
    pub heads: Range<usize>,
    pub rows: Range<usize>,
}

/// The selected rows of one tensor.
pub struct Rows<'a> {
    tensor: &'a Strided,
    selection: &'a Selection,
}

impl<'a> Rows<'a> {
    /// # Safety
    ///
    /// `tensor` must be valid host memory. Only a result may be written, and then no other thread
    /// may touch the same rows.
    pub unsafe fn new(tensor: &'a Strided, selection: &'a Selection) -> Self {
        let ([batch, seq, heads, _], group) = (tensor.shape, selection.heads.len());
        assert!(selection.batch < batch && selection.heads.end <= heads);
        assert!(selection.rows.end <= seq * group);
        Self { tensor, selection }
    }

    pub fn dtype(&self) -> DType {
        self.tensor.dtype
    }

    pub fn len(&self) -> usize {
        self.selection.rows.len()
    }

    /// The elements in a row.
    pub fn dim(&self) -> usize {
        self.tensor.shape[3]
    }

    /// Whether the elements of a row are neighbours.
    #[inline(always)]
    pub fn is_dense(&self) -> bool {
        self.tensor.strides[3] == 1
    }

    /// Each row in turn. `T` must be the tensor's element type.
    #[inline(always)]
    pub fn iter<T: Element>(&self) -> impl Iterator<Item = Row<T>> {
        assert!(T::DTYPE == self.tensor.dtype);
        let Selection { batch, heads, rows } = self.selection;
        let [batch_stride, seq_stride, head_stride, stride] = self.tensor.strides;
        let (mut position, mut head) = (rows.start / heads.len(), rows.start % heads.len());
        rows.clone().map(move |_| {
            let offset = *batch as isize * batch_stride
                + position as isize * seq_stride
                + (heads.start + head) as isize * head_stride;
            head += 1;
            if head == heads.len() {
                (position, head) = (position + 1, 0);
            }
            let first = self.tensor.data.cast::<T>().wrapping_offset(offset);
            Row { first, stride, len: self.dim() }
        })
    }
}

/// A row that the promise of [`Rows::new`] covers.
pub struct Row<T> {
    first: *mut T,
    stride: isize,
    len: usize,
}

/// Room for a dense copy of a row.
pub type Spare<T> = [T; MAX_HEAD_DIM];

impl<T: Element> Row<T> {
    #[inline(always)]
    pub fn as_ptr(&self) -> *const T {
        self.first
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> T {
        assert!(index < self.len);
        // SAFETY: the element is in the row.
        unsafe { self.first.offset(index as isize * self.stride).read() }
    }

    #[inline(always)]
    pub fn set(&mut self, index: usize, value: T) {
        assert!(index < self.len);
        // SAFETY: the element is in the row, which is this thread's to write.
        unsafe { self.first.offset(index as isize * self.stride).write(value) }
    }

    /// The row as a slice: itself if it is dense, or else a copy in `spare`.
    #[inline(always)]
    pub fn read<'s>(&'s self, spare: &'s mut Spare<T>) -> &'s [T] {
        if self.stride == 1 {
            // SAFETY: the row is `len` neighbouring elements.
            return unsafe { slice::from_raw_parts(self.first, self.len) };
        }
        let copy = &mut spare[..self.len];
        copy.iter_mut().enumerate().for_each(|(index, value)| *value = self.get(index));
        copy
    }

    /// Lets `fill` overwrite the row as a slice, by way of `spare` unless it is dense.
    #[inline(always)]
    pub fn write(&mut self, spare: &mut Spare<T>, fill: impl FnOnce(&mut [T])) {
        let dense = self.stride == 1;
        fill(if dense {
            // SAFETY: the row is `len` neighbouring elements, which are this thread's to write.
            unsafe { slice::from_raw_parts_mut(self.first, self.len) }
        } else {
            &mut spare[..self.len]
        });
        if !dense {
            (0..self.len).for_each(|index| self.set(index, spare[index]));
        }
    }
}
