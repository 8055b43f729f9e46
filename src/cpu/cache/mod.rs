//! What the CPU does only for a cache: finding slots, appending, and reading a latent cache in fp8.

pub mod append;
pub mod slots;
pub mod top_k;
pub mod widened;
