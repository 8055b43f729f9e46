//! The GPU backend: safe owners of a runtime's objects, and the launch of the kernels in `hip/`.

mod cache_params;
mod cache_plan;
mod catalog;
mod chip;
mod context;
mod discover;
#[cfg(feature = "cli")]
pub(crate) mod doctor;
mod dropout;
mod installed;
mod memory;
mod merge;
mod modules;
mod params;
mod plan;
mod runtime;
mod staging;
mod stream;
#[allow(dead_code, reason = "build.rs and the simulator use the rest")]
mod table;
mod visibility;

pub use catalog::{CodeObject, KernelInfo, code_objects};
pub(crate) use context::Context;
pub(crate) use discover::{best, list};
pub(crate) use dropout::write_dropout_mask;
pub(crate) use memory::{Access, Memory, Use};
pub(crate) use merge::merge;
pub(crate) use plan::{run, workspace_size};
pub(crate) use stream::Stream;
pub(crate) use table::Vendor;
