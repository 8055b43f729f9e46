//! The options that are not tensors.

use flash_attn_hip::{Alignment, Dropout};

use super::Input;
use crate::Attention;

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    causal: bool,
    window: [Option<usize>; 2],
    alignment: Alignment,
    scale: Option<f32>,
    softcap: Option<f32>,
    dropout: Option<(f32, u64)>,
    is_batch_invariant: bool,
    pub block_size: usize,
    pub latent_value_dim: Option<usize>,
    /// `None` unless the keys and values are in a cache.
    pub cache: Option<CacheSettings>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CacheSettings {
    pub length: Option<usize>,
    pub is_interleaved: bool,
}

impl Attention {
    /// Hides the keys after each query's place on the diagonal: by default, query `i` sees the keys
    /// up to `i + keys - queries`. A query that sees no key has a zero output and gradient.
    pub fn causal(mut self, causal: bool) -> Self {
        self.call.settings.causal = causal;
        self
    }

    /// Lets a query see only `left` keys before its place on the diagonal, the key there, and
    /// `right` keys after it. `None` sets no limit.
    pub fn window(mut self, left: Option<usize>, right: Option<usize>) -> Self {
        self.call.settings.window = [left, right];
        self
    }

    /// Moves the diagonal.
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.call.settings.alignment = alignment;
        self
    }

    /// Replaces the default scale, `1 / sqrt(dim)`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.call.settings.scale = Some(scale);
        self
    }

    /// Turns each `x = scale · q·k` into `cap · tanh(x / cap)`, before anything is added to it.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.call.settings.softcap = Some(cap);
        self
    }

    /// Drops weights after softmax. Use another seed for each layer and step.
    pub fn dropout(mut self, probability: f32, seed: u64) -> Self {
        self.call.settings.dropout = Some((probability, seed));
        self
    }

    /// Gives each sequence the same bits in any batch, with or without gradients. Few queries are
    /// then slower.
    pub fn batch_invariant(mut self, is_invariant: bool) -> Self {
        self.call.settings.is_batch_invariant = is_invariant;
        self
    }

    /// Says that every sequence has filled `length` slots of its cache before this call. Unlike
    /// [`cache_lengths`](Self::cache_lengths), that needs no tensor, and is checked on any device.
    pub fn common_length(mut self, length: usize) -> Self {
        self.call.tensors.remove(&Input::CacheLengths);
        self.cache_settings().length = Some(length);
        self
    }

    /// Any option of a cache says that there is one.
    pub(crate) fn cache_settings(&mut self) -> &mut CacheSettings {
        self.call.settings.cache.get_or_insert_default()
    }
}

impl Settings {
    pub fn apply(self, plain: flash_attn_hip::Attention<'_>) -> flash_attn_hip::Attention<'_> {
        let [left, right] = self.window;
        let mut attention = plain.causal(self.causal).window(left, right).alignment(self.alignment);
        if let Some(scale) = self.scale {
            attention = attention.scale(scale);
        }
        if let Some(cap) = self.softcap {
            attention = attention.softcap(cap);
        }
        if let Some((probability, seed)) = self.dropout {
            attention = attention.dropout(Dropout::new(probability, seed));
        }
        attention.batch_invariant(self.is_batch_invariant)
    }
}
