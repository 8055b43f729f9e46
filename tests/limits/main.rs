//! Huge tensors, the limits beyond them, results that overlap, and how the cost of a call grows.

#[path = "../common/mod.rs"]
mod common;
mod growth;
mod refusals;
mod sizes;
