//! Tells whether a tensor still holds what it held.

use std::sync::atomic::{AtomicU64, Ordering};

/// No two tensors have the same one, and a tensor gets a new one whenever it may be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Edition(u64);

impl Edition {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
