//! The options of [`Attention`], and the checks of their values.

use std::ops::RangeInclusive;

use super::checker::{Checker, Expected};
use super::descales::Descales;
use super::sequences::Sequences;
use super::{Attention, BlockLists, CacheLayout, Dropout};
use crate::problem::{self, Band, Logits, Scale};
use crate::{BackwardAlgorithm, Error, Result, TensorView};

/// Scales outside these magnitudes would lose bits or overflow on their way to `exp2`.
const SCALE_MAGNITUDES: RangeInclusive<f32> = 1e-30..=1e30;
/// Keeps the quotient of any scale and any softcap a normal number.
const SOFTCAPS: RangeInclusive<f32> = 1e-6..=1e6;

/// Where the diagonal lies when queries and keys differ in number. Causal masks, windows and ALiBi
/// all measure from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Alignment {
    /// The last query lies on the last key, as in `flash_attn` and with a cache of keys.
    #[default]
    BottomRight,
    /// The first query lies on the first key, as with PyTorch's `is_causal`.
    TopLeft,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Options<'a> {
    pub causal: bool,
    pub window: [Option<usize>; 2],
    alignment: Alignment,
    scale: Option<f32>,
    softcap: Option<f32>,
    pub alibi_slopes: Option<TensorView<'a>>,
    pub bias: Option<TensorView<'a>>,
    pub bias_is_learned: bool,
    mask: Option<TensorView<'a>>,
    /// Boxed, since every option moves all the others.
    pub block_lists: Option<Box<BlockLists<'a>>>,
    pub sinks: Option<TensorView<'a>>,
    dropout: Option<Dropout<'a>>,
    pub sequences: Sequences<'a>,
    pub descales: Descales<'a>,
    pub cache: Option<CacheLayout<'a>>,
    /// If the cache is latent.
    pub latent_value_dim: Option<usize>,
    pub algorithm: BackwardAlgorithm,
    pub is_batch_invariant: bool,
    pub workspace_limit: Option<usize>,
    pub splits: Option<usize>,
}

impl<'a> Attention<'a> {
    /// Hides the keys after each query's place on the diagonal: by default, query `i` sees the keys
    /// up to `i + keys - queries`. A query that sees no key has a zero output and gradient.
    #[inline]
    pub fn causal(mut self, causal: bool) -> Self {
        self.options.causal = causal;
        self
    }

    /// Lets a query see only `left` keys before its place on the diagonal, the key there, and
    /// `right` keys after it. `None` sets no limit, and a causal mask applies as well.
    #[inline]
    pub fn window(mut self, left: Option<usize>, right: Option<usize>) -> Self {
        self.options.window = [left, right];
        self
    }

    /// Moves the diagonal.
    #[inline]
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.options.alignment = alignment;
        self
    }

    /// Replaces the default scale. It may be zero or negative.
    #[inline]
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Turns each `x = scale · q·k` into `cap · tanh(x / cap)`, before anything is added to it.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.options.softcap = Some(cap);
        self
    }

    /// Adds `-slope` times each key's distance from the diagonal. The slopes are fp32, `(heads,)`
    /// or `(sequences, heads)`.
    pub fn alibi(mut self, slopes: impl Into<TensorView<'a>>) -> Self {
        self.options.alibi_slopes = Some(slopes.into());
        self
    }

    /// Adds a bias to the scaled scores. It has the dtype of `q` or fp32, and the shape
    /// `(sequences, heads, queries, keys)`, where an axis of 1 is broadcast. -inf hides a key.
    pub fn bias(mut self, bias: impl Into<TensorView<'a>>) -> Self {
        (self.options.bias, self.options.bias_is_learned) = (Some(bias.into()), false);
        self
    }

    /// As [`bias`](Self::bias), and [`backward`](Self::backward) also returns its gradient.
    /// [`run`](Self::run) writes the gradient of either where the pass names a tensor for it.
    pub fn learned_bias(mut self, bias: impl Into<TensorView<'a>>) -> Self {
        (self.options.bias, self.options.bias_is_learned) = (Some(bias.into()), true);
        self
    }

    /// Hides the keys where `mask` is 0. It holds bytes, and is shaped like a [`bias`](Self::bias).
    /// The CPU skips the tiles that it hides, as it does those where a bias is -inf.
    pub fn mask(mut self, mask: impl Into<TensorView<'a>>) -> Self {
        self.options.mask = Some(mask.into());
        self
    }

    /// Gives every row one more logit, which takes its share of softmax but has no value. The sinks
    /// are fp32, `(heads,)`, and are neither scaled nor capped.
    pub fn sinks(mut self, sinks: impl Into<TensorView<'a>>) -> Self {
        self.options.sinks = Some(sinks.into());
        self
    }

    /// Drops weights after softmax. Give both passes the same dropout.
    pub fn dropout(mut self, dropout: Dropout<'a>) -> Self {
        self.options.dropout = Some(dropout);
        self
    }

    /// Gives each sequence the same bits in both passes, whether it is alone, packed, or padded
    /// past its used lengths, and whatever else the batch holds.
    ///
    /// Otherwise the plan picks kernels and splits sums by the size of the whole call, which is
    /// faster and can change the last bits. Dropout, and gradients that sum over sequences, depend
    /// on the batch either way.
    #[inline]
    pub fn batch_invariant(mut self, is_invariant: bool) -> Self {
        self.options.is_batch_invariant = is_invariant;
        self
    }

    /// [`Problem::logit_scale`](problem::Problem::logit_scale), without a device to check against.
    pub(super) fn logit_scale(&self) -> Result<f32> {
        let Options { softcap, alibi_slopes, bias, .. } = &self.options;
        let scale = self.options.check_scale(self.q.shape().last().copied().unwrap_or(0))?;
        let logits_are_scores = softcap.is_some() || alibi_slopes.is_some() || bias.is_some();
        Ok(if logits_are_scores { 1.0 } else { scale.magnitude })
    }
}

