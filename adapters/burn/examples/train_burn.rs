//! Trains one layer of attention to recall the token from three places back.

use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::{Device, Distribution, Int, Tensor, s};
use flash_attn_hip_burn::{Attention, Error};

const VOCABULARY: usize = 16;
const BATCH: usize = 4;
const SEQ: usize = 16;
const HEADS: usize = 2;
const WIDTH: usize = 32;
const LAG: usize = 3;

#[derive(Module, Debug)]
struct Model {
    tokens: Embedding,
    positions: Embedding,
    qkv: Linear,
    head: Linear,
}

impl Model {
    fn new(device: &Device) -> Self {
        Self {
            tokens: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            positions: EmbeddingConfig::new(SEQ, WIDTH).init(device),
            qkv: LinearConfig::new(WIDTH, 3 * WIDTH).init(device),
            head: LinearConfig::new(WIDTH, VOCABULARY).init(device),
        }
    }

    fn logits(&self, tokens: Tensor<2, Int>) -> Result<Tensor<3>, Error> {
        let x = self.tokens.forward(tokens) + self.positions.weight.val().unsqueeze();
        let qkv = self.qkv.forward(x).reshape([BATCH, SEQ, 3 * HEADS, WIDTH / HEADS]);
        // The three slices are read where they lie.
        let [q, k, v] = [0, 1, 2].map(|index| qkv.clone().narrow(2, index * HEADS, HEADS));
        let attended = Attention::new(q, k, v).causal(true).forward()?;
        Ok(self.head.forward(attended.flatten(2, 3)))
    }
}

/// Returns the last loss.
fn train() -> Result<f32, Error> {
    let device = Device::flex().autodiff();
    device.seed(0);
    let (mut model, mut optimizer) = (Model::new(&device), AdamConfig::new().init());
    let (cross_entropy, mut last) = (CrossEntropyLossConfig::new().init(&device), f32::NAN);
    for step in 0..=200 {
        let any_token = Distribution::Uniform(0.0, VOCABULARY as f64);
        let tokens = Tensor::<2, Int>::random([BATCH, SEQ], any_token, &device);
        let logits = model.logits(tokens.clone())?.slice(s![.., LAG..]).flatten(0, 1);
        let loss = cross_entropy.forward(logits, tokens.slice(s![.., ..SEQ - LAG]).flatten(0, 1));
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(0.01, model, gradients);
        last = loss.into_scalar();
        if step % 25 == 0 {
            println!("step {step:3}: loss {last:.3}");
        }
    }
    Ok(last)
}

fn main() -> Result<(), Error> {
    train().map(drop)
}

/// Guessing gives 2.8.
#[test]
fn the_model_learns() {
    assert!(train().unwrap() < 0.3);
}
