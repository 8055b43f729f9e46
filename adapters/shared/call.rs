//! One call: its tensors by role, and the library's description of it.

use std::collections::BTreeMap;

use flash_attn_hip::{Attention, BlockLists, CacheLayout, Rotary, TensorView};

use super::settings::Settings;
use super::{Error, Input};

/// `T` is first the framework's tensor, and at last a view of its memory.
#[derive(Clone, Debug)]
pub struct Call<T> {
    pub tensors: BTreeMap<Input, T>,
    pub settings: Settings,
}

impl<T> Call<T> {
    pub fn new(q: T, k: T, v: T) -> Self {
        let tensors = [(Input::Query, q), (Input::Key, k), (Input::Value, v)].into();
        Self { tensors, settings: Settings::default() }
    }

    pub fn try_map<'a, U, E>(
        &'a self,
        convert: impl Fn(Input, &'a T) -> Result<U, E>,
    ) -> Result<Call<U>, E> {
        let tensors = self.tensors.iter().map(|(&input, x)| Ok((input, convert(input, x)?)));
        Ok(Call { tensors: tensors.collect::<Result<_, E>>()?, settings: self.settings })
    }
}

impl<'a> Call<TensorView<'a>> {
    pub(super) fn attention(&self) -> Result<Attention<'a>, Error> {
        let [q, k, v] = [Input::Query, Input::Key, Input::Value].map(|x| &self.tensors[&x]);
        let mut attention = self.settings.apply(match self.settings.latent_value_dim {
            Some(value_dim) => Attention::latent(q, k, value_dim),
            None => Attention::new(q, k, v),
        });
        for (input, x) in &self.tensors {
            attention = match input {
                Input::Bias => attention.bias(x),
                Input::Sinks => attention.sinks(x),
                Input::Visible => attention.mask(x),
                Input::AlibiSlopes => attention.alibi(x),
                Input::QueryStarts => attention.packed(x, &self.tensors[&Input::KeyStarts]),
                Input::UsedQueries => attention.used_queries(x),
                Input::UsedKeys => attention.used_keys(x),
                Input::KeyDescale => attention.k_descale(x),
                Input::ValueDescale => attention.v_descale(x),
                _ => attention,
            };
        }
        let attention = self.block_lists()?.into_iter().fold(attention, Attention::block_lists);
        Ok(self.cache_layout().into_iter().fold(attention, Attention::cached))
    }

    fn block_lists(&self) -> Result<Option<BlockLists<'a>>, Error> {
        let lists = self.pair(Input::BlockOffsets, Input::BlockIndices);
        let lists = lists.map(|(x, y)| BlockLists::new(self.settings.block_size, x, y));
        match (lists, self.pair(Input::MaskIndices, Input::BitMasks)) {
            (Some(lists), Some((indices, masks))) => Ok(Some(lists.partial(indices, masks))),
            (None, Some(_)) => {
                let reason = "there are no lists of blocks".into();
                Err(Error::tensor(Input::BitMasks, reason, "also call `block_lists`"))
            }
            (lists, None) => Ok(lists),
        }
    }

    fn cache_layout(&self) -> Option<CacheLayout<'a>> {
        let cache = self.settings.cache?;
        let mut layout =
            cache.length.into_iter().fold(CacheLayout::new(), CacheLayout::common_length);
        for (input, x) in &self.tensors {
            layout = match input {
                Input::CacheLengths => layout.lengths(x),
                Input::LeftPadding => layout.left_padding(x),
                Input::BatchIndices => layout.batch_indices(x),
                Input::BlockTable => layout.block_table(x),
                Input::TopK => layout.indices(x),
                _ => layout,
            };
        }
        let rotary = if cache.is_interleaved { Rotary::interleaved } else { Rotary::halves };
        let rotary = self.pair(Input::Cos, Input::Sin).map(|(cos, sin)| rotary(cos, sin));
        Some(rotary.into_iter().fold(layout, CacheLayout::rotary))
    }

    fn pair(&self, first: Input, second: Input) -> Option<(&TensorView<'a>, &TensorView<'a>)> {
        self.tensors.get(&first).zip(self.tensors.get(&second))
    }
}
