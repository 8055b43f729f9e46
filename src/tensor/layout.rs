//! Shapes and strides, with all the overflow checks in one place.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{DType, Error, Result};

type PerAxis<T> = SmallVec<[T; 4]>;

/// Where the elements of a tensor are, in elements from the first one.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub shape: PerAxis<usize>,
    pub strides: PerAxis<isize>,
}

impl Layout {
    /// A layout whose size and extent in bytes both fit `isize`.
    pub fn new(dtype: DType, shape: &[usize], strides: &[isize]) -> Result<Self> {
        if strides.len() != shape.len() {
            let reason = format!("{strides:?} does not go with the shape {shape:?}");
            return Err(Error::invalid("strides", reason, "give one stride per axis"));
        }
        check_size(dtype, shape)?;
        let extent = shape.iter().zip(strides).try_fold(1isize, |sum, (&size, stride)| {
            sum.checked_add(stride.checked_abs()?.checked_mul(size.saturating_sub(1) as isize)?)
        });
        if extent.and_then(|extent| extent.checked_mul(dtype.size() as isize)).is_none() {
            let reason = format!("{strides:?} with the shape {shape:?} leaves the address space");
            return Err(Error::invalid("strides", reason, "count strides in elements"));
        }
        Ok(Self { shape: PerAxis::from_slice(shape), strides: PerAxis::from_slice(strides) })
    }

    /// The row-major layout of `shape`.
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Result<Self> {
        check_size(dtype, shape)?;
        let mut strides = PerAxis::from_elem(1, shape.len());
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
        }
        Ok(Self { shape: shape.into(), strides })
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The offsets from the lowest element to one past the highest.
    pub fn extent(&self) -> Range<isize> {
        if self.len() == 0 {
            return 0..0;
        }
        self.long_axes().fold(0..1, |extent, (size, stride)| {
            let reach = stride * (size - 1) as isize;
            extent.start + reach.min(0)..extent.end + reach.max(0)
        })
    }

    /// Refuses a layout in which a result would overwrite another.
    pub fn check_writable(&self, argument: &'static str) -> Result<()> {
        if !self.may_alias_itself() {
            return Ok(());
        }
        let Self { shape, strides } = self;
        let reason =
            format!("the strides {strides:?} make elements of the shape {shape:?} overlap");
        Err(Error::invalid(argument, reason, "give every element its own memory"))
    }

    /// Whether two indices may name one element. Like `ndarray`, this accepts only axes that nest.
    fn may_alias_itself(&self) -> bool {
        let mut axes: PerAxis<_> = self.long_axes().collect();
        axes.sort_unstable_by_key(|(_, stride)| stride.unsigned_abs());
        let nested = axes.iter().try_fold(0, |reach, (size, stride)| {
            let step = stride.unsigned_abs();
            (step > reach).then(|| reach + step * (size - 1))
        });
        nested.is_none() && self.len() > 0
    }

    /// Whether the elements fill the memory that starts at the first one.
    pub fn is_dense(&self) -> bool {
        self.extent() == (0..self.len() as isize) && !self.may_alias_itself()
    }

    pub fn permuted(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            let reason = format!("{axes:?} is not an order of the axes of {:?}", self.shape);
            return Err(Error::invalid("axes", reason, "name every axis once"));
        }
        Ok(Self {
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            strides: axes.iter().map(|&axis| self.strides[axis]).collect(),
        })
    }

    /// The part of the layout with indices in `range` along `axis`, and its first offset.
    pub fn narrowed(&self, axis: usize, range: Range<usize>) -> Result<(Self, isize)> {
        let Some(&size) = self.shape.get(axis) else {
            let reason = format!("the shape {:?} has no axis {axis}", self.shape);
            return Err(Error::invalid("axis", reason, "count axes from 0"));
        };
        if range.start > range.end || range.end > size {
            let reason = format!("{range:?} is not a part of axis {axis} of {:?}", self.shape);
            return Err(Error::invalid("range", reason, format!("stay within 0..{size}")));
        }
        let mut part = self.clone();
        part.shape[axis] = range.len();
        let offset = if part.len() == 0 { 0 } else { range.start as isize * self.strides[axis] };
        Ok((part, offset))
    }

    /// The size and stride of the axes whose stride matters.
    fn long_axes(&self) -> impl Iterator<Item = (usize, isize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).filter(|&(size, _)| size > 1)
    }
}

fn check_size(dtype: DType, shape: &[usize]) -> Result<()> {
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    match bytes.map(isize::try_from) {
        Some(Ok(_)) => Ok(()),
        _ => Err(Error::invalid(
            "shape",
            format!("{shape:?} of {dtype} is larger than the address space"),
            "use a smaller tensor",
        )),
    }
}
