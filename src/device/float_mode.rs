//! Keeps the threads' floating-point modes out of the results.
//!
//! Each thread has a register that can change the rounding, and make subnormal numbers count as
//! zero. Programs set it, as `torch.set_flush_denormal` does, and on Linux a thread inherits it when
//! it starts. So the threads of one pool may differ, and a result's bits would depend on which thread
//! took which rows. Whatever computes for a call therefore switches to IEEE 754's default first.

use std::hint::black_box;

use crate::Threads;

/// Runs `work` in the default mode, and then restores this thread's own.
pub fn by_default<T>(work: impl FnOnce() -> T) -> T {
    in_mode(register::DEFAULT, work)
}

/// As [`by_default`], for all the threads that `work` uses too.
pub fn by_default_on<T>(threads: &dyn Threads, work: impl FnOnce(&dyn Threads) -> T) -> T {
    let threads = ByDefault { threads, callers_mode: register::read() };
    by_default(|| work(&threads))
}

/// The pool itself is called in the caller's mode, since any threads that it starts will inherit
/// that, and may go on to do the caller's other work.
struct ByDefault<'a> {
    threads: &'a dyn Threads,
    callers_mode: u32,
}

impl Threads for ByDefault<'_> {
    fn count(&self) -> usize {
        in_mode(self.callers_mode, || self.threads.count())
    }

    fn run(&self, count: usize, work: &(dyn Fn() + Sync)) {
        in_mode(self.callers_mode, || self.threads.run(count, &|| by_default(work)));
    }
}

fn in_mode<T>(mode: u32, work: impl FnOnce() -> T) -> T {
    /// Restores a mode, after a panic too.
    struct Restore(u32);
    impl Drop for Restore {
        fn drop(&mut self) {
            register::switch_to(self.0);
        }
    }
    let _restore = Restore(register::read());
    register::switch_to(mode);
    // The compiler takes arithmetic to be the same in any mode, and might move it past a switch if
    // it could see the operands or the uses of the result.
    black_box(black_box(work)())
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// All exceptions masked, rounding to nearest, and subnormal numbers kept.
    pub const DEFAULT: u32 = 0x1f80;
    /// These bits record exceptions, and are no part of the mode.
    const FLAGS: u32 = 0x3f;

    pub fn read() -> u32 {
        let mut value = 0_u32;
        // SAFETY: every x86-64 processor has the instruction, which writes only `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    pub fn switch_to(mode: u32) {
        if (read() ^ mode) & !FLAGS != 0 {
            // SAFETY: the mode is the default, which Rust assumes, or one that `read` found the
            // program to be in already. So no reserved bit is set.
            unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
        }
    }
}

/// FPCR, whose upper half is reserved.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub const DEFAULT: u32 = 0;

    pub fn read() -> u32 {
        let value: u64;
        // SAFETY: any program may read this register, which has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value as u32
    }

    pub fn switch_to(mode: u32) {
        if read() != mode {
            // SAFETY: the mode is the default, which Rust assumes, or one that `read` found the
            // program to be in already.
            unsafe { asm!("msr fpcr, {}", in(reg) u64::from(mode), options(nostack)) };
        }
    }
}

/// On other processors the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const DEFAULT: u32 = 0;

    pub fn read() -> u32 {
        DEFAULT
    }

    pub fn switch_to(_: u32) {}
}
