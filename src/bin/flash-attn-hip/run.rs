//! `run`: one attention call on the tensors of a file.

use std::fs;
use std::path::PathBuf;

use flash_attn_hip::{Attention, Gradients, Stream};
use serde_json::{Map, json};

use crate::console::Console;
use crate::device::{self, DeviceFlag};
use crate::failure::{Failure, Result};
use crate::tensor_file::{self, TensorFile};

const AFTER_HELP: &str = "\
Tensors in, all fp16, all bf16 or all fp32:
  q       (batch, queries, heads, dim)
  k, v    (batch, keys, kv_heads, dim), where kv_heads divides heads
  dout    like q; optional, and asks for the gradients

Tensors out:
  out     like q
  lse     (batch, heads, queries), fp32
  dq, dk, dv    like q, k and v, if there is a dout

Examples:
  flash-attn-hip run in.safetensors -o out.safetensors --causal
  flash-attn-hip run in.safetensors -o out.safetensors --scale 1 --device cpu";

const INPUTS: [&str; 4] = ["q", "k", "v", "dout"];

/// Compute attention, and its gradients, for the tensors in a safetensors file
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The file that holds q, k, v and optionally dout
    #[arg(value_name = "IN.safetensors")]
    input: PathBuf,

    /// The file for the results; it is replaced only when they are complete
    #[arg(short, long, value_name = "OUT.safetensors")]
    output: PathBuf,

    /// Hide later keys: query i sees the keys up to i + keys - queries
    #[arg(long)]
    causal: bool,

    /// The factor on q·k, which may be zero or negative [default: 1/sqrt(dim)]
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = parse_scale)]
    scale: Option<f32>,

    #[command(flatten)]
    device: DeviceFlag,
}

pub fn main(args: &Args, console: &Console) -> Result<()> {
    let bytes = tensor_file::read(&args.input)?;
    check_output(args)?;
    let file = TensorFile::parse(&args.input, &bytes)?;
    let unused: Vec<_> = file.names().into_iter().filter(|name| !INPUTS.contains(name)).collect();

    let stream = args.device.open()?;
    let (q, k, v) = (file.load("q", &stream)?, file.load("k", &stream)?, file.load("v", &stream)?);
    let dout = file.names().contains(&"dout").then(|| file.load("dout", &stream)).transpose()?;
    if !unused.is_empty() {
        let unused = tensor_file::list(&unused);
        console.note(format_args!("warning: not using {unused}; `run` reads q, k, v and dout"));
    }

    let mut attention = Attention::new(&q, &k, &v).causal(args.causal);
    if let Some(scale) = args.scale {
        attention = attention.scale(scale);
    }
    console.start_progress(2 + usize::from(dout.is_some()));
    let output = console.step("forward", || finished(&stream, attention.forward(&stream)?))?;
    let backward = |dout| finished(&stream, attention.backward(&stream, &output, &dout)?);
    let gradients = dout.map(|dout| console.step("backward", || backward(dout))).transpose()?;
    let mut results = vec![("out", &output.out), ("lse", &output.lse)];
    if let Some(Gradients { dq, dk, dv, .. }) = &gradients {
        results.extend([("dq", dq), ("dk", dk), ("dv", dv)]);
    }
    console.step("writing", || tensor_file::save(&args.output, &results, &stream))?;

    let (info, path) = (stream.device().info(), args.output.display());
    console.text(format_args!("Ran on {} and wrote {path}:", device::describe(&info)))?;
    let mut tensors = Map::new();
    for (name, tensor) in results {
        let (dtype, shape) = (tensor.dtype().name(), tensor.shape());
        console.text(format_args!("  {name:3}  {dtype}  {shape:?}"))?;
        tensors.insert(name.into(), json!({ "dtype": dtype, "shape": shape }));
    }
    console.json(&json!({ "device": device::to_json(&info), "tensors": tensors, "unused": unused }))
}

/// Waits for the kernels that fill `results`, so that the progress bar shows the pass that runs.
fn finished<T>(stream: &Stream, results: T) -> Result<T> {
    stream.synchronize()?;
    Ok(results)
}

/// Refuses what fp32 would silently turn into zero or infinity.
fn parse_scale(text: &str) -> Result<f32, &'static str> {
    let exact: f64 = text.parse().map_err(|_| "expected a number, such as 0.125")?;
    match exact as f32 {
        0.0 if exact != 0.0 => Err("it is too small for fp32; use 0 or a larger magnitude"),
        scale if scale.is_infinite() => Err("it is too large for fp32; use a smaller magnitude"),
        scale => Ok(scale),
    }
}

/// Finds a mistake in `-o` before the work and not after it.
fn check_output(Args { input, output, .. }: &Args) -> Result<()> {
    let folder = output.parent().filter(|folder| !folder.as_os_str().is_empty());
    let resolved = |path| fs::canonicalize(path).ok();
    let problem = if output.is_dir() {
        "is a folder; name a file in it"
    } else if folder.is_some_and(|folder| !folder.is_dir()) {
        "is in a folder that does not exist; create the folder first"
    } else if output.exists() && resolved(output) == resolved(input) {
        "would replace the input; name another file"
    } else {
        return Ok(());
    };
    Err(Failure::Input(format!("--output {} {problem}", output.display())))
}
