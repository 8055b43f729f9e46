//! The options that `bench` can time: their flags, their tensors and their share of the work.

use std::num::NonZeroUsize;
use std::ops::Range;

use ndarray::{Array1, Array4, arr0};
use serde_json::{Value, json};

use super::sparse::SparseFlags;
use crate::cli::options::OptionFlags;
use crate::conformance::{Random, Shape, round, upload_broadcast};
use crate::reference::Reference;
use crate::{Attention, BlockLists, DType, Result, Stream, Tensor};

const SLOPE: f64 = 1.0 / 256.0;
const SINK: f64 = 1.0;

#[derive(clap::Args, Default, PartialEq)]
pub struct Variant {
    #[command(flatten)]
    pub flags: OptionFlags,

    /// Pack the tokens as N sequences, whose lengths are as 1 : 2 : ... : N
    #[arg(long, value_name = "N", conflicts_with = "batch")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub packed: Option<u32>,

    /// The head dim of v [default: that of q and k]
    #[arg(long, value_name = "N")]
    value_dim: Option<NonZeroUsize>,

    /// Add ALiBi
    #[arg(long)]
    pub alibi: bool,

    /// Add a bias of (queries, keys), which all heads share
    #[arg(long)]
    bias: bool,

    /// Also compute the gradient of the bias
    #[arg(long, requires = "bias")]
    pub bias_gradient: bool,

    /// Read a mask of (queries, keys), which hides nothing unless --sparse does
    #[arg(long)]
    mask: bool,

    /// Give each head a sink
    #[arg(long)]
    sinks: bool,

    #[command(flatten)]
    pub blocks: SparseFlags,
}

impl Variant {
    /// Whether there is no option but a causal mask.
    pub fn is_plain(&self) -> bool {
        let flags = OptionFlags { causal: self.flags.causal, ..OptionFlags::default() };
        *self == Self { flags, ..Self::default() }
    }

    pub fn can_decode(&self) -> bool {
        let is_dense = !self.bias && !self.mask && self.blocks.sparse.is_none();
        is_dense && self.packed.is_none() && self.flags.dropout.is_none()
    }

    pub fn has_lists(&self) -> bool {
        self.blocks.sparse.is_some() && !self.mask
    }

    pub fn value_dim(&self, head_dim: usize) -> usize {
        self.value_dim.map_or(head_dim, NonZeroUsize::get)
    }

    /// The queries and the keys of each sequence in one entry of the batch. The last is the longest.
    pub fn sequences(
        &self,
        shape: Shape,
    ) -> impl DoubleEndedIterator<Item = [Range<usize>; 2]> + use<> {
        let count = u128::from(self.packed.unwrap_or(1));
        let start = move |rows: usize, index: u128| {
            (rows as u128 * index * (index + 1) / (count * (count + 1))) as usize
        };
        (0..count).map(move |index| {
            [shape.queries, shape.keys].map(|rows| start(rows, index)..start(rows, index + 1))
        })
    }

    /// The scores that count as work: those that a query sees. By custom, a causal mask without a
    /// window leaves half of its diagonal.
    pub fn visible_scores(&self, shape: Shape) -> f64 {
        let OptionFlags { causal, window, top_left, .. } = self.flags;
        let [left, right] =
            window.unwrap_or_default().map(|keys| keys.map_or(f64::INFINITY, |n| n as f64));
        let right = match causal {
            true if left.is_infinite() => -0.5,
            true => 0.0,
            false => right,
        };
        let of_sequence = |[queries, keys]: [Range<usize>; 2]| -> f64 {
            let diagonal = if top_left { 0.0 } else { keys.len() as f64 - queries.len() as f64 };
            let in_block = |queries: Range<usize>, keys: Range<usize>| -> f64 {
                let [first, end] = [keys.start, keys.end].map(|key| key as f64);
                let seen = |place: f64| (place + 1.0 + right).min(end) - (place - left).max(first);
                queries.map(|query| seen(query as f64 + diagonal).max(0.0)).sum()
            };
            let Some(pattern) = self.blocks.pattern(shape) else {
                return in_block(0..queries.len(), 0..keys.len());
            };
            let of_row = |(queries, blocks): (Range<usize>, Vec<_>)| -> f64 {
                blocks.into_iter().map(|keys| in_block(queries.clone(), keys)).sum()
            };
            pattern.rows().map(of_row).sum()
        };
        self.sequences(shape).map(of_sequence).sum::<f64>()
            * shape.batch as f64
            * shape.heads as f64
    }

