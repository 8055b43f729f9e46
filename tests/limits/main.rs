//! Huge tensors, the limits beyond them, and results that overlap.

#[path = "../common/mod.rs"]
mod common;
mod refusals;
mod sizes;
