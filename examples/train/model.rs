//! A pre-norm transformer in float64, so that attention is the only source of rounding errors.
//!
//! Activations have a row for each token of the batch. `dx` is the gradient of `x`.

use fastrand::Rng;
use flash_attn_hip::Result;
use flash_attn_hip::ndarray::{Array2, Array4, Axis};

use super::attention::SelfAttention;
use super::task::{BATCH, Batch, SEQUENCE, VOCABULARY};

const BLOCKS: usize = 2;
const HEAD_DIM: usize = 32;
const WIDTH: usize = 2 * HEAD_DIM;

pub type Matrix = Array2<f64>;

/// The weights, or their gradients.
#[derive(Clone)]
pub struct Model {
    tokens: Matrix,
    positions: Matrix,
    blocks: Vec<Block>,
    readout: Matrix,
}

impl Model {
    pub fn random(rng: &mut Rng) -> Self {
        let mut uniform = |shape, deviation: f64| {
            Matrix::from_shape_simple_fn(shape, || (rng.f64() - 0.5) * 12f64.sqrt() * deviation)
        };
        let (tokens, positions) =
            (uniform((VOCABULARY, WIDTH), 0.1), uniform((SEQUENCE, WIDTH), 0.1));
        let mut linear =
            |inputs, outputs| uniform((inputs, outputs), 0.25 / (inputs as f64).sqrt());
        let block = |_| Block {
            qkv: linear(WIDTH, 3 * WIDTH),
            merge: linear(WIDTH, WIDTH),
            up: linear(WIDTH, 2 * WIDTH),
            down: linear(2 * WIDTH, WIDTH),
        };
        let blocks = (0..BLOCKS).map(block).collect();
        Self { tokens, positions, blocks, readout: linear(WIDTH, VOCABULARY) }
    }

    pub fn matrices(&mut self) -> impl Iterator<Item = &mut Matrix> {
        let in_blocks = self
            .blocks
            .iter_mut()
            .flat_map(|Block { qkv, merge, up, down }| [qkv, merge, up, down]);
        [&mut self.tokens, &mut self.positions, &mut self.readout].into_iter().chain(in_blocks)
    }

    /// The loss on a batch, and its gradient.
    pub fn evaluate(&self, attention: &impl SelfAttention, batch: &Batch) -> Result<(f64, Self)> {
        let token_rows = one_hot(&batch.tokens, VOCABULARY);
        let positions: Vec<_> = (0..SEQUENCE).cycle().take(batch.tokens.len()).collect();
        let position_rows = one_hot(&positions, SEQUENCE);
        let mut x = token_rows.dot(&self.tokens) + position_rows.dot(&self.positions);
        let blocks = self.blocks.iter().map(|block| block.forward(attention, &mut x));
        let activations = blocks.collect::<Result<Vec<_>>>()?;
        let last = Normalised::new(&x);
        let (loss, dlogits) = cross_entropy(last.y.dot(&self.readout), &batch.targets);

        let mut dx = last.backward(dlogits.dot(&self.readout.t()));
        let blocks = self.blocks.iter().zip(&activations).rev();
        let blocks = blocks.map(|(block, kept)| block.backward(attention, kept, &mut dx));
        let mut blocks = blocks.collect::<Result<Vec<_>>>()?;
        blocks.reverse();
        let (tokens, positions) = (token_rows.t().dot(&dx), position_rows.t().dot(&dx));
        Ok((loss, Self { tokens, positions, blocks, readout: last.y.t().dot(&dlogits) }))
    }
}

/// Attention and then a two-layer perceptron, each added to the residual stream.
#[derive(Clone)]
struct Block {
    qkv: Matrix,
    merge: Matrix,
    up: Matrix,
    down: Matrix,
}

struct Activations<Saved> {
    before_attention: Normalised,
    saved: Saved,
    attended: Matrix,
    before_perceptron: Normalised,
    rectified: Matrix,
}

impl Block {
    fn forward<A: SelfAttention>(
        &self,
        attention: &A,
        x: &mut Matrix,
    ) -> Result<Activations<A::Saved>> {
        let before_attention = Normalised::new(x);
        let (attended, saved) =
            attention.forward(split_heads(before_attention.y.dot(&self.qkv)))?;
        let attended = join_heads(attended);
        *x += &attended.dot(&self.merge);

        // A squared ReLU has no kink at which a rounding error could switch a gradient on or off.
        let before_perceptron = Normalised::new(x);
        let rectified = before_perceptron.y.dot(&self.up).mapv(|x| x.max(0.0));
        *x += &rectified.pow2().dot(&self.down);
        Ok(Activations { before_attention, saved, attended, before_perceptron, rectified })
    }

    fn backward<A: SelfAttention>(
        &self,
        attention: &A,
        kept: &Activations<A::Saved>,
        dx: &mut Matrix,
    ) -> Result<Self> {
        let down = kept.rectified.pow2().t().dot(dx);
        let dhidden = dx.dot(&self.down.t()) * &kept.rectified * 2.0;
        let up = kept.before_perceptron.y.t().dot(&dhidden);
        *dx += &kept.before_perceptron.backward(dhidden.dot(&self.up.t()));

        let merge = kept.attended.t().dot(dx);
        let dqkv =
            join_heads(attention.backward(&kept.saved, split_heads(dx.dot(&self.merge.t())))?);
        let qkv = kept.before_attention.y.t().dot(&dqkv);
        *dx += &kept.before_attention.backward(dqkv.dot(&self.qkv.t()));
        Ok(Self { qkv, merge, up, down })
    }
}

/// Rows divided by their root mean square.
struct Normalised {
    y: Matrix,
    root_mean_square: Matrix,
}

impl Normalised {
    fn new(x: &Matrix) -> Self {
        let root_mean_square = row_means(x.pow2()).sqrt();
        Self { y: x / &root_mean_square, root_mean_square }
    }

    fn backward(&self, dy: Matrix) -> Matrix {
        let along_y = &self.y * row_means(&dy * &self.y);
        (dy - along_y) / &self.root_mean_square
    }
}

/// The mean over the rows that have a target, and its gradient.
fn cross_entropy(mut logits: Matrix, targets: &[Option<usize>]) -> (f64, Matrix) {
    let mut loss = 0.0;
    for (mut row, &target) in logits.rows_mut().into_iter().zip(targets) {
        let Some(target) = target else {
            row.fill(0.0);
            continue;
        };
        row.mapv_inplace(f64::exp);
        row /= row.sum();
        loss -= row[target].ln();
        row[target] -= 1.0;
    }
    let count = targets.iter().flatten().count() as f64;
    (loss / count, logits / count)
}

fn one_hot(indices: &[usize], columns: usize) -> Matrix {
    Matrix::from_shape_fn((indices.len(), columns), |(row, column)| (indices[row] == column).into())
}

fn row_means(x: Matrix) -> Matrix {
    x.sum_axis(Axis(1)).insert_axis(Axis(1)) / x.ncols() as f64
}

fn split_heads(x: Matrix) -> Array4<f64> {
    let heads = x.ncols() / HEAD_DIM;
    x.into_shape_clone((BATCH, SEQUENCE, heads, HEAD_DIM)).expect("there is a row for each token")
}

fn join_heads(x: Array4<f64>) -> Matrix {
    let columns = x.dim().2 * HEAD_DIM;
    x.into_shape_clone((BATCH * SEQUENCE, columns)).expect("there is a row for each token")
}
