//! The baseline: attention as a framework without a fused kernel computes it, on the CPU in fp32.
//!
//! The forward pass stores every head's probabilities, so the backward pass needs only four
//! products. Nothing is allocated while it is timed, and grouped keys are repeated beforehand.

use std::f32::consts::LOG2_E;
use std::time::Instant;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, aview1};
use rayon::prelude::*;

use super::{Cost, Pass, timing};
use crate::Result;
use crate::conformance::{Random, Shape};

/// Beyond these, the baseline would dominate the running time or the memory of the command.
const MOST_OPERATIONS: f64 = 40e9;
const MOST_BYTES: f64 = (1u64 << 30) as f64;

/// The cost of each pass, or nothing if the shape is too large.
pub fn measure(shape: Shape, passes: &[Pass]) -> Result<Option<Vec<Cost>>> {
    let operations =
        4.0 * shape.of_q().map(|size| size as f64).iter().product::<f64>() * shape.keys as f64;
    if operations > MOST_OPERATIONS || bytes(shape, Pass::Backward) > MOST_BYTES {
        return Ok(None);
    }
    let mut heads = vec![Head::random(shape); shape.batch * shape.heads];
    heads.par_iter_mut().for_each(Head::forward);
    let cost = |&pass: &Pass| {
        let run = match pass {
            Pass::Forward => Head::forward,
            Pass::Backward => Head::backward,
        };
        let time = timing::median(|calls| {
            let start = Instant::now();
            (0..calls).for_each(|_| heads.par_iter_mut().for_each(run));
            Ok(start.elapsed())
        })?;
        Ok(Cost { time, bytes: bytes(shape, pass) as usize })
    };
    passes.iter().map(cost).collect::<Result<_>>().map(Some)
}

/// The backward pass holds a gradient beside everything that the forward pass holds.
fn bytes(shape: Shape, pass: Pass) -> f64 {
    let [batch, queries, heads, dim] = shape.of_q().map(|size| size as f64);
    let keys = shape.keys as f64;
    let forward = 4.0 * batch * heads * (queries * keys + 2.0 * (queries + keys) * dim);
    if pass == Pass::Forward { forward } else { 2.0 * forward }
}

#[derive(Clone)]
struct Head {
    shape: Shape,
    q: Array2<f32>,
    k: Array2<f32>,
    v: Array2<f32>,
    dout: Array2<f32>,
    p: Array2<f32>,
    ds: Array2<f32>,
    out: Array2<f32>,
    dq: Array2<f32>,
    dk: Array2<f32>,
    dv: Array2<f32>,
}

impl Head {
    fn random(shape: Shape) -> Self {
        let Shape { queries, keys, head_dim, .. } = shape;
        let mut random = Random::new(0);
        let [q, k, v, dout] = [queries, keys, keys, queries]
            .map(|rows| random.normals([rows, head_dim]).mapv(|x| x as f32));
        let [out, dq, dk, dv] = [&q, &q, &k, &v].map(|like| Array2::zeros(like.dim()));
        let [p, ds] = [[queries, keys]; 2].map(Array2::zeros);
        Self { shape, q, k, v, dout, p, ds, out, dq, dk, dv }
    }

    fn scale(&self) -> f32 {
        (self.shape.head_dim as f32).sqrt().recip()
    }

    fn forward(&mut self) {
        let shape = self.shape;
        multiply(self.scale(), self.q.view(), self.k.t(), self.p.view_mut());
        rows(&mut self.p).enumerate().for_each(|(query, row)| {
            let (visible, hidden) = row.split_at_mut(shape.keys_seen_by(query));
            softmax(visible);
            hidden.fill(0.0);
        });
        multiply(1.0, self.p.view(), self.v.view(), self.out.view_mut());
    }

    fn backward(&mut self) {
        multiply(1.0, self.p.t(), self.dout.view(), self.dv.view_mut());
        multiply(1.0, self.dout.view(), self.v.t(), self.ds.view_mut());
        rows(&mut self.ds).zip(rows(&mut self.p)).for_each(|(dp, p)| {
            let delta = aview1(dp).dot(&aview1(p));
            dp.iter_mut().zip(p).for_each(|(dp, p)| *dp = *p * (*dp - delta));
        });
        multiply(self.scale(), self.ds.view(), self.k.view(), self.dq.view_mut());
        multiply(self.scale(), self.ds.t(), self.q.view(), self.dk.view_mut());
    }
}

fn rows(matrix: &mut Array2<f32>) -> impl IndexedParallelIterator<Item = &mut [f32]> {
    let columns = matrix.ncols();
    matrix.as_slice_mut().expect("it is row-major").par_chunks_mut(columns).with_min_len(32)
}

/// `c = factor · a · b`, split by rows so that a few heads can keep many threads busy.
fn multiply(factor: f32, a: ArrayView2<f32>, b: ArrayView2<f32>, mut c: ArrayViewMut2<f32>) {
    const ROWS_PER_TASK: usize = 512;
    if c.nrows() <= ROWS_PER_TASK {
        return general_mat_mul(factor, &a, &b, 0.0, &mut c);
    }
    let half = c.nrows() / 2;
    let ((a_top, a_rest), (c_top, c_rest)) = (a.split_at(Axis(0), half), c.split_at(Axis(0), half));
    rayon::join(|| multiply(factor, a_top, b, c_top), || multiply(factor, a_rest, b, c_rest));
}

fn softmax(scores: &mut [f32]) {
    // Sixteen running maxima, so that the loop vectorises.
    let mut lanes = [f32::NEG_INFINITY; 16];
    let (chunks, rest) = scores.as_chunks::<16>();
    for chunk in chunks {
        lanes = std::array::from_fn(|i| if chunk[i] > lanes[i] { chunk[i] } else { lanes[i] });
    }
    let largest = lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = exp(*score - largest));
    let reciprocal = aview1(scores).sum().recip();
    scores.iter_mut().for_each(|weight| *weight *= reciprocal);
}

/// `exp` of `x <= 0`, without the library call that would keep a loop from vectorising.
fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// The Taylor series of `2^x`, highest power first.
    const SERIES: [f32; 6] = [
        1.540_353e-4,
        1.333_356e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
    ];
    let power = (x * LOG2_E).max(-126.0);
    let shifted = power + ROUNDER;
    let fraction = power - (shifted - ROUNDER);
    let mantissa = SERIES.iter().fold(0.0, |sum, term| (sum + term) * fraction) + 1.0;
    mantissa * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    use crate::reference::Reference;

    use super::*;

    #[test]
    fn the_baseline_computes_attention_and_its_gradients() {
        for shape in [Shape::new(600, 530, 24).causal(), Shape::new(9, 37, 5)] {
            let mut head = Head::random(shape);
            head.forward();
            head.backward();

            let widen =
                |x: &Array2<f32>| x.mapv(f64::from).insert_axis(Axis(1)).insert_axis(Axis(0));
            let [q, k, v, dout] = [&head.q, &head.k, &head.v, &head.dout].map(widen);
            let reference =
                Reference::new(q.view(), k.view(), v.view()).unwrap().causal(shape.causal);
            let gradients = reference.backward(dout.view()).unwrap();
            let exact = [reference.forward().out, gradients.dq, gradients.dk, gradients.dv];
            for (got, exact) in [&head.out, &head.dq, &head.dk, &head.dv].into_iter().zip(exact) {
                let error = ((widen(got) - &exact).pow2().sum() / exact.pow2().sum()).sqrt();
                assert!(error < 1e-5, "{shape}: {error}");
            }
        }
    }
}
