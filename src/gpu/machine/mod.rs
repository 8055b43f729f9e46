//! All that depends on the operating system: its drivers, its environment and its shared libraries.

pub mod driver;
pub mod installed;
pub mod library;
#[cfg(not(feature = "link-hip"))]
pub mod locate_hip;
pub mod visibility;
