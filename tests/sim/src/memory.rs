//! A device's global memory.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ops::Range;

use crate::fault::{Result, fault};
use crate::sparse;

/// Every byte set makes a NaN in fp16, bf16 and fp32.
pub(crate) const NAN_BYTE: u8 = 0xff;
pub const CAPACITY: usize = 64 << 30;
const ALIGNMENT: usize = 256;

/// The live allocations of one device. Their addresses are host addresses.
#[derive(Default)]
pub struct Memory {
    allocations: BTreeMap<usize, Layout>,
    used: usize,
}

impl Memory {
    /// The address of new memory full of NaN, or `None` if there is no room.
    pub fn allocate(&mut self, bytes: usize) -> Option<usize> {
        let fits = (1..=CAPACITY - self.used).contains(&bytes);
        let layout = Layout::from_size_align(bytes, ALIGNMENT).ok().filter(|_| fits)?;
        let data = match bytes {
            sparse::CHUNK.. => sparse::map(bytes),
            // SAFETY: the size is not zero.
            _ => Some(unsafe { alloc::alloc(layout) }).filter(|data| !data.is_null()),
        };
        let address = data?.expose_provenance();
        // SAFETY: this is exactly what was allocated.
        unsafe { sparse::fill(address, bytes, NAN_BYTE) };
        self.allocations.insert(address, layout);
        self.used += bytes;
        Some(address)
    }

    /// Whether `address` was the start of an allocation.
    pub fn free(&mut self, address: usize) -> bool {
        let Some(layout) = self.allocations.remove(&address) else { return false };
        self.used -= layout.size();
        let data = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: it was allocated in the same way, and `check` refuses it from now on.
        unsafe {
            match layout.size() {
                bytes @ sparse::CHUNK.. => sparse::unmap(data, bytes),
                _ => alloc::dealloc(data, layout),
            }
        }
        true
    }

    pub(crate) fn fill(&self, address: usize, bytes: usize, value: u8) -> Result<()> {
        self.check(address, bytes)?;
        // SAFETY: the range lies in a live allocation.
        unsafe { sparse::fill(address, bytes, value) };
        Ok(())
    }

    pub(crate) fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        self.check(to, bytes).and(self.check(from, bytes))?;
        let [to, from] = [to, from].map(std::ptr::with_exposed_provenance_mut::<u8>);
        // SAFETY: both ranges lie in live allocations.
        unsafe { to.copy_from(from, bytes) };
        Ok(())
    }

    pub(crate) fn allocation_count(&self) -> usize {
        self.allocations.len()
    }

    /// Fails unless one allocation holds the whole access.
    pub(crate) fn check(&self, address: usize, bytes: usize) -> Result<()> {
        self.holding(address, bytes).map(drop)
    }

    /// That allocation.
    pub(crate) fn holding(&self, address: usize, bytes: usize) -> Result<Range<usize>> {
        let below = self.allocations.range(..=address).next_back();
        match below.map(|(&start, layout)| start..start + layout.size()) {
            Some(range) if address.saturating_add(bytes) <= range.end => Ok(range),
            Some(range) => Err(fault!(
                OutOfBounds,
                "{bytes} bytes at offset {} of an allocation of {}",
                address - range.start,
                range.len()
            )),
            None => Err(fault!(OutOfBounds, "{bytes} bytes at {address:#x}, in no allocation")),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        while let Some(&address) = self.allocations.keys().next() {
            self.free(address);
        }
    }
}
