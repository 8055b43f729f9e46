//! What the system allows this process.

use std::ffi::c_void;
use std::{fs, ptr};

/// A thread's stack, by the default of Linux's C library. Rust's is smaller.
const STACK_BYTES: usize = 8 << 20;
/// The addresses that glibc's `malloc` reserves for a thread of its own accord.
const HEAP_BYTES: usize = 64 << 20;

/// Whether the limits on memory allow so many more threads. Here those are `ulimit -v` and `-d`.
pub fn has_room_for_threads(count: usize) -> bool {
    can_map(count.saturating_mul(STACK_BYTES + HEAP_BYTES), libc::PROT_NONE)
        && can_map(count.saturating_mul(STACK_BYTES), libc::PROT_READ | libc::PROT_WRITE)
}

/// Whether the process may use AMX's registers, on a processor that has them.
///
/// Linux hands them out only to a process that asks, since they enlarge the frames of its signals.
/// It refuses if a thread's signal stack is too small for that.
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub fn may_use_amx() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(all(target_arch = "x86_64", not(target_os = "linux")))]
pub fn may_use_amx() -> bool {
    false
}

/// `GOMP_parallel` of the OpenMP runtime that PyTorch has put in the global scope, or null.
pub fn gomp_parallel() -> *mut c_void {
    // After a fork, libgomp waits for ever for the parent's threads.
    if was_forked() {
        return ptr::null_mut();
    }
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr()) }
}

/// Whether this process is a copy of another. If in doubt, it is.
fn was_forked() -> bool {
    const FORKED_WITHOUT_EXEC: u32 = 0x40;
    let flags = || -> Option<u32> {
        let status = fs::read_to_string("/proc/self/stat").ok()?;
        status.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()
    };
    flags().is_none_or(|flags| flags & FORKED_WITHOUT_EXEC != 0)
}

/// Whether the process may map so many more bytes. This uses no memory.
fn can_map(bytes: usize, protection: libc::c_int) -> bool {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the system chooses addresses that nothing else uses, and only those are unmapped.
    unsafe {
        let address = libc::mmap(ptr::null_mut(), bytes, protection, flags, -1, 0);
        address != libc::MAP_FAILED && libc::munmap(address, bytes) == 0
    }
}
