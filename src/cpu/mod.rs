//! The CPU backend. `docs/cpu.md` describes the algorithm.
//!
//! [`forward`] and [`backward`] are written once, over whole tiles. Their arithmetic on a tile is in
//! [`kernels`], which are written once too, over the vector operations of [`simd`].
//!
//! # Safety
//!
//! A [`Problem`] reaches this module only on a CPU stream, and only while its tensors are borrowed.
//! So they are valid host memory, and any function here may read the inputs. Results are written
//! only beneath [`run`], each row by one thread.

mod arena;
mod backward;
mod cache;
mod dropout;
pub(crate) mod float_mode;
mod forward;
mod head;
mod kernels;
mod logits;
mod long_sum;
mod lookahead;
mod matrix;
mod merge;
#[cfg(feature = "cli")]
mod peak;
mod plan;
mod rows;
mod sequences;
mod sharing;
mod simd;
#[cfg(test)]
mod tests;
mod tiling;
mod unused;

pub(crate) use cache::slots::touched as slots_touched;
pub(crate) use dropout::write_mask as write_dropout_mask;
pub(crate) use merge::merge;
#[cfg(feature = "cli")]
pub(crate) use peak::Peak;
pub(crate) use rows::element;

use crate::problem::{Problem, Workspace};
use crate::{DType, DeviceId, DeviceInfo, Result, Threads};
use cache::append;
use plan::Plan;

pub(crate) fn info(threads: &dyn Threads) -> DeviceInfo {
    let arch = kernels::fastest(DType::BF16).name().into();
    DeviceInfo { id: DeviceId::Cpu, name: "CPU".into(), arch, processors: threads.count() }
}

pub(crate) fn workspace_size(threads: &dyn Threads, problem: &Problem) -> Result<usize> {
    let bytes = float_mode::by_default_on(threads, |threads| {
        Plan::fastest(threads, problem).workspace_size()
    })?;
    Ok(bytes + append::workspace_size(problem))
}

/// # Safety
///
/// The tensors and a workspace of [`workspace_size`] bytes must be valid host memory.
pub(crate) unsafe fn run(
    threads: &dyn Threads,
    problem: &Problem,
    workspace: Workspace,
) -> Result<()> {
    // SAFETY: the caller's promise is the same.
    float_mode::by_default_on(threads, |threads| unsafe {
        let (q, workspace) = append::run(threads, problem, workspace);
        Plan::fastest(threads, &Problem { q, ..*problem }).run(threads, workspace)
    })
}
