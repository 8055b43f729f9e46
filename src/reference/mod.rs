//! Naive float64 attention, to test against. It shares no code with any backend.

mod head;
mod options;
mod sequences;

use ndarray::{Array1, Array3, Array4, ArrayView4, Axis};

use crate::{Error, Result};
#[cfg(any(feature = "cli", test))]
pub(crate) use head::Matrix;
pub(crate) use head::{Head, Softmax};
use options::Options;
use sequences::Sequences;

/// Attention by its definition, one whole score matrix per head. Axes and options are those of
/// [`Attention`](crate::Attention).
///
/// An option that takes a tensor checks its shape at once. So describe the sequences first, with
/// [`packed`](Self::packed) and then the used lengths.
#[derive(Clone, Debug)]
#[must_use]
pub struct Reference<'a> {
    q: ArrayView4<'a, f64>,
    k: ArrayView4<'a, f64>,
    v: ArrayView4<'a, f64>,
    sequences: Sequences,
    options: Options<'a>,
}

/// The results of [`Reference::forward`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// `(batch, queries, heads, value_dim)`.
    pub out: Array4<f64>,
    /// `(batch, heads, queries)`; -inf for a row that has neither a key nor a sink.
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
    /// The gradient of the bias, if there is one.
    pub dbias: Option<Array4<f64>>,
    /// The gradient of the sinks, if there are any.
    pub dsinks: Option<Array1<f64>>,
}

impl<'a> Reference<'a> {
    /// Attention without a mask, scaled by `1 / sqrt(dim)`.
    pub fn new(
        q: ArrayView4<'a, f64>,
        k: ArrayView4<'a, f64>,
        v: ArrayView4<'a, f64>,
    ) -> Result<Self> {
        let ((batch, queries, heads, dim), (_, keys, kv_heads, _)) = (q.dim(), k.dim());
        if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
            let reason = format!("its {kv_heads} heads do not divide the {heads} heads of q");
            return Err(Error::invalid("k", reason, "use a divisor"));
        }
        expect_shape("k", k.shape(), &[batch, keys, kv_heads, dim])?;
        expect_shape("v", v.shape(), &[batch, keys, kv_heads, v.dim().3])?;
        let sequences = Sequences::whole(batch, queries, keys)?;
        Ok(Self { q, k, v, sequences, options: Options::default() })
    }

    /// The output and the log-sum-exp.
    pub fn forward(&self) -> Output {
        let mut output = self.empty_output();
        for head in self.heads() {
            let Softmax { weights, dropout, lse, .. } = self.softmax(&head);
            let out = (weights * dropout).dot(&self.v.slice(head.key_rows()));
            output.out.slice_mut(head.query_rows()).assign(&out);
            output.lse.slice_mut(head.per_query()).assign(&lse);
        }
        output
    }

    /// The gradients of the inputs, given the gradient of the output.
    pub fn backward(&self, dout: ArrayView4<'_, f64>) -> Result<Gradients> {
        expect_shape("dout", dout.shape(), &self.out_shape())?;
        let mut gradients = self.zero_gradients();
        for head in self.heads() {
            let (queries, keys) = (head.query_rows(), head.key_rows());
            let (q, dout) = (self.q.slice(queries), dout.slice(queries));
            let (k, v) = (self.k.slice(keys), self.v.slice(keys));
            let Softmax { weights, sink_weights, dropout, slopes, lse } = self.softmax(&head);

            let dweights = dout.dot(&v.t()) * &dropout;
            let mut delta = (&weights * &dweights).sum_axis(Axis(1)) - self.dlse_of(&head);
            // An LSE of -inf depends on nothing, whatever gradient arrives on it.
            delta.zip_mut_with(&lse, |delta, &lse| {
                *delta = if lse == f64::NEG_INFINITY { 0.0 } else { *delta };
            });
            let dlogits = (dweights - delta.view().insert_axis(Axis(1))) * &weights;
            let dproducts = &dlogits * slopes;

            gradients.dq.slice_mut(queries).assign(&dproducts.dot(&k));
            gradients.dk.slice_mut(keys).scaled_add(1.0, &dproducts.t().dot(&q));
            gradients.dv.slice_mut(keys).scaled_add(1.0, &(weights * dropout).t().dot(&dout));
            if let Some(dbias) = &mut gradients.dbias {
                head.add_to(dbias, &dlogits);
            }
            if let Some(dsinks) = &mut gradients.dsinks {
                dsinks[head.index] -= sink_weights.dot(&delta);
            }
        }
        Ok(gradients)
    }

    /// The output of rows that no sequence uses.
    pub(crate) fn empty_output(&self) -> Output {
        let shape @ [batch, queries, heads, _] = self.out_shape();
        let lse = Array3::from_elem((batch, heads, queries), f64::NEG_INFINITY);
        Output { out: Array4::zeros(shape), lse }
    }

    pub(crate) fn zero_gradients(&self) -> Gradients {
        let [dq, dk, dv] = [&self.q, &self.k, &self.v].map(|x| Array4::zeros(x.dim()));
        let dbias = self.options.bias.map(|bias| Array4::zeros(bias.dim()));
        let dsinks = self.options.sinks.map(|sinks| Array1::zeros(sinks.dim()));
        Gradients { dq, dk, dv, dbias, dsinks }
    }

    pub(crate) fn dlse_of(&self, head: &Head) -> Array1<f64> {
        let rows = self.options.dlse.map(|dlse| dlse.slice_move(head.per_query()).to_owned());
        rows.unwrap_or_else(|| Array1::zeros(head.queries.len()))
    }

    /// `(sequences, heads, queries, keys)`, with the most queries and keys of any sequence.
    pub(crate) fn score_shape(&self) -> [usize; 4] {
        let [queries, keys] = self.sequences.longest();
        [self.sequences.count(), self.q.dim().2, queries, keys]
    }

    fn out_shape(&self) -> [usize; 4] {
        let (batch, queries, heads, _) = self.q.dim();
        [batch, queries, heads, self.v.dim().3]
    }
}

fn expect_shape(name: &'static str, shape: &[usize], expected: &[usize]) -> Result<()> {
    if shape == expected {
        return Ok(());
    }
    Err(Error::invalid(name, format!("its shape is {shape:?}"), format!("make it {expected:?}")))
}
