//! `bench`: time, speed, memory and error, beside unfused attention.

mod fused;
mod report;
mod timing;
mod unfused;

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use flash_attn_hip::conformance::{FLOAT_DTYPES, Shape};
use flash_attn_hip::{DType, Device, DeviceId, Stream, Workload};

use crate::console::Console;
use crate::device::{self, DeviceFlag};
use crate::failure::{Failure, Result};
use fused::Fused;
use report::{Report, Row};

const AFTER_HELP: &str = "\
Flags that take a LIST take values with commas between them; every combination is run.

Examples:
  flash-attn-hip bench
  flash-attn-hip bench --seq 1024,4096 --head-dim 128 --dtype bf16 --causal
  flash-attn-hip bench --device cpu --threads 4 --pass forward --no-baseline --no-error --json";

/// Measure time, TFLOP/s, memory and error, beside unfused attention
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Sequences in a call [default: 1 on the CPU, 2 on a GPU]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,

    /// Queries in a sequence [default: two lengths that suit the speed of the device]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    seq: Vec<NonZeroUsize>,

    /// Keys in a sequence [default: as many as queries]
    #[arg(long, value_name = "N")]
    kv_seq: Option<NonZeroUsize>,

    /// Query heads [default: 8 on the CPU, 16 on a GPU]
    #[arg(long, value_name = "N")]
    heads: Option<NonZeroUsize>,

    /// Key and value heads [default: as many as query heads]
    #[arg(long, value_name = "N")]
    kv_heads: Option<NonZeroUsize>,

    /// Head dims
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "64,128")]
    head_dim: Vec<NonZeroUsize>,

    /// Hide later keys
    #[arg(long)]
    causal: bool,

    /// Dtypes [default: all that the device supports]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = dtype_parser())]
    dtype: Vec<DType>,

    /// Passes
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "forward,backward")]
    pass: Vec<Pass>,

    /// CPU threads, for the device `cpu` and for the baseline [default: one per processor]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// Do not time unfused attention
    #[arg(long)]
    no_baseline: bool,

    /// Do not compare the results with float64 attention
    #[arg(long)]
    no_error: bool,

    #[command(flatten)]
    device: DeviceFlag,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Pass {
    Forward,
    Backward,
}

impl Pass {
    fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
        }
    }

    /// The customary count: two products forward and five backward, over the unmasked area.
    fn operations(self, shape: Shape) -> f64 {
        let [batch, queries, heads, dim] = shape.of_q().map(|size| size as f64);
        let keys = shape.keys as f64;
        let diagonal = queries.min(keys);
        let area = if shape.causal { diagonal * (keys - diagonal / 2.0) } else { queries * keys };
        let products = match self {
            Self::Forward => 2.0,
            Self::Backward => 5.0,
        };
        products * 2.0 * batch * heads * area * dim
    }
}

/// What one call takes.
#[derive(Clone, Copy)]
struct Cost {
    time: Duration,
    /// The tensors that it reads and writes, and its working memory.
    bytes: usize,
}

pub fn main(args: &Args, console: &Console) -> Result<()> {
    if let Some(threads) = args.threads {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.get()).build_global();
        pool.map_err(|error| Failure::System(format!("cannot start {threads} threads: {error}")))?;
    }
    let stream = args.device.open()?;
    let device = stream.device();
    if args.threads.is_some() && args.no_baseline && device.id() != DeviceId::Cpu {
        let message = "--threads does nothing on a GPU with --no-baseline; drop one of them";
        return Err(Failure::Input(message.into()));
    }
    let dtypes = args.dtypes(device)?;
    let shapes = args.shapes(&stream, dtypes[0])?;

    let mut report = Report::new(console, device.info(), args);
    console.start_progress(shapes.len() * dtypes.len() * args.pass.len());
    for shape in shapes {
        let baseline = if args.no_baseline { None } else { unfused::measure(shape, &args.pass)? };
        for &dtype in &dtypes {
            let mut fused = Fused::new(&stream, shape, dtype)?;
            for (index, &pass) in args.pass.iter().enumerate() {
                let step = format!("{dtype} {}, {shape}", pass.name());
                let cost = console.step(step, || fused.measure(pass))?;
                let error = if args.no_error { None } else { fused.error(pass)? };
                if !args.no_error && device.id() != DeviceId::Cpu && !fused.heads_agree(pass)? {
                    let message = format!(
                        "heads with equal inputs got unequal results: {dtype} {}, {shape}",
                        pass.name()
                    );
                    return Err(Failure::Check(
                        message + "; run `scripts/gpu-check` and report it",
                    ));
                }
                let unfused = baseline.as_ref().map(|costs| costs[index]);
                report.add(Row { shape, dtype, pass, cost, error, unfused })?;
            }
        }
    }
    report.finish()
}

