//! Generates with SmolLM2 in fp32, on our attention and cache and on candle's own, and times both.
//! It fails unless they pick the same tokens.

mod model;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{self, Llama, LlamaConfig};
use clap::Parser;
use model::{Cache, Model};
use tokenizers::Tokenizer;

const DOWNLOAD: &str = "hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir FOLDER";

#[derive(Parser)]
#[command(about)]
struct Arguments {
    /// Holds the model's config.json, model.safetensors and tokenizer.json
    folder: PathBuf,
    /// The length of the prompt
    #[arg(long, default_value_t = 2048, value_parser = clap::value_parser!(u16).range(64..))]
    prompt_tokens: u16,
    /// How many tokens to generate
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(2..))]
    new_tokens: u16,
}

struct Generated {
    tokens: Vec<u32>,
    prompt: Duration,
    each_token: Duration,
}

fn main() -> Result<()> {
    let Arguments { folder, prompt_tokens, new_tokens } = Arguments::parse();
    let read = |name| {
        let path = folder.join(name);
        fs::read(&path).with_context(|| format!("cannot read {path:?}; get it with `{DOWNLOAD}`"))
    };
    let config = serde_json::from_slice::<LlamaConfig>(&read("config.json")?);
    let config = config.context("config.json is not that of a Llama")?.into_config(false);
    ensure!(config.rope_scaling.is_none(), "config.json has `rope_scaling`; use a model without");
    let (total, most) =
        (usize::from(prompt_tokens) + usize::from(new_tokens), config.max_position_embeddings);
    ensure!(
        total <= most,
        "--prompt-tokens and --new-tokens come to {total}; keep them within {most}"
    );

    let device = if cfg!(feature = "cuda") { Device::new_cuda(0)? } else { Device::Cpu };
    let tokenizer = Tokenizer::from_bytes(read("tokenizer.json")?).map_err(Error::msg)?;
    let prompt = prompt(&tokenizer, prompt_tokens.into())?;
    let weights =
        VarBuilder::from_buffered_safetensors(read("model.safetensors")?, DType::F32, &device)?;
    let generate = |forward: &mut dyn FnMut(&Tensor, usize) -> candle_core::Result<Tensor>| {
        generate(&prompt, new_tokens, &device, forward)
    };

    let (model, cache) = (Model::load(&weights, &config)?, Cache::new(&config, total, &device)?);
    let ours = generate(&mut |tokens, length| model.forward(tokens, length, &cache))?;
    let model = Llama::load(weights, &config)?;
    let mut cache = llama::Cache::new(true, DType::F32, &config, &device)?;
    let theirs = generate(&mut |tokens, length| model.forward(tokens, length, &mut cache))?;

    println!(
        "{prompt_tokens} tokens of prompt and {new_tokens} new ones, in fp32 on {:?}\n",
        device.location()
    );
    for (name, run) in [("flash-attn-hip", &ours), ("candle", &theirs)] {
        let (prompt, each_token) = (run.prompt.as_secs_f64(), run.each_token.as_secs_f64() * 1e3);
        let text = tokenizer.decode(&run.tokens, false).map_err(Error::msg)?;
        println!("{name:14} prompt {prompt:6.2} s, then {each_token:6.1} ms a token: {text:?}");
    }
    ensure!(ours.tokens == theirs.tokens, "the tokens differ");
    println!("\nThe tokens are the same.");
    Ok(())
}

/// A long list, and then a question about its first line.
fn prompt(tokenizer: &Tokenizer, length: usize) -> Result<Vec<u32>> {
    let encode = |text: &str| -> Result<Vec<u32>> {
        Ok(tokenizer.encode(text, false).map_err(Error::msg)?.get_ids().into())
    };
    let things = ["apples", "nails", "books", "candles", "maps", "spoons", "stamps"];
    let line =
        |n: usize| format!("Box {n} holds {} {}.\n", n * 37 % 90 + 2, things[n % things.len()]);
    let list: String = (1..length).map(line).collect();
    let mut tokens =
        encode(&format!("<|im_start|>user\nThe key to the cellar is under the blue pot.\n{list}"))?;
    let question = encode("\nWhere is the key to the cellar?<|im_end|>\n<|im_start|>assistant\n")?;
    tokens.truncate(length.saturating_sub(question.len()));
    Ok([tokens, question].concat())
}

/// Always takes the likeliest token.
fn generate(
    prompt: &[u32],
    count: u16,
    device: &Device,
    forward: &mut dyn FnMut(&Tensor, usize) -> candle_core::Result<Tensor>,
) -> Result<Generated> {
    let mut next = |tokens: &[u32], length| {
        let logits = forward(&Tensor::new(tokens, device)?.unsqueeze(0)?, length)?;
        logits.squeeze(0)?.argmax(0)?.to_scalar::<u32>()
    };
    let start = Instant::now();
    let mut tokens = vec![next(prompt, 0)?];
    let after_prompt = start.elapsed();
    for step in 0..usize::from(count - 1) {
        tokens.push(next(&tokens[step..], prompt.len() + step)?);
    }
    let each_token = (start.elapsed() - after_prompt) / u32::from(count - 1);
    Ok(Generated { tokens, prompt: after_prompt, each_token })
}
