//! A lane: a fiber that runs the kernel, and the hooks through which it reaches its block.

use std::cell::Cell;
use std::ffi::c_void;
use std::{ptr, slice};

use crate::Fault;
use crate::block::Block;
use crate::fault::{Result, fault};
use crate::fiber::Fiber;
use crate::instructions::{Instruction, Registers};
use crate::lds::SharedLds;
use crate::stack::LaneStack;

/// Why a lane stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Instruction(Instruction),
    Barrier {
        line: u32,
    },
    End,
    /// The block holds the fault. The lane is never resumed.
    Fault,
}

pub(crate) struct Lane<'a> {
    thread: u16,
    block: &'a Block<'a>,
    fiber: Fiber,
    /// The next one of its wave. After the last, that is null, and the block's scheduler goes on.
    next: Cell<*const Lane<'static>>,
    pub stop: Cell<Stop>,
    /// On the lane's own stack, at a [`Stop::Instruction`]. Otherwise null.
    pub registers: Cell<*mut Registers>,
}

thread_local! {
    static RUNNING: Cell<*const Lane<'static>> = const { Cell::new(ptr::null()) };
}

/// One lane on each stack. A lane may be dropped unfinished, since its frames own nothing.
pub(crate) fn start<'a>(block: &'a Block<'a>, stacks: &'a mut [LaneStack]) -> Box<[Lane<'a>]> {
    let new = |(thread, stack): (u16, &mut LaneStack)| Lane {
        thread,
        block,
        fiber: Fiber::new(stack.base(), run_kernel),
        next: Cell::new(ptr::null()),
        stop: Cell::new(Stop::End),
        registers: Cell::new(ptr::null_mut()),
    };
    let lanes: Box<[_]> = (0..).zip(stacks).map(new).collect();
    for pair in lanes.chunks(block.launch.chip.wave_size).flat_map(|wave| wave.windows(2)) {
        pair[0].next.set(ptr::from_ref(&pair[1]).cast());
    }
    lanes
}

/// Runs each lane of a wave up to its next stop, unless one of them has a fault.
///
/// # Safety
///
/// `wave` must be a whole wave of those that [`start`] gave this thread, still in their box. The
/// launch's entry point must be a kernel that is connected to [`HOOKS`].
pub(crate) unsafe fn run_to_next_stop(wave: &[Lane]) {
    RUNNING.set(wave.as_ptr().cast());
    // SAFETY: no lane is running now, and they borrow their stacks.
    unsafe { wave[0].block.scheduler.switch_to(&wave[0].fiber) };
}

extern "C" fn run_kernel() -> ! {
    let lane = Lane::running();
    let entry = lane.block.launch.entry.expect("only launches with a kernel run");
    // SAFETY: the caller of `run_to_next_stop` vouches for the kernel.
    unsafe { entry(lane.block.launch.argument.as_ptr().cast()) };
    loop {
        lane.pause(Stop::End, ptr::null_mut());
    }
}

impl Lane<'_> {
    /// Only code on a lane's fiber calls this.
    fn running<'a>() -> &'a Lane<'a> {
        // SAFETY: whoever switched to this fiber named its lane, which the scheduler keeps.
        unsafe { &*RUNNING.get().cast() }
    }

    #[inline(always)]
    fn pause(&self, stop: Stop, registers: *mut Registers) {
        self.stop.set(stop);
        self.registers.set(registers);
        let next = if stop == Stop::Fault { ptr::null() } else { self.next.get() };
        RUNNING.set(next);
        // SAFETY: this lane is the one that runs, so both the next one and the scheduler have stopped.
        unsafe {
            self.fiber.switch_to(next.as_ref().map_or(&self.block.scheduler, |lane| &lane.fiber));
        }
    }

    fn require(&self, check: Result<()>) {
        if let Err(fault) = check {
            self.fail(fault);
        }
    }

    #[cold]
    fn fail(&self, fault: Fault) {
        self.block.fault.set(Some(fault.within(format_args!("thread {}", self.thread))));
        self.pause(Stop::Fault, ptr::null_mut());
    }
}

