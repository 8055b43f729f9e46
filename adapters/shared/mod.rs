//! What does not depend on the framework. Each adapter includes this folder, so that it stays one
//! crate, and none of this becomes an interface between crates.

mod buffer;
mod call;
mod error;
mod settings;

pub use buffer::{Buffer, Elements, view};
pub use call::{Call, DIFFERENTIABLE, Input};
pub use error::Error;
