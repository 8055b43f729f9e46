//! One head of one sequence: its place in the tensors, its logits and their softmax.

use std::ops::Range;

use ndarray::{Array1, Array2, Array4, Ix1, Ix2, Ix3, Ix4, SliceInfo, SliceInfoElem, s};

use super::Reference;
use crate::Alignment;

/// One query head of one sequence.
pub(crate) struct Head {
    pub batch: usize,
    pub sequence: usize,
    pub index: usize,
    pub key_head: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// The matrices are `(queries, keys)`.
pub(crate) struct Softmax {
    /// Before dropout.
    pub weights: Array2<f64>,
    pub sink_weights: Array1<f64>,
    /// What dropout multiplies each weight by.
    pub dropout: Array2<f64>,
    /// The derivative of each logit by its `q·k`.
    pub slopes: Array2<f64>,
    pub lse: Array1<f64>,
}

/// A matrix in a tensor of four axes.
pub(crate) type Matrix = SliceInfo<[SliceInfoElem; 4], Ix4, Ix2>;

impl Head {
    /// Its matrix in a tensor like `q`.
    pub fn query_rows(&self) -> Matrix {
        s![self.batch, self.queries.clone(), self.index, ..]
    }

    /// Its matrix in a tensor like `k`.
    pub fn key_rows(&self) -> Matrix {
        s![self.batch, self.keys.clone(), self.key_head, ..]
    }

    /// Its vector in a tensor like the log-sum-exp.
    pub fn per_query(&self) -> SliceInfo<[SliceInfoElem; 3], Ix3, Ix1> {
        s![self.batch, self.index, self.queries.clone()]
    }

    /// Its matrix in a tensor that is shaped like a bias, with the axes of 1 left as they are.
    #[cfg(any(feature = "cli", test))]
    pub fn scores_in(&self, shape: &[usize]) -> Matrix {
        let [sequence, head, ..] = self.place_in(shape, (0, 0));
        s![sequence, head, ..self.queries.len().min(shape[2]), ..self.keys.len().min(shape[3])]
    }

    /// Adds one number per score to a tensor that is shaped like a bias.
    pub fn add_to(&self, sums: &mut Array4<f64>, terms: &Array2<f64>) {
        for (score, term) in terms.indexed_iter() {
            let place = self.place_in(sums.shape(), score);
            sums[place] += term;
        }
    }

    /// The index of a score in a tensor that is shaped like a bias.
    fn place_in(&self, shape: &[usize], (query, key): (usize, usize)) -> [usize; 4] {
        let index = [self.sequence, self.index, query, key];
        std::array::from_fn(|axis| if shape[axis] == 1 { 0 } else { index[axis] })
    }
}

impl Reference<'_> {
    pub(crate) fn heads(&self) -> impl Iterator<Item = Head> {
        let (sequences, heads) = (&self.sequences, self.q.dim().2);
        let group = heads / self.k.dim().2;
        (0..sequences.count()).flat_map(move |sequence| {
            (0..heads).map(move |index| Head {
                batch: if sequences.are_packed { 0 } else { sequence },
                sequence,
                index,
                key_head: index / group,
                queries: sequences.queries[sequence].clone(),
                keys: sequences.keys[sequence].clone(),
            })
        })
    }

    pub(crate) fn softmax(&self, head: &Head) -> Softmax {
        let scale = self.options.scale.unwrap_or((self.q.dim().3 as f64).sqrt().recip());
        let (q, k) = (self.q.slice(head.query_rows()), self.k.slice(head.key_rows()));
        let scaled = q.dot(&k.t()) * scale;
        let (capped, slopes) = match self.options.softcap {
            Some(cap) => (
                scaled.mapv(|x| cap * (x / cap).tanh()),
                scaled.mapv(|x| scale / (x / cap).cosh().powi(2)),
            ),
            None => (scaled.clone(), scaled.mapv(|_| scale)),
        };
        let mut weights = Array2::from_shape_fn(capped.dim(), |score| {
            if self.is_visible(head, score) {
                capped[score] + self.addend(head, score)
            } else {
                f64::NEG_INFINITY
            }
        });

        let sink = self.options.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks[head.index]);
        let (mut sink_weights, mut lse) = (Array1::zeros(q.nrows()), Array1::zeros(q.nrows()));
        for (query, mut row) in weights.rows_mut().into_iter().enumerate() {
            let largest = row.fold(sink, |a, &b| a.max(b));
            let exp =
                |logit| if logit == f64::NEG_INFINITY { 0.0 } else { f64::exp(logit - largest) };
            row.mapv_inplace(exp);
            let sum = row.sum() + exp(sink);
            let share = |x| if x == 0.0 { 0.0 } else { x / sum };
            row.mapv_inplace(share);
            sink_weights[query] = share(exp(sink));
            lse[query] = largest + sum.ln();
        }
        let dropout =
            Array2::from_shape_fn(weights.dim(), |score| self.dropout_factor(head, score));
        Softmax { weights, sink_weights, dropout, slopes, lse }
    }

    /// How far a key lies after its query's place on the diagonal.
    fn distance(&self, head: &Head, (query, key): (usize, usize)) -> i128 {
        let place = match self.options.alignment {
            Alignment::TopLeft => query as i128,
            Alignment::BottomRight => {
                head.keys.len() as i128 - (head.queries.len() - query) as i128
            }
        };
        key as i128 - place
    }

    fn is_visible(&self, head: &Head, score: (usize, usize)) -> bool {
        let (options, distance) = (&self.options, self.distance(head, score));
        (!options.causal || distance <= 0)
            && options.left.is_none_or(|left| -distance <= left as i128)
            && options.right.is_none_or(|right| distance <= right as i128)
            && options.mask.is_none_or(|mask| mask[head.place_in(mask.shape(), score)] != 0)
    }

    /// What ALiBi and the bias add to a score.
    pub(crate) fn addend(&self, head: &Head, score: (usize, usize)) -> f64 {
        let alibi = self.options.alibi_slopes.as_ref().map_or(0.0, |slopes| {
            let slope = slopes[&[head.sequence, head.index][2 - slopes.ndim()..]];
            -slope * self.distance(head, score).abs() as f64
        });
        alibi + self.options.bias.map_or(0.0, |bias| bias[head.place_in(bias.shape(), score)])
    }

    fn dropout_factor(&self, head: &Head, score: (usize, usize)) -> f64 {
        match self.options.dropout {
            None => 1.0,
            Some((_, kept)) if kept[head.place_in(kept.shape(), score)] == 0 => 0.0,
            Some((probability, _)) => 1.0 / (1.0 - probability),
        }
    }
}
