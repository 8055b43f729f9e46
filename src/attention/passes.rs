//! The passes that [`Attention::run`](super::Attention::run) takes, each a bundle of tensors.

use super::checker::{Checker, Expected};
use crate::problem::{self, Task, row_terms, state};
use crate::{Result, TensorView, TensorViewMut};

/// What to compute: [`Forward`], [`Backward`], [`QueryPhase`], [`KeyValuePhase`] or
/// [`Append`](super::Append).
///
/// A result may have the dtype of the inputs or fp32, and any strides. In fp32 it is not rounded
/// to 16 bits, so that results over parts of the keys or queries can be added up first.
#[expect(private_bounds, reason = "the trait is sealed")]
pub trait Pass: CheckPass {}

pub(super) trait CheckPass {
    fn check<'c>(&'c self, checker: &mut Checker<'c>) -> Result<Task<'c>>;

    /// The caches that it appends to.
    fn caches(&self) -> Option<&[TensorViewMut<'_>; 2]> {
        None
    }

    fn is_forward(&self) -> bool {
        self.caches().is_some()
    }
}

/// The forward pass.
#[derive(Debug)]
#[must_use]
pub struct Forward<'a> {
    pub(super) out: TensorViewMut<'a>,
    pub(super) lse: Option<TensorViewMut<'a>>,
    pub(super) state: Option<TensorViewMut<'a>>,
    pub(super) residual: Option<TensorViewMut<'a>>,
}

impl<'a> Forward<'a> {
    /// Writes `out`, which is shaped like `q`, with the head dim of `v`.
    pub fn new(out: impl Into<TensorViewMut<'a>>) -> Self {
        Self { out: out.into(), lse: None, state: None, residual: None }
    }

    /// Also writes each row's log-sum-exp of its logits and its sink: fp32,
    /// `(batch, heads, queries)`. It is -inf for a row that has neither.
    pub fn lse(mut self, lse: impl Into<TensorViewMut<'a>>) -> Self {
        self.lse = Some(lse.into());
        self
    }

    /// Also writes the softmax state for the backward pass: fp32, `(batch, heads, queries, 2)`.
    ///
    /// With `score = sign(scale) · q·k`, a row's state is its largest score and the sum of
    /// `exp(|scale| · (score - largest))`, or `(-inf, 0)` if it sees no key. Unlike one
    /// log-sum-exp, the pair stays exact for huge scores, and states over disjoint keys merge.
    /// With a softcap, ALiBi or a bias, the score is the whole logit and `|scale|` is left out.
    ///
    /// Leave it out unless you need it: few queries get the faster decode kernels only without.
    pub fn state(mut self, state: impl Into<TensorViewMut<'a>>) -> Self {
        self.state = Some(state.into());
        self
    }

    /// Also writes the residual, which lets a GPU's backward pass take
    /// [five products](crate::BackwardAlgorithm::FiveProducts). It is bytes, of the shape that
    /// [`residual_shape`](super::Attention::residual_shape) gives, and holds 16 more bits of each
    /// element of `out`. Their form may change, so give them only to the release that wrote them.
    pub fn residual(mut self, residual: impl Into<TensorViewMut<'a>>) -> Self {
        self.residual = Some(residual.into());
        self
    }
}

impl Pass for Forward<'_> {}
impl CheckPass for Forward<'_> {
    fn check<'c>(&'c self, checker: &mut Checker<'c>) -> Result<Task<'c>> {
        let out = checker.write("out", &self.out, Expected::LikeOut)?;
        let lse = checker.write_if("lse", &self.lse, Expected::OnePerQuery)?;
        let state = checker.write_if("state", &self.state, Expected::PerQuery(state::LEN))?;
        let residual = checker.write_if("residual", &self.residual, Expected::Residual)?;
        Ok(Task::Forward { out, lse, state, residual })
    }

    fn is_forward(&self) -> bool {
        true
    }
}

/// What the backward pass reads besides the inputs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Saved<'a> {
    out: TensorView<'a>,
    state: TensorView<'a>,
    dout: TensorView<'a>,
    dlse: Option<TensorView<'a>>,
    residual: Option<TensorView<'a>>,
}

impl<'a> Saved<'a> {
    /// `out` and `state` are as the forward pass over all keys wrote them, unused rows included.
    /// `dout` is the gradient of `out`, in the dtype of the inputs.
    pub fn new(
        out: impl Into<TensorView<'a>>,
        state: impl Into<TensorView<'a>>,
        dout: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { out: out.into(), state: state.into(), dout: dout.into(), dlse: None, residual: None }
    }

    /// Adds a gradient that arrives on the log-sum-exp: fp32, `(batch, heads, queries)`. Where the
    /// log-sum-exp is -inf it has no effect, even if it is NaN.
    pub fn dlse(mut self, dlse: impl Into<TensorView<'a>>) -> Self {
        self.dlse = Some(dlse.into());
        self
    }

    /// Adds the [residual](Forward::residual) that was written with this very `out`.
    pub fn residual(mut self, residual: impl Into<TensorView<'a>>) -> Self {
        self.residual = Some(residual.into());
        self
    }

