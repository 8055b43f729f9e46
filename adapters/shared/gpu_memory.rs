//! A framework's memory on a GPU, as views.

use std::ffi::c_void;
use std::ptr;

use flash_attn_hip::{DType, DeviceId, TensorView, TensorViewMut};

use super::{Error, Input, Layout};

/// A tensor's storage.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub device: DeviceId,
    pub address: usize,
    pub bytes: usize,
    pub dtype: DType,
}

impl Allocation {
    /// # Safety
    ///
    /// It must be live memory of its device that only the framework's queued work may write during
    /// `'a`. The view must go only to [`Place::run`](super::Place::run) of that device, which orders
    /// the pass among that work.
    pub unsafe fn view<'a>(self, input: Input, layout: Layout) -> Result<TensorView<'a>, Error> {
        let (Layout { shape, strides, .. }, origin) = (layout, self.origin(input, layout)?);
        // SAFETY: the caller's promise, and `origin` has found every element in the allocation.
        Ok(unsafe { TensorView::from_raw(self.device, origin, self.dtype, shape, strides)? })
    }

    /// # Safety
    ///
    /// As for [`view`](Self::view), and nothing else may read it either.
    pub unsafe fn view_mut<'a>(
        self,
        input: Input,
        layout: Layout,
    ) -> Result<TensorViewMut<'a>, Error> {
        let (Layout { shape, strides, .. }, origin) = (layout, self.origin(input, layout)?);
        // SAFETY: as above.
        Ok(unsafe { TensorViewMut::from_raw(self.device, origin, self.dtype, shape, strides)? })
    }

    fn origin(self, input: Input, layout: Layout) -> Result<*mut c_void, Error> {
        let size = self.dtype.size();
        let offset = layout.lowest_within(input, self.bytes / size)?.map_or(0, |_| layout.offset);
        Ok(ptr::with_exposed_provenance_mut(self.address + offset * size))
    }
}
