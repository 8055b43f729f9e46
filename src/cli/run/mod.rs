//! `run`: one attention call on the tensors of a file.

mod inputs;

use std::fs;
use std::path::PathBuf;

use serde_json::{Map, json};

use crate::cli::console::Console;
use crate::cli::device::{self, DeviceFlag};
use crate::cli::failure::{Failure, Result};
use crate::cli::files;
use crate::cli::options::{BackwardFlag, OptionFlags, parse_float};
use crate::cli::tensor_file::{self, TensorFile};
use crate::{Attention, Gradients, Stream};
use inputs::Inputs;

const AFTER_HELP: &str = "\
Tensors in, all fp16, all bf16 or all fp32:
  q               (batch, queries, heads, dim)
  k               (batch, keys, kv_heads, dim), where kv_heads divides heads
  v               (batch, keys, kv_heads, value_dim)
  dout            like out; optional, and asks for the gradients

Optional tensors in:
  bias            (sequences, heads, queries, keys), with 1 to broadcast; like q, or fp32
  mask            shaped like a bias; bool or u8, where false hides a key
  alibi_slopes    (heads,) or (sequences, heads), fp32
  sinks           (heads,), fp32
  dlse            like lse
  cu_seqlens_q, cu_seqlens_k    (sequences + 1,), int32 or int64; the batch is then 1
  used_queries, used_keys       (sequences,), int32 or int64

Tensors out:
  out             (batch, queries, heads, value_dim)
  lse             (batch, heads, queries), fp32
  dq, dk, dv, dbias, dsinks     like their inputs, if there is a dout

Examples:
  flash-attn-hip run in.safetensors -o out.safetensors --causal
  flash-attn-hip run in.safetensors -o out.safetensors --scale 1 --device cpu
  flash-attn-hip run in.safetensors -o out.safetensors --window 1024,0 --dropout 0.1 --seed 7";

/// Compute attention, and its gradients, for the tensors in a safetensors file
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The file that holds q, k, v and any optional tensors
    #[arg(value_name = "IN.safetensors")]
    input: PathBuf,

    /// The file for the results; it is replaced only when they are complete
    #[arg(short, long, value_name = "OUT.safetensors")]
    output: PathBuf,

    #[command(flatten)]
    options: OptionFlags,

    /// Also write `dropout_mask`, (sequences, heads, queries, keys): true where a weight is kept
    #[arg(long, requires = "dropout")]
    dropout_mask: bool,

    /// The factor on q·k, which may be zero or negative [default: 1/sqrt(dim)]
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = parse_float)]
    scale: Option<f32>,

    /// On a GPU, take this backward pass [default: the one that is estimated to be faster]
    #[arg(long, value_name = "NAME")]
    backward: Option<BackwardFlag>,

    /// Give each sequence the same bits as in any other batch
    #[arg(long)]
    batch_invariant: bool,

    #[command(flatten)]
    device: DeviceFlag,
}

pub fn main(args: &Args, console: &Console) -> Result<()> {
    let bytes = files::read(&args.input)?;
    check_output(args)?;
    let console = &console.avoiding(&args.output);
    let file = TensorFile::parse(&args.input, &bytes)?;
    args.options.check(file.has("alibi_slopes"))?;
    if args.backward.is_some() && !file.has("dout") {
        let message = "--backward does nothing without a tensor `dout`; drop it, or add one";
        return Err(Failure::Input(message.into()));
    }
    let mut unused = file.names();
    unused.retain(|name| !inputs::NAMES.contains(name));

    let stream = args.device.open()?;
    let inputs = Inputs::load(&file, &stream)?;
    inputs.check_indices(&file)?;
    if !unused.is_empty() {
        let (unused, known) = (tensor_file::list(&unused), inputs::NAMES.join(", "));
        console.note(format_args!("warning: not using {unused}; `run` reads {known}"));
    }

    let mut attention = args
        .options
        .apply(inputs.attention())
        .batch_invariant(args.batch_invariant)
        .backward_algorithm(BackwardFlag::algorithm(args.backward));
    if let Some(scale) = args.scale {
        attention = attention.scale(scale);
    }
    console.start_progress(2 + usize::from(file.has("dout")));
    let forward = if file.has("dout") { Attention::forward } else { Attention::forward_only };
    let output = console.step("forward", || finished(&stream, forward(&attention, &stream)?))?;
    let backward = |saved| finished(&stream, attention.backward_from(&stream, saved)?);
    let gradients = inputs.saved(&output).map(|saved| console.step("backward", || backward(saved)));
    let gradients = gradients.transpose()?;
    let kept = match args.options.dropout().filter(|_| args.dropout_mask) {
        Some(dropout) => Some(dropout.mask(&stream, inputs.score_shape(&stream)?)?),
        None => None,
    };

    let mut results = vec![("out", &output.out), ("lse", &output.lse)];
    if let Some(Gradients { dq, dk, dv, dbias, dsinks, .. }) = &gradients {
        results.extend([("dq", dq), ("dk", dk), ("dv", dv)]);
        results.extend(dbias.as_ref().map(|dbias| ("dbias", dbias)));
        results.extend(dsinks.as_ref().map(|dsinks| ("dsinks", dsinks)));
    }
    results.extend(kept.as_ref().map(|kept| ("dropout_mask", kept)));
    console.step("writing", || tensor_file::save(&args.output, &results, &stream))?;

    let (info, path) = (stream.device().info(), args.output.display());
    console.text(format_args!("Ran on {} and wrote {path}:", device::describe(&info)))?;
    let width = results.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let mut tensors = Map::new();
    for (name, tensor) in results {
        let (dtype, shape) = (tensor.dtype().name(), tensor.shape());
        console.text(format_args!("  {name:width$}  {dtype:4}  {shape:?}"))?;
        tensors.insert(name.into(), json!({ "dtype": dtype, "shape": shape }));
    }
    console.json(&json!({ "device": device::to_json(&info), "tensors": tensors, "unused": unused }))
}

/// Waits for the kernels that fill `results`, so that the progress bar shows the pass that runs.
fn finished<T>(stream: &Stream, results: T) -> Result<T> {
    stream.synchronize()?;
    Ok(results)
}

/// Finds a mistake in `-o` before the work and not after it.
fn check_output(Args { input, output, .. }: &Args) -> Result<()> {
    let folder = output.parent().filter(|folder| !folder.as_os_str().is_empty());
    let resolved = |path| fs::canonicalize(path).ok();
    let problem = if output.is_dir() {
        "is a folder; name a file in it"
    } else if folder.is_some_and(|folder| !folder.is_dir()) {
        "is in a folder that does not exist; create the folder first"
    } else if resolved(output).is_some_and(|output| Some(output) == resolved(input)) {
        "would replace the input; name another file"
    } else {
        return Ok(());
    };
    Err(Failure::Input(format!("--output {} {problem}", output.display())))
}