    fn check<'c>(&'c self, checker: &mut Checker<'c>) -> Result<problem::Saved<'c>> {
        Ok(problem::Saved {
            out: checker.read("out", &self.out, Expected::LikeOut)?,
            state: checker.read("state", &self.state, Expected::PerQuery(state::LEN))?,
            dout: checker.read("dout", &self.dout, Expected::ExactlyLikeOut)?,
            dlse: checker.read_if("dlse", &self.dlse, Expected::OnePerQuery)?,
            residual: checker.read_if("residual", &self.residual, Expected::Residual)?,
        })
    }
}

/// The results that need each row's whole delta.
#[derive(Debug)]
struct KeyGradients<'a> {
    dk: TensorViewMut<'a>,
    dv: TensorViewMut<'a>,
    dbias: Option<TensorViewMut<'a>>,
    dsinks: Option<TensorViewMut<'a>>,
}

impl<'a> KeyGradients<'a> {
    fn new(dk: TensorViewMut<'a>, dv: TensorViewMut<'a>) -> Self {
        Self { dk, dv, dbias: None, dsinks: None }
    }

    fn check<'c>(&'c self, checker: &mut Checker<'c>) -> Result<problem::KeyGradients<'c>> {
        Ok(problem::KeyGradients {
            dk: checker.write("dk", &self.dk, Expected::LikeK)?,
            dv: checker.write("dv", &self.dv, Expected::LikeV)?,
            dbias: checker.write_if("dbias", &self.dbias, Expected::LikeBias)?,
            dsinks: checker.write_if("dsinks", &self.dsinks, Expected::LikeSinks)?,
        })
    }
}

/// The whole backward pass.
#[derive(Debug)]
#[must_use]
pub struct Backward<'a> {
    saved: Saved<'a>,
    dq: TensorViewMut<'a>,
    keys: KeyGradients<'a>,
}

impl<'a> Backward<'a> {
    /// Writes the three gradients, each with the shape of its input.
    pub fn new(
        saved: Saved<'a>,
        dq: impl Into<TensorViewMut<'a>>,
        dk: impl Into<TensorViewMut<'a>>,
        dv: impl Into<TensorViewMut<'a>>,
    ) -> Self {
        Self { saved, dq: dq.into(), keys: KeyGradients::new(dk.into(), dv.into()) }
    }

    /// Also writes the gradient of the bias, which has its shape: a sum along its axes of 1.
    pub fn dbias(mut self, dbias: impl Into<TensorViewMut<'a>>) -> Self {
        self.keys.dbias = Some(dbias.into());
        self
    }

    /// Also writes the gradient of the sinks: fp32, `(heads,)`.
    pub fn dsinks(mut self, dsinks: impl Into<TensorViewMut<'a>>) -> Self {
        self.keys.dsinks = Some(dsinks.into());
        self
    }
}

impl Pass for Backward<'_> {}
impl CheckPass for Backward<'_> {
    fn check<'c>(&'c self, checker: &mut Checker<'c>) -> Result<Task<'c>> {
        Ok(Task::Backward {
            saved: self.saved.check(checker)?,
            dq: checker.write("dq", &self.dq, Expected::LikeQ)?,
            keys: self.keys.check(checker)?,
        })
    }
}

/// The first half of the backward pass: `dq`, and the row terms that [`KeyValuePhase`] needs.
///
/// The row terms are fp32, `(batch, heads, queries, 4)`. Their shape and the last column below are
/// stable. What they hold may change, so give them only to the release that wrote them. Here dS is
/// the gradient of the logits, and delta is a row's sum of its weights times their gradients.
///
/// | Index | Term | Over parts of the keys |
/// |---|---|---|
/// | 0 | `dout · out - dlse`, an estimate of delta | the same in each |
/// | 1 | what the estimate lacks: the row sum of dS | adds up |
/// | 2 | the row sum of dS as it was rounded | adds up, and [corrects `dq`](Self::partial_keys) |
/// | 3 | the largest magnitude in the row of `dout` | the same in each |
#[derive(Debug)]
#[must_use]
pub struct QueryPhase<'a> {
    saved: Saved<'a>,
    dq: TensorViewMut<'a>,
    row_terms: TensorViewMut<'a>,
    mean_key: Option<TensorViewMut<'a>>,
}

impl<'a> QueryPhase<'a> {
    /// Writes `dq` and the row terms.
    pub fn new(
        saved: Saved<'a>,
        dq: impl Into<TensorViewMut<'a>>,
        row_terms: impl Into<TensorViewMut<'a>>,
    ) -> Self {
        Self { saved, dq: dq.into(), row_terms: row_terms.into(), mean_key: None }
    }

