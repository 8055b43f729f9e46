//! What the CPU does only for a cache: finding slots, and appending.

pub mod append;
pub mod slots;
