//! The question that [`Device::supports`](crate::Device::supports) answers.

use crate::gpu::table::{MAX_HEAD_DIM, MAX_LATENT_DIM, bucket_holds};
use crate::problem::scaled_fp8;
use crate::{DType, DeviceId, Error, Result};

/// A kind of attention call, for [`Device::supports`](crate::Device::supports).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Workload {
    pub(crate) dtype: DType,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) cache: Option<DType>,
    pub(crate) is_latent: bool,
    pub(crate) is_block_sparse: bool,
}

impl Workload {
    /// Both passes, with inputs of `dtype` and this head dim. A device that runs them does so with
    /// every option of [`Attention`](crate::Attention).
    ///
    /// In fp8 it is the forward pass alone, without softcap, ALiBi, bias, mask, dropout or
    /// block lists.
    pub fn new(dtype: DType, head_dim: usize) -> Self {
        Self {
            dtype,
            head_dim,
            value_dim: head_dim,
            cache: None,
            is_latent: false,
            is_block_sparse: false,
        }
    }

    /// With another head dim for `v`.
    pub fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// The forward pass over a [cache](crate::CacheLayout) that holds this dtype.
    pub fn cached(self, dtype: DType) -> Self {
        Self { cache: Some(dtype), is_latent: false, ..self }
    }

    /// The forward pass over a [latent](crate::Attention::latent) cache of this dtype, whole or by
    /// [lists of slots](crate::CacheLayout::indices).
    pub fn latent(self, dtype: DType) -> Self {
        Self { cache: Some(dtype), is_latent: true, ..self }
    }

    /// With [block lists](crate::Attention::block_lists).
    pub fn block_sparse(self) -> Self {
        Self { is_block_sparse: true, ..self }
    }

    /// Whether the GPU kernels of this bucket can run it.
    pub(crate) fn fits(self, bucket: usize) -> bool {
        bucket_holds(bucket, self.head_dim, self.value_dim)
    }

    /// What is wrong with its head dims on every device. `device` is the one that was asked.
    pub(super) fn check_dims(self, device: DeviceId) -> Result<()> {
        let Self { head_dim, value_dim, is_latent, .. } = self;
        let refuse = |name, dim, limit: usize, instead| {
            let instead = if dim > limit { instead } else { "" };
            let fix = format!("use a head dim from 1 to {limit}{instead}");
            Err(Error::unsupported(device, format!("{name} is {dim}"), fix))
        };
        let limit = if is_latent { MAX_LATENT_DIM } else { MAX_HEAD_DIM };
        if !(1..=limit).contains(&head_dim) {
            let instead = match head_dim {
                ..=MAX_LATENT_DIM => ", unfused attention, or for MLA a latent cache",
                _ => ", or unfused attention",
            };
            return refuse("the head dim", head_dim, limit, instead);
        }
        if is_latent && value_dim > head_dim {
            let reason = format!("it is {value_dim}, and the keys have {head_dim} entries");
            return Err(Error::invalid("value_dim", reason, "keep the values within the keys"));
        }
        if !(1..=MAX_HEAD_DIM).contains(&value_dim) {
            let instead = ", or make a call for each part of the columns of v";
            return refuse("the head dim of v", value_dim, MAX_HEAD_DIM, instead);
        }
        Ok(())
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
            Some(_) if self.is_block_sparse => {
                let fix = "leave it out, or pass the keys and values without a cache";
                Err(Error::invalid("block_lists", "it does not work with a cache", fix))
            }
            None if self.is_block_sparse && !is_float => {
                let fix = "leave it out, or use fp16, bf16 or fp32";
                Err(Error::invalid("block_lists", "it does not work with fp8 inputs", fix))
            }
            Some(_) if !is_float => {
                let fix = "convert it to fp16, bf16 or fp32; the cache can stay in fp8";
                Err(Error::invalid("q", format!("it is {dtype}, beside a cache"), fix))
            }
            Some(cache) if cache != dtype && self.is_latent => self.check_scaled_fp8(cache),
            Some(cache) if cache != dtype && !cache.is_fp8() => {
                let reason = format!("it is {cache}, beside a q of {dtype}");
                Err(Error::invalid("k_cache", reason, format!("make it {dtype} or fp8")))
            }
            _ => Ok(()),
        }
    }

    fn check_scaled_fp8(self, cache: DType) -> Result<()> {
        let Self { dtype, head_dim, value_dim, .. } = self;
        let (keys, values) = (scaled_fp8::HEAD_DIM, scaled_fp8::VALUE_DIM);
        let is_bytes = matches!(cache, DType::U8 | DType::F8E4M3);
        if is_bytes && (dtype, head_dim, value_dim) == (DType::BF16, keys, values) {
            return Ok(());
        }
        let reason = format!(
            "it is {cache}, beside a q of {dtype} and head dims {head_dim} and {value_dim}"
        );
        let fix = format!(
            "make it {dtype}; FlashMLA's layout in fp8_e4m3 needs bf16 and head dims {keys} and {values}"
        );
        Err(Error::invalid("k_cache", reason, fix))
    }
}
