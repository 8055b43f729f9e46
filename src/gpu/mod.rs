//! The GPU backend: safe owners of a runtime's objects, and the launch of the kernels in `hip/`.

mod catalog;
mod chip;
mod context;
mod discover;
#[cfg(feature = "cli")]
pub(crate) mod doctor;
mod launch;
mod memory;
mod modules;
mod runtime;
mod stream;
#[allow(missing_docs, reason = "it is public only for the tests and the Python module")]
pub mod table;
mod visibility;
mod watchdog;

pub use catalog::{CodeObject, KernelInfo, code_objects};
pub(crate) use context::Context;
pub(crate) use discover::{best, list};
pub(crate) use launch::{Plan, merge, takes_five_products, write_dropout_mask};
pub(crate) use memory::{Memory, Use};
pub(crate) use stream::Stream;
