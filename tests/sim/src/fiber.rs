//! Switches from one stack to another.
//!
//! A lane hands over to the next one by a jump. A library of coroutines would go through the
//! scheduler by a call and a return, and the processor would then mispredict two returns for every
//! lane at every instruction of the wave. After a jump, the next lane returns to the place that the
//! last one called from, as predicted. That saves an eighth of the simulator's time.

use std::arch::asm;
use std::cell::Cell;

/// Where code that is not running goes on.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Fiber {
    stack_pointer: Cell<usize>,
    address: Cell<usize>,
}

impl Fiber {
    /// It starts `body` on the stack that grows down from `base`, which is aligned to 16 bytes.
    pub fn new(base: usize, body: extern "C" fn() -> !) -> Self {
        // On x86-64, a function expects a return address on its stack.
        let stack_pointer = if cfg!(target_arch = "x86_64") { base - 8 } else { base };
        Self { stack_pointer: stack_pointer.into(), address: (body as usize).into() }
    }

    /// Leaves the running code in `self`, and goes on with `next`. Returns when a fiber switches back.
    ///
    /// # Safety
    ///
    /// `next` must be new, or have been left by this thread and not run since. Its stack must be
    /// alive, and no other fiber's.
    #[inline(always)]
    pub unsafe fn switch_to(&self, next: &Self) {
        // SAFETY: the caller's promise. The registers that cannot be declared as clobbered are kept
        // on the stack, which is as it was when the block ends.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            asm!(
                "push rbx",
                "push rbp",
                "lea rax, [rip + 2f]",
                "mov [rdi], rsp",
                "mov [rdi + 8], rax",
                "mov rsp, [rsi]",
                "jmp [rsi + 8]",
                "2:",
                "pop rbp",
                "pop rbx",
                in("rdi") self, in("rsi") next,
                lateout("r12") _, lateout("r13") _, lateout("r14") _, lateout("r15") _,
                clobber_abi("sysv64"),
            );
        }
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            asm!(
                "stp x19, x29, [sp, #-16]!",
                "mov x9, sp",
                "adr x10, 2f",
                "stp x9, x10, [x0]",
                "ldp x9, x10, [x1]",
                "mov sp, x9",
                "br x10",
                "2:",
                "ldp x19, x29, [sp], #16",
                in("x0") self, in("x1") next,
                lateout("x20") _, lateout("x21") _, lateout("x22") _, lateout("x23") _,
                lateout("x24") _, lateout("x25") _, lateout("x26") _, lateout("x27") _,
                lateout("x28") _,
                clobber_abi("C"),
            );
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        compile_error!("the simulator runs on x86-64 and aarch64");
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::hint::black_box;

    use super::*;

    thread_local! {
        static FIBERS: [Fiber; 2] = Default::default();
        static SUMS: Cell<(u64, f64)> = const { Cell::new((0, 0.0)) };
    }

    fn switch(from: usize) {
        // SAFETY: the two take turns on one thread, and the test keeps the second one's stack.
        FIBERS.with(|fibers| unsafe { fibers[from].switch_to(&fibers[1 - from]) });
    }

    extern "C" fn count_up() -> ! {
        let (mut whole, mut real) = (0, 0.0);
        loop {
            (whole, real) = (whole + black_box(3), real + black_box(0.5));
            SUMS.set((whole, real));
            switch(1);
        }
    }

    #[test]
    fn each_side_keeps_its_registers() {
        let mut stack = vec![0u128; 1 << 12];
        let new = Fiber::new(stack.as_mut_ptr_range().end.expose_provenance(), count_up);
        FIBERS.with(|fibers| {
            fibers[1].stack_pointer.swap(&new.stack_pointer);
            fibers[1].address.swap(&new.address);
        });
        let mut real = 0.0;
        for turn in 1..100 {
            real += black_box(0.5);
            switch(0);
            assert_eq!(SUMS.get(), (3 * turn, real));
        }
    }
}
