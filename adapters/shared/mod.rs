//! What does not depend on the framework. Each adapter includes this folder, so that it stays one
//! crate, and none of this becomes an interface between crates.

#![allow(dead_code, reason = "each adapter, and each of its features, uses its own part")]

mod call;
mod error;
pub mod gpu_memory;
pub mod host_memory;
mod input;
mod layout;
mod passes;
mod place;
mod settings;
#[cfg(test)]
mod tests;

pub use call::Call;
pub use error::Error;
pub use input::{DIFFERENTIABLE, Input};
pub use layout::Layout;
pub use passes::Results;
pub use place::{Place, Queue, element_count};
