//! All that differs between operating systems. `unix/` and `windows/` have the same files, with the
//! same functions. Only the first documents what they are for.
//!
//! `build.rs` includes this folder too, so it depends on nothing else in the crate.

pub mod advice;
pub mod arch_override;
#[cfg(not(windows))]
mod unix;
mod versions;
#[cfg(windows)]
mod windows;

pub use advice::{System, Trouble};
#[cfg(not(windows))]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

/// The makers of GPUs, by their numbers on the PCI bus.
#[derive(Clone, Copy)]
pub enum Maker {
    Amd = 0x1002,
    Nvidia = 0x10de,
}
