//! The library on a runtime that fails, is shared, or is old. Each test has a process of its own.
//!
//! On Windows the simulator runs no kernels, so only the failures are tested there.

#[cfg(unix)]
mod capture;
#[path = "../common/mod.rs"]
mod common;
mod failures;
#[cfg(unix)]
mod threads;
#[cfg(unix)]
mod versions;

use flash_attn_hip::conformance::{Random, download, upload};
use flash_attn_hip::ndarray::ArrayD;
use flash_attn_hip::{Attention, DType, Result, Stream, Tensor};

fn random(stream: &Stream, seed: u64) -> Result<Tensor> {
    upload(stream, DType::BF16, &Random::new(seed).normals([1, 9, 2, 20]))
}

/// The forward pass on the first stream, and the backward pass on the second.
fn both_passes([first, second]: [&Stream; 2], q: &Tensor, k: &Tensor) -> Result<Vec<ArrayD<f64>>> {
    let attention = Attention::new(q, k, k).causal(true);
    let output = attention.forward(first)?;
    let gradients = attention.backward(second, &output, q)?;
    let results = [output.out, gradients.dq, gradients.dk, gradients.dv];
    results.iter().map(|result| download(first, result)).collect()
}
