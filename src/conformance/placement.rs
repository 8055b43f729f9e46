//! Ways to lay a tensor out in a buffer whose other elements are NaN.

use ndarray::{Array, Array4, ArrayRef, Dimension, aview1, s};

use super::{download, upload};
use crate::{DType, Result, Stream, Tensor, TensorView, TensorViewMut};

/// Where the elements of a tensor are. The examples are for `(batch, seq, heads, dim)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// Row-major, filling its allocation.
    #[default]
    Contiguous,
    /// Stored as `(batch, heads, seq, dim)`.
    HeadsFirst,
    /// Stored as `(batch, heads, dim, seq)`.
    Transposed,
    /// With a margin on both sides of every axis. Rows start at multiples of 16 bytes.
    Padded,
    /// With one element before every row, so that hardly any row is aligned.
    Misaligned,
    /// With negative strides on all axes but the last.
    Reversed,
    /// One head of one sequence, repeated by zero strides. A result is contiguous instead.
    Broadcast,
    /// With its axes in reverse order, a gap after every element, and negative strides along the
    /// sequence and the head dim.
    Scattered,
}

impl Placement {
    /// Every placement.
    pub const ALL: [Self; 8] = [
        Self::Contiguous,
        Self::HeadsFirst,
        Self::Transposed,
        Self::Padded,
        Self::Misaligned,
        Self::Reversed,
        Self::Broadcast,
        Self::Scattered,
    ];

    pub(super) fn without_repeats(self) -> Self {
        if self == Self::Broadcast { Self::Contiguous } else { self }
    }

    /// Makes the elements equal that this placement gives one address.
    pub(super) fn repeat<T: Clone>(self, tensor: &mut Array4<T>) {
        if self == Self::Broadcast && !tensor.is_empty() {
            let first_head = tensor.slice(s![..1, .., ..1, ..]).to_owned();
            tensor.assign(&first_head);
        }
    }

    fn axes_from_inner_to_outer(self) -> [usize; 4] {
        match self {
            Self::HeadsFirst => [3, 1, 2, 0],
            Self::Transposed => [1, 3, 2, 0],
            Self::Scattered => [0, 1, 2, 3],
            _ => [3, 2, 1, 0],
        }
    }

    /// The unused indices before and after an axis.
    fn margins(self, axis: usize, size: usize) -> (usize, usize) {
        match (self, axis) {
            (Self::Padded, 3) => (8, 8 + size.wrapping_neg() % 8),
            (Self::Padded, _) => (1, 1),
            (Self::Misaligned, 3) => (1, 0),
            _ => (0, 0),
        }
    }

    fn lay_out(self, shape: &[usize]) -> Layout {
        let spacing = if self == Self::Scattered { 2 } else { 1 };
        let (mut offset, mut strides, mut buffer_len) = (0, vec![0; shape.len()], spacing);
        for axis in self.axes_from_inner_to_outer().into_iter().filter(|&axis| axis < shape.len()) {
            let size = shape[axis].max(1);
            let (before, after) = self.margins(axis, size);
            let (first, direction) = match (self, axis) {
                (Self::Broadcast, 0 | 2) => continue,
                (Self::Reversed, 0..=2) | (Self::Scattered, 1 | 3) => (size - 1, -1),
                _ => (before, 1),
            };
            offset += first * buffer_len;
            strides[axis] = direction * buffer_len as isize;
            buffer_len *= before + size + after;
        }
        Layout { offset, shape: shape.into(), strides, buffer_len }
    }
}

struct Layout {
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<isize>,
    buffer_len: usize,
}

impl Layout {
    /// The index in the buffer of each element, in row-major order.
    fn positions(&self) -> Vec<usize> {
        let axes = self.shape.iter().zip(&self.strides);
        axes.fold(vec![self.offset], |starts, (&size, &stride)| {
            let along = |start: usize| {
                (0..size as isize).map(move |index| start.wrapping_add_signed(index * stride))
            };
            starts.into_iter().flat_map(along).collect()
        })
    }
}

/// A tensor on a device, in a buffer that is otherwise NaN.
pub(super) struct Placed {
    buffer: Tensor,
    layout: Layout,
}

impl Placed {
    pub fn input<D: Dimension>(
        stream: &Stream,
        dtype: DType,
        placement: Placement,
        values: &ArrayRef<f64, D>,
    ) -> Result<Self> {
        let layout = placement.lay_out(values.shape());
        let mut buffer = vec![f64::NAN; layout.buffer_len];
        for (position, &value) in layout.positions().into_iter().zip(values) {
            buffer[position] = value;
        }
        Ok(Self { buffer: upload(stream, dtype, &aview1(&buffer))?, layout })
    }

    /// Starts as NaN, so that an element that is never written shows.
    pub fn result(
        stream: &Stream,
        dtype: DType,
        placement: Placement,
        shape: &[usize],
    ) -> Result<Self> {
        Self::input(stream, dtype, placement.without_repeats(), &Array::from_elem(shape, f64::NAN))
    }

    pub fn view(&self) -> Result<TensorView<'_>> {
        let Layout { offset, shape, strides, .. } = &self.layout;
        self.buffer.strided(*offset, shape, strides)
    }

    pub fn view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        let Layout { offset, shape, strides, .. } = &self.layout;
        self.buffer.strided_mut(*offset, shape, strides)
    }

    /// The elements of a result. Adds the numbers that were written around them to `strays`.
    pub fn read<D: Dimension>(&self, stream: &Stream, strays: &mut usize) -> Result<Array<f64, D>> {
        let (mut buffer, _) = download(stream, &self.buffer)?.into_raw_vec_and_offset();
        let take = |position: usize| std::mem::replace(&mut buffer[position], f64::NAN);
        let elements = self.layout.positions().into_iter().map(take).collect();
        *strays += buffer.iter().filter(|left| !left.is_nan()).count();
        let array = Array::from_shape_vec(self.layout.shape.as_slice(), elements);
        Ok(array.and_then(Array::into_dimensionality).expect("it is read as it was placed"))
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Ix4;

    use super::*;
    use crate::Device;

    #[test]
    fn a_write_beside_the_tensor_is_counted() {
        let stream = Stream::new(&Device::cpu()).unwrap();
        let ones = Array4::ones((2, 5, 3, 4));
        let mut placed = Placed::input(&stream, DType::F32, Placement::Padded, &ones).unwrap();
        let mut strays = 0;
        assert_eq!(placed.read::<Ix4>(&stream, &mut strays).unwrap(), ones);
        assert_eq!(strays, 0);

        placed.layout.shape[1] -= 1;
        placed.read::<Ix4>(&stream, &mut strays).unwrap();
        assert_eq!(strays, 2 * 3 * 4);
    }

    #[test]
    fn padded_rows_are_aligned_so_that_gpu_kernels_use_them_in_place() {
        let Layout { offset, strides, .. } = Placement::Padded.lay_out(&[2, 5, 3, 40]);
        assert_eq!(strides, [7 * 5 * 56, 5 * 56, 56, 1]);
        assert_eq!(offset % 8, 0);
    }
}
