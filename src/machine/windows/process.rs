//! What Windows allows this process.

use std::ffi::c_void;
use std::ptr;

/// A thread only reserves addresses, and Windows sets no limit on those.
pub fn has_room_for_threads(_: usize) -> bool {
    true
}

/// A Windows that knows the registers hands them out at their first use.
#[cfg(target_arch = "x86_64")]
pub fn may_use_amx() -> bool {
    const TILE_CONFIG_AND_DATA: u64 = 1 << 17 | 1 << 18;
    // SAFETY: the call takes nothing.
    let enabled =
        unsafe { windows_sys::Win32::System::Diagnostics::Debug::GetEnabledXStateFeatures() };
    enabled & TILE_CONFIG_AND_DATA == TILE_CONFIG_AND_DATA
}

/// PyTorch's OpenMP runtime lacks GCC's interface here.
pub fn gomp_parallel() -> *mut c_void {
    ptr::null_mut()
}
