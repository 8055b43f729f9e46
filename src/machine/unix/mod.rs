//! Linux, with or without WSL. On other kinds of Unix this finds no GPU.

#[allow(dead_code, reason = "only the build uses it")]
pub mod compilers;
pub mod files;
pub mod gpus;
pub mod libraries;
pub mod process;
