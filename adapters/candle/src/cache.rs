//! Attention over a cache of keys and values.

use candle_core::{Result, Tensor};

use crate::Attention;
use crate::shared::Input;

/// A cache is two tensors, `(batch, slots, kv_heads, dim)`, in the dtype of `q` or in F8E4M3.
/// [`flash_attn_hip::CacheLayout`] has the details of each option.
///
/// With [`append`](Self::append), `k` and `v` are the new tokens. With any of these options but the
/// rotary ones, and [`forward`](Self::forward), they are the cache, which is then only read. Going back through
/// either is an error.
impl Attention {
    /// Attends over a latent (MLA) cache, whose keys' first `value_dim` entries are also the values.
    /// It is only read. See [`flash_attn_hip::Attention::latent`].
    pub fn latent(q: &Tensor, cache: &Tensor, value_dim: usize) -> Self {
        let mut attention = Self::new(q, cache, cache);
        attention.call.settings.latent_value_dim = Some(value_dim);
        attention.cache_settings();
        attention
    }

    /// The slots that each sequence has filled before this call: `(sequences,)`.
    pub fn cache_lengths(self, lengths: &Tensor) -> Self {
        self.with_cache(Input::CacheLengths, lengths)
    }

    /// The unused slots before each sequence's first token: `(sequences,)`.
    pub fn left_padding(self, slots: &Tensor) -> Self {
        self.with_cache(Input::LeftPadding, slots)
    }

    /// Each sequence's entry of the cache: `(sequences,)`.
    pub fn batch_indices(self, indices: &Tensor) -> Self {
        self.with_cache(Input::BatchIndices, indices)
    }

    /// Says that the cache is `(pages, page_size, kv_heads, dim)`, where the page size is a multiple
    /// of 16. Slot `j` of sequence `s` is in page `table[s, j / page_size]`.
    pub fn block_table(self, table: &Tensor) -> Self {
        self.with_cache(Input::BlockTable, table)
    }

    /// The slots of a [latent](Self::latent) cache that each sequence attends to: `(sequences, k)`,
    /// with -1 for none.
    pub fn top_k(self, indices: &Tensor) -> Self {
        self.with_cache(Input::TopK, indices)
    }

    /// Rotates the new keys and the queries by their slots, as `candle_nn::rotary_emb::rope` does.
    /// `cos` and `sin` are `(positions, pairs)`, and turn the first `2 · pairs` elements of a head.
    pub fn rotary(mut self, cos: &Tensor, sin: &Tensor) -> Self {
        self.cache_settings().is_interleaved = false;
        self.with(Input::Cos, cos).with(Input::Sin, sin)
    }

    /// As [`rotary`](Self::rotary), but with neighbours as pairs, as in `rope_i`.
    pub fn rotary_interleaved(self, cos: &Tensor, sin: &Tensor) -> Self {
        let mut attention = self.rotary(cos, sin);
        attention.cache_settings().is_interleaved = true;
        attention
    }

    /// What a stored 1 stands for in the keys and the values of a cache in F8E4M3. Each is F32:
    /// `(1,)`, `(kv_heads,)` or `(sequences, kv_heads)`.
    pub fn cache_descales(self, of_keys: &Tensor, of_values: &Tensor) -> Self {
        self.with_cache(Input::KeyDescale, of_keys).with(Input::ValueDescale, of_values)
    }

    /// Writes `k` and `v` into the caches, after each sequence's length, and attends over them.
    ///
    /// As with `Tensor::slice_set`, every clone and view of a cache sees the new tokens. Neither cache
    /// may share its storage with another tensor of the call.
    pub fn append(self, k_cache: &Tensor, v_cache: &Tensor) -> Result<Tensor> {
        self.with_cache(Input::KeyCache, k_cache).with(Input::ValueCache, v_cache).forward()
    }

    fn with_cache(mut self, input: Input, tensor: &Tensor) -> Self {
        self.cache_settings();
        self.with(input, tensor)
    }
}