    /// Says that `k` and `v` are only a part of the keys, and also writes this part's share of the
    /// scaled mean key, which has the shape of `q`.
    ///
    /// With sums over all the parts, the gradient is `Σ dq - (Σ row_terms[2]) · (Σ mean_key)`.
    /// That difference cancels, so `dq` and `mean_key` must be fp32. Sinks go with one of the
    /// parts, in every pass, and `dlse` with all of them.
    ///
    /// Under a softcap on a GPU, each part corrects the rounding of dS over its own keys. If it has
    /// only a few light ones, single elements of `dq` can be less exact than from one call.
    ///
    /// ```
    /// use flash_attn_hip::ndarray::{Array4, s};
    /// use flash_attn_hip::{Attention, Device, QueryPhase, Saved, Stream};
    ///
    /// let stream = Stream::new(&Device::cpu())?;
    /// let x = Array4::from_shape_fn((1, 10, 2, 8), |(_, i, h, d)| ((i * d + h) as f32).sin());
    /// let whole = Attention::new(&x, &x, &x);
    /// let output = whole.forward(&stream)?;
    ///
    /// let zeros = |shape| Array4::<f32>::zeros(shape);
    /// let mut sums = [x.dim(), (1, 2, 10, 4), x.dim()].map(zeros);
    /// for keys in [x.slice(s![.., ..4, .., ..]), x.slice(s![.., 4.., .., ..])] {
    ///     let mut part = sums.clone();
    ///     let [dq, row_terms, mean_key] = &mut part;
    ///     let saved = Saved::new(&output.out, &output.state, &x);
    ///     let phase = QueryPhase::new(saved, dq, row_terms).partial_keys(mean_key);
    ///     Attention::new(&x, keys, keys).run(&stream, phase)?;
    ///     sums.iter_mut().zip(&part).for_each(|(sum, part)| *sum += part);
    /// }
    /// let [dq, row_terms, mean_key] = sums;
    /// let dq = dq - mean_key * row_terms.slice(s![.., .., .., 2..3]).permuted_axes([0, 2, 1, 3]);
    ///
    /// let exact = whole.backward(&stream, &output, &x)?.dq.to_array::<f32>(&stream)?;
    /// assert!((exact - dq).iter().all(|error| error.abs() < 1e-5));
    /// # Ok::<(), flash_attn_hip::Error>(())
    /// ```
    pub fn partial_keys(mut self, mean_key: impl Into<TensorViewMut<'a>>) -> Self {
        self.mean_key = Some(mean_key.into());
        self
    }
}

impl Pass for QueryPhase<'_> {}
impl CheckPass for QueryPhase<'_> {
    fn check<'c>(&'c self, checker: &mut Checker<'c>) -> Result<Task<'c>> {
        let expected = if self.mean_key.is_some() { Expected::LikeQInF32 } else { Expected::LikeQ };
        Ok(Task::QueryPhase {
            saved: self.saved.check(checker)?,
            dq: checker.write("dq", &self.dq, expected)?,
            row_terms: checker.write(
                "row_terms",
                &self.row_terms,
                Expected::PerQuery(row_terms::LEN),
            )?,
            mean_key: checker.write_if("mean_key", &self.mean_key, expected)?,
        })
    }
}

/// The second half of the backward pass: `dk` and `dv`, for any part of the keys.
#[derive(Debug)]
#[must_use]
pub struct KeyValuePhase<'a> {
    state: TensorView<'a>,
    dout: TensorView<'a>,
    row_terms: TensorView<'a>,
    keys: KeyGradients<'a>,
}

impl<'a> KeyValuePhase<'a> {
    /// Writes `dk` and `dv`. `state` and `row_terms` cover all of each row's keys.
    pub fn new(
        state: impl Into<TensorView<'a>>,
        dout: impl Into<TensorView<'a>>,
        row_terms: impl Into<TensorView<'a>>,
        dk: impl Into<TensorViewMut<'a>>,
        dv: impl Into<TensorViewMut<'a>>,
    ) -> Self {
        let (state, dout, row_terms) = (state.into(), dout.into(), row_terms.into());
        Self { state, dout, row_terms, keys: KeyGradients::new(dk.into(), dv.into()) }
    }

    /// As [`Backward::dbias`].
    pub fn dbias(mut self, dbias: impl Into<TensorViewMut<'a>>) -> Self {
        self.keys.dbias = Some(dbias.into());
        self
    }

    /// As [`Backward::dsinks`].
    pub fn dsinks(mut self, dsinks: impl Into<TensorViewMut<'a>>) -> Self {
        self.keys.dsinks = Some(dsinks.into());
        self
    }
}

impl Pass for KeyValuePhase<'_> {}
impl CheckPass for KeyValuePhase<'_> {
    fn check<'c>(&'c self, checker: &mut Checker<'c>) -> Result<Task<'c>> {
        Ok(Task::KeyValuePhase {
            state: checker.read("state", &self.state, Expected::PerQuery(state::LEN))?,
            dout: checker.read("dout", &self.dout, Expected::ExactlyLikeOut)?,
            row_terms: checker.read(
                "row_terms",
                &self.row_terms,
                Expected::PerQuery(row_terms::LEN),
            )?,
            keys: self.keys.check(checker)?,
        })
    }
}
