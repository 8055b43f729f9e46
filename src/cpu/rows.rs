//! Access to the caller's tensors, whatever their strides.

use std::ops::Range;
use std::slice;

use half::{bf16, f16};

use super::lookahead::Region;
use crate::gpu::table::MAX_LATENT_DIM;
use crate::problem::{Problem, Strided};
use crate::{DType, Element};

/// Some of the rows of `heads` in one sequence, counted with the head varying fastest.
#[derive(Clone)]
pub struct Selection {
    pub batch: usize,
    pub heads: Range<usize>,
    pub rows: Range<usize>,
}

impl Selection {
    pub fn one([batch, position, head]: [usize; 3]) -> Self {
        Self { batch, heads: head..head + 1, rows: position..position + 1 }
    }

    /// The position and the head of each row.
    #[inline(always)]
    pub fn places(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let Self { heads, rows, .. } = self.clone();
        let (mut position, mut head) = (rows.start / heads.len(), rows.start % heads.len());
        rows.map(move |_| {
            let place = (position, heads.start + head);
            head += 1;
            if head == heads.len() {
                (position, head) = (position + 1, 0);
            }
            place
        })
    }

    /// Without the repeats along the axes that `tensor` broadcasts, as a mask for padding does.
    pub fn distinct_in(&self, tensor: &Strided) -> Self {
        let Self { batch, mut heads, mut rows } = self.clone();
        if tensor.strides[2] == 0 {
            rows = rows.start / heads.len()..rows.end.div_ceil(heads.len());
            heads.end = heads.start + 1;
        }
        if tensor.strides[1] == 0 {
            rows.end = rows.end.min(rows.start + heads.len());
        }
        Self { batch, heads, rows }
    }

    /// Where the rows, which are of one head, are in `tensor`, if they are dense.
    pub fn region(&self, tensor: &Strided) -> Option<Region> {
        let first = address(tensor, self.batch, self.rows.start, self.heads.start).addr();
        let size = tensor.dtype.size();
        let (stride, bytes) = (tensor.strides[1] * size as isize, tensor.shape[3] * size);
        (tensor.strides[3] == 1).then(|| Region::strided(first, stride, self.rows.len(), bytes))
    }
}

/// `tensor` with only `elements` of each row.
pub fn narrow<'a>(tensor: &Strided<'a>, elements: &Range<usize>) -> Strided<'a> {
    assert!(elements.end <= tensor.shape[3]);
    let offset = elements.start as isize * tensor.strides[3] * tensor.dtype.size() as isize;
    let mut part = *tensor;
    (part.data, part.shape[3]) = (tensor.data.wrapping_offset(offset), elements.len());
    part
}

/// `keys` of a bias or a mask, with its axes of one element broadcast.
pub fn per_score<'a>(problem: &Problem, tensor: &Strided<'a>, keys: &Range<usize>) -> Strided<'a> {
    let mut tensor = *tensor;
    let whole = [problem.sequences.count, problem.queries, problem.heads, problem.keys];
    for (axis, size) in whole.into_iter().enumerate() {
        if tensor.shape[axis] == 1 {
            (tensor.shape[axis], tensor.strides[axis]) = (size, 0);
        }
    }
    narrow(&tensor, keys)
}

/// The selected rows of one tensor.
pub struct Rows<'a> {
    tensor: &'a Strided<'a>,
    selection: &'a Selection,
}

impl<'a> Rows<'a> {
    /// # Safety
    ///
    /// `tensor` must be valid host memory. Only a result may be written, and then no other thread
    /// may touch the same rows.
    pub unsafe fn new(tensor: &'a Strided<'a>, selection: &'a Selection) -> Self {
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

    /// Each row in turn. `T` must be the tensor's element type.
    #[inline(always)]
    pub fn iter<T: Element>(&self) -> impl Iterator<Item = Row<T>> {
        assert!(T::DTYPE == self.tensor.dtype);
        self.selection.places().map(move |(position, head)| {
            let first = address(self.tensor, self.selection.batch, position, head).cast();
            Row { first, stride: self.tensor.strides[3], len: self.dim() }
        })
    }

    /// Fills the rows, which hold floats, with zeros.
    pub fn clear(&self) {
        match self.dtype() {
            DType::F16 => self.clear_as::<f16>(),
            DType::BF16 => self.clear_as::<bf16>(),
            _ => self.clear_as::<f32>(),
        }
    }

    fn clear_as<T: Element>(&self) {
        self.iter::<T>().for_each(|mut row| row.clear());
    }
}

#[inline(always)]
pub fn address(tensor: &Strided, batch: usize, position: usize, head: usize) -> *mut u8 {
    let [batch_stride, seq_stride, head_stride, _] = tensor.strides;
    let offset = batch as isize * batch_stride
        + position as isize * seq_stride
        + head as isize * head_stride;
    tensor.data.wrapping_offset(offset * tensor.dtype.size() as isize)
}

/// A row that the promise of [`Rows::new`] covers.
pub struct Row<T> {
    first: *mut T,
    stride: isize,
    len: usize,
}

/// Room for a dense copy of a row.
pub type Spare<T> = [T; MAX_LATENT_DIM];

impl<T: Element> Row<T> {
    /// Where the row is, or only its start if it is not dense.
    #[inline(always)]
    pub fn region(&self) -> Region {
        let neighbours = if self.stride == 1 { self.len } else { 1 };
        Region::strided(self.first.addr(), 0, 1, neighbours * size_of::<T>())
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

    fn clear(&mut self) {
        if self.stride == 1 {
            // SAFETY: the row is `len` neighbouring elements, which are this thread's to write.
            unsafe { self.first.write_bytes(0, self.len) };
        } else {
            (0..self.len).for_each(|index| self.set(index, T::zeroed()));
        }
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

    /// Calls `each` with the index and the elements of each run of `N`. The last may be shorter.
    #[inline(always)]
    pub fn for_each_chunk<const N: usize>(&self, mut each: impl FnMut(usize, &[T])) {
        let whole = if self.stride == 1 { self.len / N } else { 0 };
        // SAFETY: these are neighbouring elements of the row, or none.
        let chunks = unsafe { slice::from_raw_parts(self.first.cast::<[T; N]>(), whole) };
        chunks.iter().enumerate().for_each(|(index, chunk)| each(index, chunk));
        for index in whole..self.len.div_ceil(N) {
            let len = N.min(self.len - index * N);
            let copy: [T; N] = std::array::from_fn(|n| self.get(index * N + n.min(len - 1)));
            each(index, &copy[..len]);
        }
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