/// Mirrors `include/hooks.h`.
#[repr(C)]
pub(crate) struct Hooks {
    thread_index: extern "C" fn() -> u32,
    block_index: extern "C" fn(u32) -> u32,
    barrier: extern "C" fn(u32),
    execute: extern "C" fn(Instruction, *mut Registers),
    check_global: extern "C" fn(u64, u32, u32),
    lds_allocate: extern "C" fn(u32),
    shared_lds: extern "C" fn() -> *const SharedLds,
    lds_read: unsafe extern "C" fn(u32, u32, *mut c_void),
    lds_write: unsafe extern "C" fn(u32, u32, *const c_void),
    lds_write_async: extern "C" fn(u32, &[u32; 4]),
    wait_for_async_writes: extern "C" fn(),
    lds_publish: extern "C" fn(),
    lds_read_published: extern "C" fn(u32) -> u32,
}

pub(crate) static HOOKS: Hooks = Hooks {
    thread_index,
    block_index,
    barrier,
    execute,
    check_global,
    lds_allocate,
    shared_lds,
    lds_read,
    lds_write,
    lds_write_async,
    wait_for_async_writes,
    lds_publish,
    lds_read_published,
};

extern "C" fn thread_index() -> u32 {
    Lane::running().thread.into()
}

extern "C" fn block_index(axis: u32) -> u32 {
    Lane::running().block.index[axis as usize]
}

extern "C" fn barrier(line: u32) {
    Lane::running().pause(Stop::Barrier { line }, ptr::null_mut());
}

extern "C" fn execute(instruction: Instruction, registers: *mut Registers) {
    Lane::running().pause(Stop::Instruction(instruction), registers);
}

extern "C" fn check_global(address: u64, bytes: u32, alignment: u32) {
    let lane = Lane::running();
    lane.block.global_accesses.update(|count| count + 1);
    lane.require(lane.block.check_global(address as usize, bytes as usize));
    if !address.is_multiple_of(alignment.into()) {
        lane.fail(fault!(Misaligned, "{bytes} bytes at {address:#x}"));
    }
}

extern "C" fn lds_allocate(bytes: u32) {
    let lane = Lane::running();
    let check = lane.block.lds.borrow().check_size(bytes);
    lane.require(check);
}

extern "C" fn shared_lds() -> *const SharedLds {
    &Lane::running().block.shared_lds
}

/// # Safety
///
/// `to` must be aligned and hold `bytes`, in whole dwords.
unsafe extern "C" fn lds_read(offset: u32, bytes: u32, to: *mut c_void) {
    // SAFETY: see above.
    let to = unsafe { slice::from_raw_parts_mut(to.cast(), bytes as usize / 4) };
    let lane = Lane::running();
    let check = lane.block.lds.borrow_mut().read(lane.thread, offset, to);
    lane.require(check);
}

/// # Safety
///
/// `from` must be aligned and hold `bytes`, in whole dwords.
unsafe extern "C" fn lds_write(offset: u32, bytes: u32, from: *const c_void) {
    // SAFETY: see above.
    let from = unsafe { slice::from_raw_parts(from.cast(), bytes as usize / 4) };
    let lane = Lane::running();
    let check = lane.block.lds.borrow_mut().write(lane.thread, offset, from);
    lane.require(check);
}

extern "C" fn lds_write_async(offset: u32, chunk: &[u32; 4]) {
    let lane = Lane::running();
    let check = lane.block.lds.borrow_mut().write_async(lane.thread, offset, *chunk);
    lane.require(check);
}

extern "C" fn wait_for_async_writes() {
    let lane = Lane::running();
    let check = lane.block.lds.borrow_mut().wait(lane.thread);
    lane.require(check);
}

extern "C" fn lds_publish() {
    let lane = Lane::running();
    lane.block.lds.borrow_mut().publish(lane.thread);
}

extern "C" fn lds_read_published(offset: u32) -> u32 {
    let (lane, mut word) = (Lane::running(), [0]);
    let check = lane.block.lds.borrow_mut().read_published(lane.thread, offset, &mut word);
    lane.require(check);
    word[0]
}