    /// Each option by its key in the JSON report. One that is not set is `null` or `false`.
    pub fn to_json(&self) -> [(&'static str, Value); 13] {
        let window =
            self.flags.window.map(|sides| sides.map(|keys| keys.map_or(json!(-1), Value::from)));
        // Through its digits, so that 0.1 does not show the error of fp32.
        let number = |x: Option<f32>| json!(x.and_then(|x| x.to_string().parse::<f64>().ok()));
        [
            ("causal", json!(self.flags.causal)),
            ("window", json!(window)),
            ("top_left", json!(self.flags.top_left)),
            ("packed", json!(self.packed)),
            ("softcap", number(self.flags.softcap)),
            ("dropout", number(self.flags.dropout)),
            ("alibi", json!(self.alibi)),
            ("bias", json!(self.bias)),
            ("bias_gradient", json!(self.bias_gradient)),
            ("mask", json!(self.mask)),
            ("sinks", json!(self.sinks)),
            ("sparse", json!(self.blocks.sparse)),
            ("block_size", json!(self.blocks.block_size())),
        ]
    }

    /// For the head of the table.
    pub fn describe(&self) -> String {
        let set = self.to_json().into_iter().filter_map(|(name, value)| match value {
            Value::Null | Value::Bool(false) => None,
            Value::Bool(true) => Some(name.replace('_', " ")),
            value => Some(format!("{} {value}", name.replace('_', " "))),
        });
        let value_dim = self.value_dim.map(|dim| format!("value dim {dim}"));
        let words: Vec<_> = set.chain(value_dim).collect();
        if words.is_empty() { "no mask".into() } else { words.join(", ") }
    }
}

/// A variant with its tensors on a device. They are the same for every head.
pub struct Staged<'a> {
    pub variant: &'a Variant,
    cu_seqlens: Option<[Tensor; 2]>,
    slopes: Option<Tensor>,
    pub bias: Option<Tensor>,
    mask: Option<Tensor>,
    /// The side of the blocks, the offsets and the indices.
    lists: Option<(usize, [Tensor; 2])>,
    pub sinks: Option<Tensor>,
    /// On the host: one row of the bias, which all repeat, and one head's slope and sink.
    bias_row: Array4<f64>,
    slope: Array1<f64>,
    sink: Array1<f64>,
}

