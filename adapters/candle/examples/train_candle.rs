//! Trains one layer of attention to recall the token from three places back.

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor};
use candle_nn::{AdamW, Embedding, Linear, Optimizer, VarBuilder, VarMap};
use flash_attn_hip_candle::Attention;

const VOCABULARY: usize = 16;
const BATCH: usize = 4;
const SEQ: usize = 16;
const HEADS: usize = 2;
const WIDTH: usize = 32;
const LAG: usize = 3;

struct Model {
    tokens: Embedding,
    positions: Embedding,
    qkv: Linear,
    head: Linear,
}

impl Model {
    fn new(weights: &VarBuilder) -> Result<Self> {
        Ok(Self {
            tokens: candle_nn::embedding(VOCABULARY, WIDTH, weights.pp("tokens"))?,
            positions: candle_nn::embedding(SEQ, WIDTH, weights.pp("positions"))?,
            qkv: candle_nn::linear(WIDTH, 3 * WIDTH, weights.pp("qkv"))?,
            head: candle_nn::linear(WIDTH, VOCABULARY, weights.pp("head"))?,
        })
    }

    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = self.tokens.forward(tokens)?.broadcast_add(self.positions.embeddings())?;
        let qkv = self.qkv.forward(&(x * 0.3)?)?.reshape((BATCH, SEQ, 3, HEADS, ()))?;
        // The three slices are read where they lie.
        let [q, k, v] = [0, 1, 2].map(|index| qkv.i((.., .., index)));
        let attended = Attention::new(&q?, &k?, &v?).causal(true).forward()?;
        self.head.forward(&attended.flatten_from(2)?)
    }
}

/// Returns the last loss.
fn train() -> Result<f32> {
    let variables = VarMap::new();
    let model = Model::new(&VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.01)?;
    let (mut random, mut last) = (fastrand::Rng::with_seed(0), f32::NAN);
    for step in 0..=200 {
        let tokens = (0..BATCH * SEQ).map(|_| random.u32(..VOCABULARY as u32));
        let tokens = Tensor::from_iter(tokens, &Device::Cpu)?.reshape((BATCH, SEQ))?;
        let logits = model.logits(&tokens)?.i((.., LAG..))?.flatten_to(1)?;
        let targets = tokens.i((.., ..SEQ - LAG))?.flatten_all()?;
        let loss = candle_nn::loss::cross_entropy(&logits, &targets)?;
        optimizer.backward_step(&loss)?;
        last = loss.to_scalar()?;
        if step % 25 == 0 {
            println!("step {step:3}: loss {last:.3}");
        }
    }
    Ok(last)
}

fn main() -> Result<()> {
    train().map(drop)
}

/// Guessing gives 2.8.
#[test]
fn the_model_learns() {
    assert!(train().unwrap() < 0.3);
}
