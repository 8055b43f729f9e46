//! The options of [`Reference`], and the checks of their shapes.

use ndarray::{ArrayView, ArrayView1, ArrayView3, ArrayView4, ArrayViewD, Dimension};

use super::{Reference, expect_shape};
use crate::{Alignment, Error, Result};

#[derive(Clone, Debug, Default)]
pub(super) struct Options<'a> {
    pub causal: bool,
    pub left: Option<usize>,
    pub right: Option<usize>,
    pub alignment: Alignment,
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub alibi_slopes: Option<ArrayViewD<'a, f64>>,
    pub bias: Option<ArrayView4<'a, f64>>,
    pub mask: Option<ArrayView4<'a, u8>>,
    pub sinks: Option<ArrayView1<'a, f64>>,
    /// The probability, and the weights that are kept.
    pub dropout: Option<(f64, ArrayView4<'a, u8>)>,
    pub dlse: Option<ArrayView3<'a, f64>>,
}

impl<'a> Reference<'a> {
    /// Hides the keys after the diagonal.
    pub fn causal(mut self, causal: bool) -> Self {
        self.options.causal = causal;
        self
    }

    /// Hides the keys more than `left` before the diagonal, or more than `right` after it.
    pub fn window(mut self, left: Option<usize>, right: Option<usize>) -> Self {
        (self.options.left, self.options.right) = (left, right);
        self
    }

    /// Moves the diagonal.
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.options.alignment = alignment;
        self
    }

    /// Replaces the default scale.
    pub fn scale(mut self, scale: f64) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Turns each `x = scale · q·k` into `cap · tanh(x / cap)`.
    pub fn softcap(mut self, cap: f64) -> Result<Self> {
        if !(cap > 0.0 && cap.is_finite()) {
            let fix = "use a positive, finite cap, or leave it out";
            return Err(Error::invalid("softcap", format!("it is {cap}"), fix));
        }
        self.options.softcap = Some(cap);
        Ok(self)
    }

    /// Adds `-slope` times the distance from the diagonal: `(heads,)` or `(sequences, heads)`.
    pub fn alibi<D: Dimension>(mut self, slopes: ArrayView<'a, f64, D>) -> Result<Self> {
        self.options.alibi_slopes = Some(slopes.into_dyn());
        self.checked()
    }

    /// Adds a bias: `(sequences, heads, queries, keys)`, where an axis of 1 is broadcast.
    pub fn bias(mut self, bias: ArrayView4<'a, f64>) -> Result<Self> {
        self.options.bias = Some(bias);
        self.checked()
    }

    /// Hides the keys where `mask`, which is shaped like a bias, is 0.
    pub fn mask(mut self, mask: ArrayView4<'a, u8>) -> Result<Self> {
        self.options.mask = Some(mask);
        self.checked()
    }

    /// Gives every row one more logit, which has no value: `(heads,)`.
    pub fn sinks(mut self, sinks: ArrayView1<'a, f64>) -> Result<Self> {
        self.options.sinks = Some(sinks);
        self.checked()
    }

    /// Drops the weights where `kept` is 0, and divides the others by `1 - probability`. `kept` is
    /// shaped like a bias, and [`Dropout::mask`](crate::Dropout::mask) gives the one of a seed.
    pub fn dropout(mut self, probability: f64, kept: ArrayView4<'a, u8>) -> Result<Self> {
        if !(0.0..=1.0).contains(&probability) {
            let reason = format!("its probability is {probability}");
            return Err(Error::invalid("dropout", reason, "use one from 0 to 1"));
        }
        self.options.dropout = Some((probability, kept));
        self.checked()
    }

    /// Gives [`backward`](Self::backward) a gradient of the log-sum-exp: `(batch, heads, queries)`.
    pub fn dlse(mut self, dlse: ArrayView3<'a, f64>) -> Result<Self> {
        self.options.dlse = Some(dlse);
        self.checked()
    }

    /// Holds every tensor of the options against the inputs and the sequences.
    pub(super) fn checked(self) -> Result<Self> {
        let Options { alibi_slopes, bias, mask, sinks, dropout, dlse, .. } = &self.options;
        let (batch, queries, heads, _) = self.q.dim();
        if let Some(slopes) = alibi_slopes.as_ref().filter(|slopes| slopes.shape() != [heads]) {
            expect_shape("alibi_slopes", slopes.shape(), &[self.sequences.count(), heads])?;
        }
        if let Some(bias) = bias {
            self.expect_per_score("bias", bias.shape())?;
        }
        if let Some(mask) = mask {
            self.expect_per_score("mask", mask.shape())?;
        }
        if let Some(sinks) = sinks {
            expect_shape("sinks", sinks.shape(), &[heads])?;
        }
        if let Some((_, kept)) = dropout {
            self.expect_per_score("kept", kept.shape())?;
        }
        if let Some(dlse) = dlse {
            expect_shape("dlse", dlse.shape(), &[batch, heads, queries])?;
        }
        Ok(self)
    }

    fn expect_per_score(&self, name: &'static str, shape: &[usize]) -> Result<()> {
        let needed = self.score_shape();
        // Rows and columns past the longest sequence are padding.
        let fits = |axis: usize| {
            shape[axis] == 1
                || shape[axis] == needed[axis]
                || axis >= 2 && shape[axis] > needed[axis]
        };
        if (0..4).all(fits) {
            return Ok(());
        }
        let fix = format!("make it {needed:?}, with 1 for any axis to broadcast");
        Err(Error::invalid(name, format!("its shape is {shape:?}"), fix))
    }
}
