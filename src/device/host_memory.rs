//! Host allocations whose failure is an error, not an abort.

use std::ptr::NonNull;

use bytemuck::Pod;
use bytemuck::allocation::try_zeroed_slice_box;

use crate::{DeviceId, Error, Result};

/// `len` zeros.
pub(crate) fn zeros<T: Pod>(len: usize) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    try_zeroed_slice_box(len)
        .map(Vec::from)
        .map_err(|()| Error::OutOfMemory { device: DeviceId::Cpu, bytes })
}

/// An empty list with room for `len` items.
pub(crate) fn room_for<T>(len: usize) -> Result<Vec<T>> {
    let (mut list, bytes) = (Vec::new(), len.saturating_mul(size_of::<T>()));
    list.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { device: DeviceId::Cpu, bytes })?;
    Ok(list)
}

/// So that no vector straddles two cache lines.
const ALIGNMENT: usize = 64;

/// Zeroed and aligned bytes, that views write through a pointer.
pub(crate) struct HostMemory(NonNull<[u64]>);

// SAFETY: this is a `Box<[u64]>` that hands out a raw pointer.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        // Asking the allocator for the alignment would write the zeros, and so map every page.
        let words = zeros::<u64>(bytes.div_ceil(8) + ALIGNMENT / 8);
        let words = words.map_err(|_| Error::OutOfMemory { device: DeviceId::Cpu, bytes })?;
        Ok(Self(NonNull::from(words.leak())))
    }

    pub fn as_ptr(&self) -> *mut u8 {
        let start = self.0.as_ptr().cast::<u8>();
        start.wrapping_add(start.addr().wrapping_neg() % ALIGNMENT)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this boxed slice, and no view outlives its tensor.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
