//! Naive float64 attention, to test against. It shares no code with any backend.

use ndarray::{Array2, Array3, Array4, ArrayView2, ArrayView4, Axis, s};

use crate::{Error, Result};

/// Attention by its definition, one whole score matrix per head. Axes and options are those of
/// [`Attention`](crate::Attention).
#[derive(Clone, Debug)]
#[must_use]
pub struct Reference<'a> {
    q: ArrayView4<'a, f64>,
    k: ArrayView4<'a, f64>,
    v: ArrayView4<'a, f64>,
    causal: bool,
    scale: f64,
}

/// The results of [`Reference::forward`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// `(batch, queries, heads, dim)`.
    pub out: Array4<f64>,
    /// `(batch, heads, queries)`; -inf for a row that sees no key.
    pub lse: Array3<f64>,
}

/// The results of [`Reference::backward`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// The gradient of `q`.
    pub dq: Array4<f64>,
    /// The gradient of `k`.
    pub dk: Array4<f64>,
    /// The gradient of `v`.
    pub dv: Array4<f64>,
}

impl<'a> Reference<'a> {
    /// Attention without a mask, scaled by `1 / sqrt(dim)`.
    pub fn new(
        q: ArrayView4<'a, f64>,
        k: ArrayView4<'a, f64>,
        v: ArrayView4<'a, f64>,
    ) -> Result<Self> {
        let ((batch, _, heads, dim), (_, keys, kv_heads, _)) = (q.dim(), k.dim());
        if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
            let reason = format!("its {kv_heads} heads do not divide the {heads} heads of q");
            return Err(Error::invalid("k", reason, "use a divisor"));
        }
        expect_shape("k", &k, &[batch, keys, kv_heads, dim])?;
        expect_shape("v", &v, k.shape())?;
        Ok(Self { q, k, v, causal: false, scale: (dim as f64).sqrt().recip() })
    }

    /// Hides later keys, aligned bottom-right.
    pub fn causal(mut self, causal: bool) -> Self {
        self.causal = causal;
        self
    }

    /// Replaces the default scale.
    pub fn scale(mut self, scale: f64) -> Self {
        self.scale = scale;
        self
    }

    /// The output and the log-sum-exp.
    pub fn forward(&self) -> Output {
        let (batch, queries, heads, _) = self.q.dim();
        let mut out = Array4::zeros(self.q.dim());
        let mut lse = Array3::zeros((batch, heads, queries));
        for (b, h, kv) in self.heads() {
            let (p, row_lse) = self.softmax(head(&self.q, b, h), head(&self.k, b, kv));
            out.slice_mut(s![b, .., h, ..]).assign(&p.dot(&head(&self.v, b, kv)));
            lse.slice_mut(s![b, h, ..]).assign(&ndarray::aview1(&row_lse));
        }
        Output { out, lse }
    }

    /// The gradients of the inputs, given the gradient of the output.
    pub fn backward(&self, dout: ArrayView4<'_, f64>) -> Result<Gradients> {
        expect_shape("dout", &dout, self.q.shape())?;
        let [mut dq, mut dk, mut dv] = [&self.q, &self.k, &self.v].map(|x| Array4::zeros(x.dim()));
        for (b, h, kv) in self.heads() {
            let (q, dout) = (head(&self.q, b, h), head(&dout, b, h));
            let (k, v) = (head(&self.k, b, kv), head(&self.v, b, kv));
            let (p, _) = self.softmax(q, k);
            let dp = dout.dot(&v.t());
            let delta = (&p * &dp).sum_axis(Axis(1)).insert_axis(Axis(1));
            let ds = (dp - delta) * &p * self.scale;
            dq.slice_mut(s![b, .., h, ..]).assign(&ds.dot(&k));
            dk.slice_mut(s![b, .., kv, ..]).scaled_add(1.0, &ds.t().dot(&q));
            dv.slice_mut(s![b, .., kv, ..]).scaled_add(1.0, &p.t().dot(&dout));
        }
        Ok(Gradients { dq, dk, dv })
    }

    /// Every `(batch, query head, key head)`.
    pub(crate) fn heads(&self) -> impl Iterator<Item = (usize, usize, usize)> + use<> {
        let (batch, _, heads, _) = self.q.dim();
        let group = heads / self.k.dim().2;
        (0..batch).flat_map(move |b| (0..heads).map(move |h| (b, h, h / group)))
    }

    /// The probabilities of one head, and each row's log-sum-exp.
    pub(crate) fn softmax(
        &self,
        q: ArrayView2<f64>,
        k: ArrayView2<f64>,
    ) -> (Array2<f64>, Vec<f64>) {
        let (queries, keys) = (q.nrows(), k.nrows());
        let mut p = q.dot(&k.t()) * self.scale;
        let mut lse = Vec::with_capacity(queries);
        for (i, row) in p.rows_mut().into_iter().enumerate() {
            let seen = if self.causal { (i + 1 + keys).saturating_sub(queries) } else { keys };
            let (mut visible, mut hidden) = row.split_at(Axis(0), seen);
            hidden.fill(0.0);
            let largest = visible.fold(f64::NEG_INFINITY, |a, &b| a.max(b));
            visible.mapv_inplace(|score| (score - largest).exp());
            let sum = visible.sum();
            visible /= sum;
            lse.push(largest + sum.ln());
        }
        (p, lse)
    }
}

fn head<'a>(x: &ArrayView4<'a, f64>, batch: usize, head: usize) -> ArrayView2<'a, f64> {
    x.slice_move(s![batch, .., head, ..])
}

fn expect_shape(name: &'static str, x: &ArrayView4<f64>, shape: &[usize]) -> Result<()> {
    if x.shape() == shape {
        return Ok(());
    }
    Err(Error::invalid(name, format!("its shape is {:?}", x.shape()), format!("make it {shape:?}")))
}
