//! The question that [`Device::supports`](crate::Device::supports) answers.

use crate::{DType, Error, Result};

/// A kind of attention call, for [`Device::supports`](crate::Device::supports).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Workload {
    pub(crate) dtype: DType,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) cache: Option<DType>,
}

impl Workload {
    /// Both passes, with inputs of `dtype` and this head dim. A device that runs them does so with
    /// every option of [`Attention`](crate::Attention).
    ///
    /// In fp8 it is the forward pass alone, without softcap, ALiBi, bias, mask or dropout.
    pub fn new(dtype: DType, head_dim: usize) -> Self {
        Self { dtype, head_dim, value_dim: head_dim, cache: None }
    }

    /// With another head dim for `v`.
    pub fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// The forward pass over a [cache](crate::CacheLayout) that holds this dtype.
    pub fn cached(self, dtype: DType) -> Self {
        Self { cache: Some(dtype), ..self }
    }

    /// What is wrong with its dtypes on every device.
    pub(super) fn check_dtypes(self) -> Result<()> {
        let dtype = self.dtype;
        let is_float = matches!(dtype, DType::F16 | DType::BF16 | DType::F32);
        match self.cache {
            _ if !is_float && !dtype.is_fp8() => {
                let reason = format!("attention is not defined on {dtype}");
                Err(Error::invalid("q", reason, "convert q, k and v to fp16, bf16 or fp32"))
            }
            Some(_) if !is_float => {
                let fix = "convert it to fp16, bf16 or fp32; the cache can stay in fp8";
                Err(Error::invalid("q", format!("it is {dtype}, beside a cache"), fix))
            }
            Some(cache) if cache != dtype && !cache.is_fp8() => {
                let reason = format!("it is {cache}, beside a q of {dtype}");
                Err(Error::invalid("k_cache", reason, format!("make it {dtype} or fp8")))
            }
            _ => Ok(()),
        }
    }
}
