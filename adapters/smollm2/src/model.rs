//! A Llama whose attention, rotary embedding and cache are one call of ours.

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};
use candle_transformers::models::llama::Config;
use flash_attn_hip_candle::Attention;

const PAGE_SIZE: usize = 256;

pub struct Model {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
}

struct Layer {
    attention_norm: RmsNorm,
    qkv: [Linear; 3],
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
    head_dim: usize,
}

/// For one sequence. A server would hand out the pages of one pool to many.
pub struct Cache {
    /// Each layer's keys and values: `(pages, page_size, kv_heads, dim)`.
    pages: Vec<[Tensor; 2]>,
    table: Tensor,
    cos: Tensor,
    sin: Tensor,
}

impl Model {
    pub fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let (vocabulary, width) = (config.vocab_size, config.hidden_size);
        let embedding = embedding(vocabulary, width, weights.pp("model.embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => Linear::new(embedding.embeddings().clone(), None),
            false => linear_no_bias(width, vocabulary, weights.pp("lm_head"))?,
        };
        let layer = |index| Layer::load(&weights.pp("model.layers").pp(index), config);
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let norm = rms_norm(width, config.rms_norm_eps, weights.pp("model.norm"))?;
        Ok(Self { embedding, layers, norm, head })
    }

    /// The logits of the token after `tokens`, which come after `length` others in the cache.
    pub fn forward(&self, tokens: &Tensor, length: usize, cache: &Cache) -> Result<Tensor> {
        let mut x = self.embedding.forward(tokens)?;
        for (layer, [keys, values]) in self.layers.iter().zip(&cache.pages) {
            let [q, k, v] = layer.project(&x)?;
            let attended = Attention::new(&q, &k, &v)
                .causal(true)
                .common_length(length)
                .block_table(&cache.table)
                .rotary(&cache.cos, &cache.sin)
                .append(keys, values)?;
            x = (layer.output.forward(&attended.flatten_from(2)?)? + x)?;
            x = (layer.mlp(&x)? + x)?;
        }
        let last = x.i((.., tokens.dim(1)? - 1))?.contiguous()?;
        self.head.forward(&self.norm.forward(&last)?)
    }
}

impl Layer {
    fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let (width, inner, head_dim) =
            (config.hidden_size, config.intermediate_size, head_dim(config));
        let kv_width = config.num_key_value_heads * head_dim;
        let linear = |name: &str, from, to| linear_no_bias(from, to, weights.pp(name));
        let norm = |name: &str| rms_norm(width, config.rms_norm_eps, weights.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            qkv: [
                linear("self_attn.q_proj", width, width)?,
                linear("self_attn.k_proj", width, kv_width)?,
                linear("self_attn.v_proj", width, kv_width)?,
            ],
            output: linear("self_attn.o_proj", width, width)?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear("mlp.gate_proj", width, inner)?,
            up: linear("mlp.up_proj", width, inner)?,
            down: linear("mlp.down_proj", inner, width)?,
            head_dim,
        })
    }

    /// Queries, keys and values: `(batch, seq, heads, dim)`.
    fn project(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        let (x, (batch, seq, _)) = (self.attention_norm.forward(x)?, x.dims3()?);
        let heads = |linear: &Linear| linear.forward(&x)?.reshape((batch, seq, (), self.head_dim));
        Ok([heads(&self.qkv[0])?, heads(&self.qkv[1])?, heads(&self.qkv[2])?])
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.mlp_norm.forward(x)?;
        self.down.forward(&(self.gate.forward(&x)?.silu()? * self.up.forward(&x)?)?)
    }
}

impl Cache {
    pub fn new(config: &Config, tokens: usize, device: &Device) -> Result<Self> {
        let (count, dim) = (tokens.div_ceil(PAGE_SIZE), head_dim(config));
        let shape = (count, PAGE_SIZE, config.num_key_value_heads, dim);
        let zeros = || Tensor::zeros(shape, DType::F32, device);
        let pages = (0..config.num_hidden_layers).map(|_| Ok([zeros()?, zeros()?]));
        // Any order will do.
        let table = Tensor::from_iter((0..count as u32).rev(), device)?.unsqueeze(0)?;

        let frequency =
            |element: usize| config.rope_theta.powf(element as f32 / dim as f32).recip();
        let frequencies = Tensor::from_iter((0..dim).step_by(2).map(frequency), device)?;
        let slots = Tensor::arange(0.0, tokens as f32, device)?.unsqueeze(1)?;
        let angles = slots.broadcast_mul(&frequencies)?;
        Ok(Self {
            pages: pages.collect::<Result<_>>()?,
            table,
            cos: angles.cos()?,
            sin: angles.sin()?,
        })
    }
}

fn head_dim(config: &Config) -> usize {
    config.hidden_size / config.num_attention_heads
}
