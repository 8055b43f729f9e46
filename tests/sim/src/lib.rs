//! A stand-in HIP runtime and CUDA driver that runs the kernels' source on the host, one fiber per lane.
//!
//! `scripts/sim` has the library load it in place of the real ones. `docs/testing.md` says what
//! it checks and what it cannot see.

mod arithmetic;
mod banks;
mod block;
mod chip;
#[path = "../../../build/code_object/mod.rs"]
#[allow(dead_code, reason = "the build script uses the rest")]
mod code_object;
mod exports;
mod fault;
mod fiber;
mod format;
mod host_code;
mod instructions;
mod lane;
mod launch;
mod lds;
#[path = "../../../src/machine/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the library uses the rest")]
mod machine;
mod matrix;
mod memory;
mod mma;
mod module;
mod runtime;
#[path = "../../../build/sources.rs"]
mod sources;
#[cfg_attr(windows, path = "sparse_windows.rs")]
mod sparse;
mod stack;
#[path = "../../../src/gpu/table/mod.rs"]
#[allow(dead_code, reason = "the library uses the rest")]
mod table;

pub use chip::Chip;
pub use fault::{Fault, Kind};
pub use host_code::HostCode;
pub use launch::Launch;
pub use memory::Memory;
pub use module::{Function, Module};