impl<'a> Staged<'a> {
    pub fn new(variant: &'a Variant, stream: &Stream, shape: Shape, dtype: DType) -> Result<Self> {
        let starts = |side: usize| {
            let ends = variant.sequences(shape).map(|rows| rows[side].end as i32);
            Tensor::from_array(stream, &[0].into_iter().chain(ends).collect::<Vec<_>>())
        };
        let longest = |side: usize| variant.sequences(shape).map(|rows| rows[side].len()).max();
        let per_score = [1, 1, longest(0).unwrap_or(0), longest(1).unwrap_or(0)];
        let bias_row = Random::new(1).normals([1, 1, 1, per_score[3]]).mapv(|x| round(dtype, x));
        let bias = || upload_broadcast(stream, dtype, &bias_row, &per_score);
        let pattern = variant.blocks.pattern(shape);
        let mask = || match pattern {
            Some(pattern) => Tensor::from_array(stream, &pattern.mask(&(0..shape.queries))?),
            None => upload_broadcast(stream, DType::U8, &arr0(1.0), &per_score),
        };
        let lists = pattern
            .filter(|_| variant.has_lists())
            .map(|x| x.lists(stream).map(|lists| (x.block_size, lists)));
        let per_head = |x| upload_broadcast(stream, DType::F32, &arr0(x), &[shape.heads]);
        Ok(Self {
            variant,
            cu_seqlens: if variant.packed.is_some() {
                Some([starts(0)?, starts(1)?])
            } else {
                None
            },
            slopes: variant.alibi.then(|| per_head(SLOPE)).transpose()?,
            bias: variant.bias.then(bias).transpose()?,
            mask: variant.mask.then(mask).transpose()?,
            lists: lists.transpose()?,
            sinks: variant.sinks.then(|| per_head(SINK)).transpose()?,
            bias_row,
            slope: Array1::from_elem(1, SLOPE),
            sink: Array1::from_elem(1, SINK),
        })
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let optional = [&self.slopes, &self.bias, &self.mask, &self.sinks];
        let pairs = self.cu_seqlens.iter().chain(self.lists.iter().map(|(_, lists)| lists));
        optional.into_iter().flatten().chain(pairs.flatten())
    }

    pub fn apply<'s>(&'s self, attention: Attention<'s>) -> Attention<'s> {
        let mut attention = self.variant.flags.apply(attention);
        if let Some([queries, keys]) = &self.cu_seqlens {
            attention = attention.packed(queries, keys);
        }
        if let Some((block_size, [offsets, indices])) = &self.lists {
            attention = attention.block_lists(BlockLists::new(*block_size, offsets, indices));
        }
        let attention = self.slopes.iter().fold(attention, Attention::alibi);
        let attention = self.bias.iter().fold(attention, Attention::bias);
        let attention = self.mask.iter().fold(attention, Attention::mask);
        self.sinks.iter().fold(attention, Attention::sinks)
    }

    /// The same options, but for dropout and a sparse pattern, on one head of one sequence.
    pub fn apply_to_reference<'s>(&'s self, reference: Reference<'s>) -> Result<Reference<'s>> {
        let flags = &self.variant.flags;
        let [left, right] = flags.window.unwrap_or_default();
        let mut reference =
            reference.causal(flags.causal).window(left, right).alignment(flags.alignment());
        if let Some(cap) = flags.softcap {
            reference = reference.softcap(cap.into())?;
        }
        if self.variant.alibi {
            reference = reference.alibi(self.slope.view())?;
        }
        if self.variant.bias {
            reference = reference.bias(self.bias_row.view())?;
        }
        if self.variant.sinks {
            reference = reference.sinks(self.sink.view())?;
        }
        Ok(reference)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_visible_scores_count() {
        let count = |flags, packed, (queries, keys)| {
            Variant { flags, packed, ..Variant::default() }
                .visible_scores(Shape::new(queries, keys, 1))
        };
        let none = OptionFlags::default;
        let causal = || OptionFlags { causal: true, ..none() };
        assert_eq!(count(none(), None, (10, 100)), 1000.0);
        assert_eq!(count(causal(), None, (100, 100)), 5000.0);
        assert_eq!(count(causal(), None, (10, 100)), 950.0);
        assert_eq!(count(causal(), None, (100, 10)), 50.0);
        assert_eq!(count(OptionFlags { top_left: true, ..causal() }, None, (10, 100)), 50.0);

        let window = Some([Some(2), Some(1)]);
        assert_eq!(count(OptionFlags { window, ..none() }, None, (10, 10)), 40.0 - 3.0 - 1.0);
        assert_eq!(count(OptionFlags { window, ..causal() }, None, (10, 10)), 30.0 - 3.0);
        assert_eq!(count(none(), Some(3), (60, 6)), 10.0 + 20.0 * 2.0 + 30.0 * 3.0);
    }
}
