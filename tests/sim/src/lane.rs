//! A lane: a fiber that runs the kernel, and the hooks through which it reaches its block.

use std::cell::Cell;
use std::ffi::c_void;
use std::{ptr, slice};

use corosensei::Yielder;

use crate::Fault;
use crate::block::Block;
use crate::fault::{Result, fault};
use crate::instructions::{Instruction, Registers};
use crate::lds::SharedLds;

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

/// What a lane hands to the scheduler: the registers belong to [`Stop::Instruction`].
pub(crate) type Pause = (Stop, *mut Registers);

struct Lane<'a> {
    thread: u16,
    block: &'a Block<'a>,
    yielder: &'a Yielder<(), Pause>,
}

thread_local! {
    static RUNNING: Cell<*const Lane<'static>> = const { Cell::new(ptr::null()) };
}

/// The body of a lane's fiber.
///
/// # Safety
///
/// The launch's entry point must be a kernel that is connected to [`HOOKS`].
pub(crate) unsafe fn run(thread: u16, block: &Block, yielder: &Yielder<(), Pause>) {
    let lane = Lane { thread, block, yielder };
    RUNNING.set(ptr::from_ref(&lane).cast());
    let entry = block.launch.entry.expect("only launches with a kernel run");
    // SAFETY: the caller vouches for the kernel, and `RUNNING` is set whenever it runs.
    unsafe { entry(block.launch.argument.as_ptr().cast()) }
}

impl Lane<'_> {
    /// Only hooks call this, and only a running lane calls hooks.
    fn running<'a>() -> &'a Lane<'a> {
        // SAFETY: the lane lives in `run`, further down the stack of the calling fiber.
        unsafe { &*RUNNING.get().cast() }
    }

    fn pause(&self, stop: Stop, registers: *mut Registers) {
        self.yielder.suspend((stop, registers));
        RUNNING.set(ptr::from_ref(self).cast());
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
