//! Host memory between guard pages, which costs nothing until it is written.

/// A multiple of every page size.
const GUARD: usize = 1 << 16;

pub struct Mapping {
    start: *mut u8,
    usable: usize,
}

impl Mapping {
    /// Room for at least `bytes` zeros.
    pub fn new(bytes: usize) -> Self {
        let usable = bytes.next_multiple_of(GUARD);
        let start =
            pages::map_guarded(usable).unwrap_or_else(|| panic!("no room for {bytes} bytes"));
        Self { start, usable }
    }

    /// The address right after the first guard.
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// The address of `bytes` that end at the second guard.
    pub fn ending_with(&self, bytes: usize) -> *mut u8 {
        self.start.wrapping_add(self.usable.checked_sub(bytes).unwrap())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and its pointers must not outlive it.
        unsafe { pages::unmap(self.start.sub(GUARD).cast(), self.usable + 2 * GUARD) };
    }
}

#[cfg(unix)]
mod pages {
    pub use libc::munmap as unmap;
    use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

    use super::GUARD;

    pub fn map_guarded(usable: usize) -> Option<*mut u8> {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: the system chooses the place, and only the middle of that is opened up.
        unsafe {
            let whole =
                libc::mmap(std::ptr::null_mut(), usable + 2 * GUARD, PROT_NONE, flags, -1, 0);
            let start = (whole != libc::MAP_FAILED).then(|| whole.byte_add(GUARD))?;
            (libc::mprotect(start, usable, PROT_READ | PROT_WRITE) == 0).then_some(start.cast())
        }
    }
}

#[cfg(windows)]
mod pages {
    use windows_sys::Win32::System::Memory::{
        MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE, VirtualAlloc,
        VirtualFree,
    };

    use super::GUARD;

    pub fn map_guarded(usable: usize) -> Option<*mut u8> {
        // SAFETY: the system chooses the place, and only the middle of that is opened up.
        unsafe {
            let whole =
                VirtualAlloc(std::ptr::null(), usable + 2 * GUARD, MEM_RESERVE, PAGE_NOACCESS);
            let start = (!whole.is_null()).then(|| whole.byte_add(GUARD))?;
            let is_open =
                usable == 0 || !VirtualAlloc(start, usable, MEM_COMMIT, PAGE_READWRITE).is_null();
            is_open.then_some(start.cast())
        }
    }

    /// # Safety
    ///
    /// `whole` must be a mapping that nothing uses any more.
    pub unsafe fn unmap(whole: *mut std::ffi::c_void, _bytes: usize) {
        // SAFETY: see above.
        unsafe { VirtualFree(whole, 0, MEM_RELEASE) };
    }
}
