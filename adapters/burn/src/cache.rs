//! Attention over a cache of keys and values.

use std::mem;

use burn::backend::DispatchTensor;
use burn::tensor::{Device, Int, Tensor};

use crate::backend::{BurnPlace, Dispatched, beside, with_views};
use crate::graph::{constant, context_of, unwrap};
use crate::shared::{Call, Input};
use crate::{Attention, Error};

/// A cache is two tensors, `(batch, slots, kv_heads, dim)`, in the dtype of `q`.
/// [`flash_attn_hip::CacheLayout`] has the details of each option.
///
/// With [`append`](Self::append), `k` and `v` are the new tokens. With any of these options but the
/// rotary ones, and [`forward`](Self::forward), they are the cache, which is then only read. In both, a tensor that
/// requires a gradient is an error.
impl Attention {
    /// Attends over a latent (MLA) cache, whose keys' first `value_dim` entries are also the values.
    /// It is only read. See [`flash_attn_hip::Attention::latent`].
    pub fn latent(q: Tensor<4>, cache: Tensor<4>, value_dim: usize) -> Self {
        let mut attention = Self::new(q, cache.clone(), cache);
        attention.call.settings.latent_value_dim = Some(value_dim);
        attention.cache_settings();
        attention
    }

    /// The slots that each sequence has filled before this call: `(sequences,)`.
    pub fn cache_lengths(self, lengths: Tensor<1, Int>) -> Self {
        self.with_cache(Input::CacheLengths, lengths.into_dispatch())
    }

    /// The unused slots before each sequence's first token: `(sequences,)`.
    pub fn left_padding(self, slots: Tensor<1, Int>) -> Self {
        self.with_cache(Input::LeftPadding, slots.into_dispatch())
    }

    /// Each sequence's entry of the cache: `(sequences,)`.
    pub fn batch_indices(self, indices: Tensor<1, Int>) -> Self {
        self.with_cache(Input::BatchIndices, indices.into_dispatch())
    }

    /// Says that the cache is `(pages, page_size, kv_heads, dim)`, where the page size is a multiple
    /// of 16. Slot `j` of sequence `s` is in page `table[s, j / page_size]`.
    pub fn block_table(self, table: Tensor<2, Int>) -> Self {
        self.with_cache(Input::BlockTable, table.into_dispatch())
    }

    /// The slots of a [latent](Self::latent) cache that each sequence attends to: `(sequences, k)`,
    /// with -1 for none.
    pub fn top_k(self, indices: Tensor<2, Int>) -> Self {
        self.with_cache(Input::TopK, indices.into_dispatch())
    }

    /// Rotates the new keys and the queries by their slots. `cos` and `sin` are `(positions, pairs)`,
    /// and pair `n` of a head is its elements `n` and `n + pairs`, as in Hugging Face's Llama.
    pub fn rotary(mut self, cos: Tensor<2>, sin: Tensor<2>) -> Self {
        self.cache_settings().is_interleaved = false;
        self.with(Input::Cos, cos.into_dispatch()).with(Input::Sin, sin.into_dispatch())
    }

    /// As [`rotary`](Self::rotary), but with neighbours as pairs, as in burn's `RotaryEncoding`.
    pub fn rotary_interleaved(self, cos: Tensor<2>, sin: Tensor<2>) -> Self {
        let mut attention = self.rotary(cos, sin);
        attention.cache_settings().is_interleaved = true;
        attention
    }

    /// Writes `k` and `v` into the caches, after each sequence's length, and attends over them.
    ///
    /// As everywhere in burn, a cache is written in place only if no clone or view of it is alive.
    /// Otherwise all of it is copied first, and the clone keeps its values.
    pub fn append(
        mut self,
        k_cache: &mut Tensor<4>,
        v_cache: &mut Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        self.cache_settings();
        on_backend!(self.call, append(&self.call, [k_cache, v_cache])).map(Tensor::from_dispatch)
    }

    fn with_cache(mut self, input: Input, tensor: DispatchTensor) -> Self {
        self.cache_settings();
        self.with(input, tensor)
    }
}

const CACHES: [Input; 2] = [Input::KeyCache, Input::ValueCache];

fn append<B: Dispatched>(
    call: &Call<DispatchTensor>,
    mut caches: [&mut Tensor<4>; 2],
) -> Result<DispatchTensor, Error> {
    let (plain, q) = (unwrap::<B>(call)?, &call.tensors[&Input::Query].kind);
    let mut taken = Vec::new();
    for (input, cache) in CACHES.into_iter().zip(&caches) {
        let DispatchTensor { kind, autodiff } = Tensor::clone(cache).into_dispatch();
        if B::node(&kind).is_some_and(|node| node.is_tracked()) {
            return Err(Error::gradient_with_cache(input));
        }
        let cache = beside::<B>(q, input, &kind)?;
        // Whatever could fail does so now, while the caller still has both caches.
        B::resolve(cache.clone())?;
        taken.push((cache, autodiff));
    }
    // Until they are put back, the caller's tensors must not count as clones.
    for cache in &mut caches {
        drop(mem::replace(*cache, Tensor::empty([0; 4], &Device::flex())));
    }
    let resolved = taken.into_iter().map(|(cache, context)| Ok((B::resolve(cache)?, context)));
    let mut taken = resolved.collect::<Result<Vec<_>, Error>>()?;
    let results = with_views::<B, _>(&plain, |place, views| {
        let mut to_write = CACHES
            .into_iter()
            .zip(&mut taken)
            .map(|(input, (cache, _))| place.view_to_update(input, cache));
        let both = to_write.next().transpose()?.zip(to_write.next().transpose()?);
        views.forward(place, both.map(Into::into), false)
    });
    for (cache, (buffer, context)) in caches.into_iter().zip(taken) {
        *cache = Tensor::from_dispatch(constant::<B>(buffer, context));
    }
    Ok(constant::<B>(results?.out, context_of(call)))
}
