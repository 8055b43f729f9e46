//! Exact flash attention, forward and backward, for AMD GPUs and CPUs.

mod attention;
#[doc(hidden)]
pub mod conformance;
mod cpu;
mod device;
mod dtype;
mod error;
mod gpu;
mod host_memory;
mod layout;
mod problem;
pub mod reference;
mod stream;
mod tensor;
mod view;

pub use attention::{
    Attention, Backward, Forward, Gradients, KeyValuePhase, Output, Pass, QueryPhase, Saved,
};
pub use device::{Device, DeviceId, DeviceInfo, Workload};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use gpu::{CodeObject, KernelInfo, code_objects};
pub use half::{bf16, f16};
pub use ndarray;
pub use stream::Stream;
pub use tensor::Tensor;
pub use view::{TensorView, TensorViewMut};
