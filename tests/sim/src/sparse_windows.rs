//! Stands in for `sparse.rs` on Windows, where large allocations are like any other.

use std::alloc::{self, Layout};
use std::ptr::with_exposed_provenance_mut;

pub const CHUNK: usize = 16 << 20;

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, 4096).expect("it fits the device")
}

pub fn map(bytes: usize) -> Option<*mut u8> {
    // SAFETY: the size is not zero.
    Some(unsafe { alloc::alloc(layout(bytes.max(1))) }).filter(|data| !data.is_null())
}

/// # Safety
///
/// The range must be one from [`map`] that nothing uses any more.
pub unsafe fn unmap(data: *mut u8, bytes: usize) {
    // SAFETY: see above.
    unsafe { alloc::dealloc(data, layout(bytes.max(1))) }
}

/// # Safety
///
/// The range must be in a live allocation.
pub unsafe fn fill(address: usize, bytes: usize, value: u8) {
    // SAFETY: see above.
    unsafe { with_exposed_provenance_mut::<u8>(address).write_bytes(value, bytes) }
}