impl Args {
    /// At least one dtype, each supported at every head dim.
    fn dtypes(&self, device: &Device) -> Result<Vec<DType>> {
        let supports = |&dtype: &DType| {
            self.head_dim
                .iter()
                .try_for_each(|dim| device.supports(Workload::new(dtype, dim.get())))
        };
        let mut dtypes = self.dtype.clone();
        if dtypes.is_empty() {
            dtypes.extend(FLOAT_DTYPES.iter().filter(|dtype| supports(dtype).is_ok()));
        }
        let required = if dtypes.is_empty() { &FLOAT_DTYPES[..] } else { &dtypes };
        required.iter().try_for_each(supports)?;
        Ok(dtypes)
    }

    fn shapes(&self, stream: &Stream, dtype: DType) -> Result<Vec<Shape>> {
        let (batch, heads, longest) = match stream.device().info() {
            info if info.id == DeviceId::Cpu => (1, 8, 2048),
            info if device::is_simulated(&info) => (1, 2, 128),
            _ => (2, 16, 8192),
        };
        let or = |flag: Option<NonZeroUsize>, default| flag.map_or(default, NonZeroUsize::get);
        let (batch, heads) = (or(self.batch, batch), or(self.heads, heads));
        let kv_heads = or(self.kv_heads, heads);
        if !heads.is_multiple_of(kv_heads) {
            let message = format!(
                "--kv-heads {kv_heads} does not divide the {heads} query heads; make --heads a multiple of it"
            );
            return Err(Failure::Input(message));
        }
        let shape = |queries, head_dim: &NonZeroUsize| {
            let (keys, head_dim) = (or(self.kv_seq, queries), head_dim.get());
            Shape { batch, queries, keys, heads, kv_heads, head_dim, causal: self.causal }
        };

        let mut lengths: Vec<_> = self.seq.iter().map(|length| length.get()).collect();
        if lengths.is_empty() {
            let widest = self.head_dim.iter().max().expect("the flag has a default");
            let length = affordable_length(stream, dtype, longest, |length| shape(length, widest))?;
            lengths = vec![length / 4, length];
        }
        let at_length = |length| self.head_dim.iter().map(move |dim| shape(length, dim));
        Ok(lengths.into_iter().flat_map(at_length).collect())
    }
}

/// The largest power of two up to `longest` at which a forward pass is still quick.
fn affordable_length(
    stream: &Stream,
    dtype: DType,
    longest: usize,
    shape: impl Fn(usize) -> Shape,
) -> Result<usize> {
    /// Twice the length takes four times as long.
    const WORTH_DOUBLING: Duration = Duration::from_millis(100);
    let mut length = 128;
    while length < longest
        && Fused::new(stream, shape(length), dtype)?.time(Pass::Forward, 1)? < WORTH_DOUBLING
    {
        length *= 2;
    }
    Ok(length)
}

fn dtype_parser() -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(FLOAT_DTYPES.map(DType::name)).map(|name| {
        FLOAT_DTYPES.into_iter().find(|dtype| dtype.name() == name).expect("it is a possible value")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operations_are_counted_as_published_figures_count_them() {
        let square = Shape::new(1000, 1000, 64).batch(2).heads(8, 2);
        let forward = 4.0 * 2.0 * 8.0 * 1e6 * 64.0;
        assert_eq!(Pass::Forward.operations(square), forward);
        assert_eq!(Pass::Backward.operations(square), 2.5 * forward);
        assert_eq!(Pass::Forward.operations(square.causal()), forward / 2.0);
        assert_eq!(Pass::Forward.operations(Shape::new(10, 100, 1).causal()), 4.0 * 950.0);
        assert_eq!(Pass::Forward.operations(Shape::new(100, 10, 1).causal()), 4.0 * 50.0);
    }
}
