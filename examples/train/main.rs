//! Trains a small transformer three times from one seed: with the float64 reference, and with flash
//! attention in bf16 and fp16. Writes the loss curves as an SVG.
//!
//! ```text
//! cargo run --release --example train -- --output loss.svg
//! ```

mod attention;
mod model;
mod plot;
mod task;
mod training;

use std::error::Error;
use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use flash_attn_hip::{Device, DeviceId, Stream, bf16, f16};

use attention::{Exact, Flash};
use training::{largest_gap, train};

/// Train a small transformer with flash attention and with float64 attention, and plot the losses
#[derive(Parser)]
struct Args {
    /// `cpu`, `hip:N` or `cuda:N` [default: the largest usable GPU, or the CPU if there is no GPU]
    #[arg(long)]
    device: Option<DeviceId>,

    /// Steps in each run
    #[arg(long, default_value = "300")]
    steps: NonZeroUsize,

    /// Fixes the first weights and the data
    #[arg(long, default_value = "0")]
    seed: u64,

    /// The file for the plot
    #[arg(short, long, default_value = "loss.svg")]
    output: PathBuf,
}

fn main() -> ExitCode {
    if let Err(error) = compare(Args::parse()) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn compare(Args { device, steps, seed, output }: Args) -> Result<(), Box<dyn Error>> {
    let device = device.map_or_else(Device::best, Device::open)?;
    let (stream, info, steps) = (Stream::new(&device)?, device.info(), steps.get());
    let title = format!("A two-layer transformer, with attention on {} ({})", info.name, info.arch);
    println!("{title}");

    let reference = train(&Exact, steps, seed)?;
    println!("float64: the loss goes from {:.4} to {:.4}", reference[0], reference[steps - 1]);
    let runs = [
        ("bf16", train(&Flash::<bf16>::new(&stream), steps, seed)?),
        ("fp16", train(&Flash::<f16>::new(&stream), steps, seed)?),
    ];
    for (dtype, losses) in &runs {
        let (last, gap) = (losses[steps - 1], largest_gap(losses, &reference));
        println!("{dtype}:    it ends at {last:.4}, and stays within {gap:.4} of float64");
    }

    fs::write(&output, plot::svg(&title, &reference, &runs)?)
        .map_err(|error| format!("cannot write {}: {error}", output.display()))?;
    println!("Wrote {}", output.display());
    Ok(())
}
