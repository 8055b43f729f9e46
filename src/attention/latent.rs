//! Latent attention (MLA), whose cache holds the values inside the keys, and its lists of slots.

use super::checker::{Checker, Expected};
use super::options::Options;
use super::{Attention, CacheLayout};
use crate::problem::{Band, Latent, Strided, scaled_fp8};
use crate::{DType, Error, Result, TensorView};

impl<'a> Attention<'a> {
    /// Attends over a cache of keys whose first `value_dim` entries are also the values, as in
    /// DeepSeek's multi-head latent attention (MLA). There is only the forward pass.
    ///
    /// `cache` is `(batch or pages, slots, kv_heads, dim)` in the dtype of `q`, where `dim` is up to
    /// 576 and `value_dim` up to 512. Every sequence fills its entry, unless [`cached`](Self::cached)
    /// gives another layout. The cache is only read, so write each new token into it first.
    ///
    /// Beside a `q` in bf16 at those two sizes, the cache may be in FlashMLA's fp8 layout: a `dim` of
    /// 656 elements of [`U8`](DType::U8) or [`F8E4M3`](DType::F8E4M3). They are 512 values in e4m3,
    /// an fp32 scale for each 128 of those, and the other 64 entries in bf16.
    ///
    /// ```
    /// use flash_attn_hip::ndarray::array;
    /// use flash_attn_hip::{Attention, CacheLayout, DType, Device, Stream, Tensor};
    ///
    /// let stream = Stream::new(&Device::cpu())?;
    /// let q = Tensor::zeros(&stream, DType::BF16, &[2, 1, 128, 576])?;
    /// let cache = Tensor::zeros(&stream, DType::U8, &[10, 64, 1, 656])?;
    /// let top_k = Tensor::from_array(&stream, &array![[5, 639, 70], [128, -1, -1]])?;
    ///
    /// let step = Attention::latent(&q, &cache, 512).cached(CacheLayout::new().indices(&top_k));
    /// assert_eq!(step.forward(&stream)?.out.shape(), [2, 1, 128, 512]);
    /// # Ok::<(), flash_attn_hip::Error>(())
    /// ```
    pub fn latent(
        q: impl Into<TensorView<'a>>,
        cache: impl Into<TensorView<'a>>,
        value_dim: usize,
    ) -> Self {
        let cache = cache.into();
        let mut attention = Self::new(q, cache.clone(), cache).cached(CacheLayout::new());
        attention.options.latent_value_dim = Some(value_dim);
        attention
    }
}

/// Gives the keys and the values of a latent cache, and how they are stored.
pub(super) fn check_cache<'c>(
    checker: &mut Checker<'c>,
    cache: &'c TensorView,
) -> Result<([Strided<'c>; 2], Latent)> {
    let ([.., kv_heads, head_dim], [.., value_dim]) = (checker.key_shape, checker.out_shape);
    let (pages, page_size) = (cache.shape()[0], cache.shape()[1]);
    let expected = |dim| Expected::Cache([pages, page_size, kv_heads, dim], cache.dtype);
    if cache.dtype == checker.dtype {
        let k = checker.read("k_cache", cache, expected(head_dim))?;
        let mut v = k;
        v.shape[3] = value_dim;
        return Ok(([k, v], Latent::Plain));
    }
    let mut bytes = checker.read("k_cache", cache, expected(scaled_fp8::BYTES))?;
    if bytes.strides[3] != 1 && !bytes.shape.contains(&0) {
        let reason = format!("the bytes of a token lie {} apart", bytes.strides[3]);
        return Err(Error::invalid("k_cache", reason, "make its last axis contiguous"));
    }
    bytes.dtype = DType::U8;
    Ok(([bytes; 2], Latent::ScaledFp8))
}

impl Options<'_> {
    /// Refuses what has no meaning for a latent cache or for a list of slots, and lists elsewhere.
    pub(super) fn check_latent(&self, appends: bool) -> Result<()> {
        let Some(layout) = &self.cache else { return Ok(()) };
        if self.latent_value_dim.is_none() {
            let fix = "use `Attention::latent`, or gather the keys and values yourself";
            let refuse = |_| Err(Error::invalid("indices", "the cache is not latent", fix));
            return layout.indices.as_ref().map_or(Ok(()), refuse);
        }
        if appends {
            let fix = "write the new tokens into it yourself, and run the forward pass";
            return Err(Error::invalid("k_cache", "a latent cache is only read", fix));
        }
        if let Some(name) = self.descales.first_name() {
            let fix = "leave it out; a latent cache in fp8 holds its own scales";
            return Err(Error::invalid(name, "the cache is latent", fix));
        }
        let positional = [
            ("causal", self.causal),
            ("window", self.window.iter().flatten().any(|&keys| keys < Band::UNLIMITED)),
            ("alibi_slopes", self.alibi_slopes.is_some()),
            ("left_padding", layout.left_padding.is_some()),
            ("block_table", layout.block_table.is_some()),
            ("batch_indices", layout.batch_indices.is_some()),
        ];
        match positional.into_iter().find(|&(_, is_set)| is_set && layout.indices.is_some()) {
            Some((name, _)) => {
                let reason = "there are also `indices`, whose slots have no positions";
                Err(Error::invalid(name, reason, "leave it out, and list only the visible slots"))
            }
            None => Ok(()),
        }
    }
}
