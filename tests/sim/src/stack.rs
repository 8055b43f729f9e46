//! The stacks of the lanes' fibers.

use corosensei::stack::{DefaultStack, Stack, StackPointer};

use crate::fault::{Result, fault};

const BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 4096;
/// An odd number of cache lines, so that 64 lanes start at 64 different places in a page.
const STAGGER_BYTES: usize = 7 * 64;

/// A stack that starts a little below its top. The lanes of a wave take turns at the same depth of
/// their stacks, and at the same place in a page they would evict each other from the host's cache.
pub(crate) struct LaneStack {
    _memory: DefaultStack,
    base: StackPointer,
}

impl LaneStack {
    pub fn new(thread: usize) -> Result<Self> {
        let memory = DefaultStack::new(BYTES);
        let memory = memory.map_err(|error| fault!(BadLaunch, "no stack for a lane: {error}"))?;
        let base = memory.base().get() - thread * STAGGER_BYTES % PAGE_BYTES;
        Ok(Self {
            _memory: memory,
            base: StackPointer::new(base).expect("a stack is longer than a page"),
        })
    }

    pub fn base(&self) -> usize {
        self.base.get()
    }
}
