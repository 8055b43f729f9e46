//! The kernel table: which kernels exist, and for which chips.
//!
//! `build.rs` and the simulator include this module too, so it depends on nothing.

pub mod busy;
mod families;
pub mod speeds;
mod units;

pub use families::*;
pub use units::*;
