//! Exact flash attention, forward and backward, for AMD and NVIDIA GPUs and for CPUs.
//!
//! Tensors are `(batch, seq, heads, dim)`, in fp16, bf16 or fp32. Memory is
//! linear in the sequence length, and the same call on the same device gives the same bits.
//!
//! # Both passes
//!
//! Open a [`Device`], make a [`Stream`] on it, and describe the call with [`Attention`].
//!
//! ```
//! use flash_attn_hip::{Attention, Device, Stream, Tensor, bf16, ndarray::Array4};
//!
//! let stream = Stream::new(&Device::best()?)?;
//! let ones = |heads| Tensor::from_array(&stream, &Array4::from_elem((1, 16, heads, 64), bf16::ONE));
//! // Four query heads share each key head.
//! let (q, k, v, dout) = (ones(8)?, ones(2)?, ones(2)?, ones(8)?);
//!
//! let attention = Attention::new(&q, &k, &v).causal(true);
//! let output = attention.forward(&stream)?;
//! let gradients = attention.backward(&stream, &output, &dout)?;
//!
//! assert!(output.out.to_array::<bf16>(&stream)?.iter().all(|&x| x == bf16::ONE));
//! assert_eq!(gradients.dk.shape(), k.shape());
//! # Ok::<(), flash_attn_hip::Error>(())
//! ```
//!
//! Windows, packed sequences, biases, dropout and the rest are further methods of [`Attention`].
//! [`CacheLayout`] shows how to decode with a cache of keys and values.
//!
//! # Your own arrays
//!
//! On the CPU, `ndarray` views with any strides are read and written in place. [`Attention::run`]
//! takes a [`Pass`] that names where the results go.
//!
//! ```
//! use flash_attn_hip::ndarray::{Array3, Array4};
//! use flash_attn_hip::{Attention, Device, Forward, Stream};
//!
//! let stream = Stream::new(&Device::cpu())?;
//! let heads_first = Array4::<f32>::zeros((1, 4, 100, 32));
//! let x = heads_first.view().permuted_axes([0, 2, 1, 3]);
//! let (mut out, mut lse) = (Array4::<f32>::zeros(x.dim()), Array3::<f32>::zeros((1, 4, 100)));
//!
//! Attention::new(x, x, x).run(&stream, Forward::new(&mut out).lse(&mut lse))?;
//! assert!((lse[[0, 0, 0]] - 100f32.ln()).abs() < 1e-5);
//! # Ok::<(), flash_attn_hip::Error>(())
//! ```
//!
//! # Asking first
//!
//! [`Device::supports`] returns the error that the call would. Nothing falls back to the CPU.
//!
//! ```
//! use flash_attn_hip::{DType, Device, Workload};
//!
//! let refusal = Device::cpu().supports(Workload::new(DType::BF16, 1024)).unwrap_err();
//! assert!(refusal.to_string().contains("use a head dim from 1 to 512"));
//! ```
//!
//! # Inside a framework
//!
//! [`Stream::from_raw`], [`TensorView::from_raw`] and [`TensorViewMut::from_raw`] wrap a
//! framework's stream and device pointers. With a workspace of [`Attention::workspace_size`] bytes,
//! [`Attention::run_with_workspace`] then only queues kernels: it neither allocates nor waits.
//! The example `raw_pointers` does that for both passes.
//!
//! # Parts of a sequence
//!
//! To split the keys over calls or devices, ask for fp32 results, [`merge`] them by their
//! [`Forward::state`], and run the backward pass as [`QueryPhase`] and [`KeyValuePhase`].
//! [`QueryPhase::partial_keys`] has an example.
//!
//! # Stability
//!
//! What these pages show is stable. Hidden items, the wording of errors and the last bits of results
//! may change in any release. Types and traits of [`ndarray`], `half`, `bytemuck` and `rayon` appear
//! in the API, so their major versions are a part of this crate's.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
#[cfg(doctest)]
#[doc = include_str!("../docs/variants.md")]
struct Variants;
#[cfg(doctest)]
#[doc = include_str!("../docs/inference.md")]
struct Inference;
#[cfg(doctest)]
#[doc = include_str!("../docs/latent.md")]
struct Latent;
#[cfg(doctest)]
#[doc = include_str!("../docs/sparse.md")]
struct Sparse;

mod attention;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(any(feature = "cli", test))]
#[doc(hidden)]
pub mod conformance;
mod cpu;
mod device;
mod error;
mod gpu;
#[cfg_attr(
    any(not(feature = "cli"), feature = "link-hip"),
    allow(dead_code, reason = "parts serve only the command, or only the search for HIP")
)]
mod machine;
mod problem;
pub mod reference;
mod tensor;

pub use attention::{
    Alignment, Append, Attention, Backward, BlockLists, CacheLayout, Dropout, Forward, Gradients,
    KeyValuePhase, Output, Partial, Pass, QueryPhase, Rotary, Saved, merge,
};
pub use device::{Device, DeviceId, DeviceInfo, Stream, Threads, Workload};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use ndarray;
pub use problem::BackwardAlgorithm;
pub use tensor::{DType, Element, F8E4M3, F8E4M3Fnuz, Tensor, TensorView, TensorViewMut};

// For the Python module and the tests. They are not a part of the stable API.
#[doc(hidden)]
pub use {
    attention::Plan,
    device::SpareThreads,
    gpu::{CodeObject, KernelInfo, code_objects, table},
    machine::process::gomp_parallel,
    problem::{MAX_ROWS, MAX_SEQUENCE},
};
