//! The CPU backend. `docs/cpu.md` describes the algorithm.
//!
//! [`forward`] and [`backward`] are written once, over whole tiles. Their arithmetic on a tile is in
//! [`kernels`], which are written once too, over the vector operations of [`simd`].
//!
//! # Safety
//!
//! A [`Problem`](crate::problem::Problem) reaches this module only on a CPU stream, and it borrows
//! its tensors. So they are valid host memory, and any function here may read the inputs. Results
//! are written only beneath [`Plan::run`], each row by one thread.

mod arena;
mod backward;
mod cache;
mod decode;
mod dropout;
mod forward;
mod head;
mod kernels;
mod logits;
mod long_sum;
mod lookahead;
mod matrix;
mod merge;
mod overrides;
#[cfg(feature = "cli")]
mod peak;
mod plan;
mod results;
mod rows;
mod sequences;
mod sharing;
mod simd;
mod sizes;
mod softmax_state;
mod sparse;
#[cfg(test)]
mod tests;
mod tiling;
mod unused;

pub(crate) use dropout::write_mask as write_dropout_mask;
pub(crate) use merge::merge;
pub(crate) use overrides::Overrides;
#[cfg(any(feature = "cli", test))]
pub(crate) use overrides::instruction_sets;
#[cfg(feature = "cli")]
pub(crate) use peak::Peak;
pub(crate) use plan::Plan;

use crate::{DType, DeviceId, DeviceInfo, Threads};

pub(crate) fn info(threads: &dyn Threads, overrides: Overrides) -> DeviceInfo {
    let arch = overrides.kernels(DType::BF16).name().into();
    DeviceInfo { id: DeviceId::Cpu, name: "CPU".into(), arch, processors: threads.count() }
}
