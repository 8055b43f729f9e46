//! `bench`: time, speed, memory and error, beside unfused attention.

mod accuracy;
mod args;
mod decode;
mod fused;
mod latent;
mod report;
mod shapes;
mod sparse;
mod timing;
mod unfused;
mod variant;

use std::time::Duration;

pub use args::Args;

use crate::DeviceId;
use crate::cli::console::Console;
use crate::cli::failure::{Failure, Result};
use crate::cli::pool;
use crate::conformance::Shape;
use accuracy::Accuracy;
use args::PassFlag;
use fused::Fused;
use report::{Report, Row};
use variant::Variant;

/// A pass over whole sequences.
#[derive(Clone, Copy, PartialEq, Eq)]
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

    /// The customary count: two products forward and five backward, over the visible scores.
    fn operations(self, shape: Shape, variant: &Variant) -> f64 {
        let [over_keys, over_values] = match self {
            Self::Forward => [1, 1],
            Self::Backward => [3, 2],
        };
        let depth = over_keys * shape.head_dim + over_values * variant.value_dim(shape.head_dim);
        2.0 * depth as f64 * variant.visible_scores(shape)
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
    args.check()?;
    pool::start(args.threads)?;
    let stream = args.device.open()?;
    let device = stream.device();
    if args.threads.is_some() && !args.has_baseline() && device.id() != DeviceId::Cpu {
        let message =
            "--threads does nothing on a GPU where unfused attention is not timed; drop it";
        return Err(Failure::Input(message.into()));
    }
    let dtypes = args.dtypes(device)?;
    let passes = args.passes();
    let shapes = if passes.is_empty() { Vec::new() } else { args.shapes(&stream, dtypes[0])? };
    let steps = if args.has(PassFlag::Decode) { args.decode_shapes(device)? } else { Vec::new() };

    let mut report = Report::new(console, device.info(), args, &dtypes);
    console.start_progress((shapes.len() * passes.len() + steps.len()) * dtypes.len());
    for shape in shapes {
        let baseline = if args.has_baseline() { unfused::measure(shape, &passes)? } else { None };
        for &dtype in &dtypes {
            let mut fused = Fused::new(&stream, shape, dtype, args)?;
            for (index, &pass) in passes.iter().enumerate() {
                let step = format!("{dtype} {}, {shape}", pass.name());
                let cost = console.step(step, || fused.measure(pass))?;
                let accuracy =
                    if args.has_error() { fused.accuracy(pass)? } else { Accuracy::default() };
                let unfused = baseline.as_ref().map(|costs| costs[index]);
                let backward = fused.backward_name().filter(|_| pass == Pass::Backward);
                report.add(Row { shape, dtype, pass, backward, cost, accuracy, unfused })?;
            }
        }
    }
    for shape in steps {
        for &dtype in &dtypes {
            let measure = if args.cache.latent { latent::measure } else { decode::measure };
            let measure = || measure(&stream, shape, dtype, args);
            report.add_decode(console.step(format!("{dtype} decode, {shape}"), measure)?)?;
        }
    }
    report.finish()
}

/// The inputs are drawn in float64, into arrays that would abort if there were no room. So this asks
/// first, for each of them and a copy.
fn check_room_to_draw(shape: &[usize]) -> crate::Result<()> {
    let elements = shape.iter().copied().fold(2, usize::saturating_mul);
    crate::device::host_memory::room_for::<f64>(elements)
        .map(|room| drop(std::hint::black_box(room)))
}