impl Options<'_> {
    pub fn band(&self) -> Band {
        let [left, right] = self.window.map(|keys| keys.unwrap_or(usize::MAX).min(Band::UNLIMITED));
        let right = if self.causal { 0 } else { right };
        Band { left, right, bottom_right: self.alignment == Alignment::BottomRight }
    }

    /// Whether any of them touches every score.
    pub fn are_general(&self) -> bool {
        let tensors = [&self.alibi_slopes, &self.bias, &self.mask];
        self.softcap.is_some()
            || self.block_lists.is_some()
            || tensors.iter().any(|x| x.is_some())
            || self.dropout.as_ref().is_some_and(Dropout::drops_any)
    }

    /// Refuses what the kernels for a cache, or for fp8 inputs, do not have.
    pub fn check_inference(&self, is_fp8: bool, is_forward: bool) -> Result<()> {
        let (beside, instead) = match (&self.cache, is_fp8) {
            (Some(_), _) => ("a cache", "pass the keys and values without a cache"),
            (None, true) => ("fp8 inputs", "use fp16, bf16 or fp32"),
            (None, false) => return Ok(()),
        };
        if !is_forward {
            let reason = format!("there is no backward pass with {beside}");
            return Err(Error::invalid("dout", reason, format!("to train, {instead}")));
        }
        let options = [
            ("bias", self.bias.is_some()),
            ("mask", self.mask.is_some()),
            ("dropout", self.dropout.is_some()),
            ("softcap", is_fp8 && self.softcap.is_some()),
            ("alibi_slopes", is_fp8 && self.alibi_slopes.is_some()),
        ];
        options.into_iter().find(|&(_, is_set)| is_set).map_or(Ok(()), |(name, _)| {
            let reason = format!("it does not work with {beside}");
            Err(Error::invalid(name, reason, format!("leave it out, or {instead}")))
        })
    }

    pub fn check_scale(&self, head_dim: usize) -> Result<Scale> {
        let scale = self.scale.unwrap_or((head_dim as f64).sqrt().recip() as f32);
        if scale == 0.0 || SCALE_MAGNITUDES.contains(&scale.abs()) {
            return Ok(Scale::new(scale));
        }
        let (least, most) = SCALE_MAGNITUDES.into_inner();
        let fix = format!("use 0, or a magnitude from {least:e} to {most:e}");
        Err(Error::invalid("scale", format!("it is {scale:e}"), fix))
    }

    pub fn check_logits<'c>(&'c self, checker: &mut Checker<'c>) -> Result<Logits<'c>> {
        if let Some(cap) = self.softcap.filter(|cap| !SOFTCAPS.contains(cap)) {
            let (least, most) = SOFTCAPS.into_inner();
            let fix = format!("use a cap from {least:e} to {most:e}, or leave it out");
            return Err(Error::invalid("softcap", format!("it is {cap}"), fix));
        }
        Ok(Logits {
            softcap: self.softcap,
            alibi_slopes: checker.read_if("alibi_slopes", &self.alibi_slopes, Expected::Slopes)?,
            bias: checker.read_if("bias", &self.bias, Expected::Bias)?,
            mask: checker.read_if("mask", &self.mask, Expected::Mask)?,
        })
    }

    pub fn check_dropout<'c>(
        &'c self,
        checker: &mut Checker<'c>,
    ) -> Result<Option<problem::Dropout<'c>>> {
        let Some(dropout) = &self.dropout else { return Ok(None) };
        let checked = dropout.check(&mut checker.operands)?;
        Ok(dropout.drops_any().then_some(checked))
    }
}
