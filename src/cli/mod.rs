//! The `flash-attn-hip` command. It is in the library so that the Python wheel can hold it too.

mod bench;
mod check;
mod console;
mod device;
mod doctor;
mod failure;
mod files;
mod kernels;
mod options;
mod pool;
mod run;
mod tensor_file;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use console::Console;
use failure::Failure;

const AFTER_HELP: &str = "\
Examples:
  flash-attn-hip doctor
  flash-attn-hip bench
  flash-attn-hip check --device hip:0
  flash-attn-hip run in.safetensors -o out.safetensors --causal

Exit codes:
  0    success
  1    the device gave wrong results
  2    the command line or the input file is wrong
  3    the device cannot do it, or a result cannot be written
  141  the reader of standard output went away";

/// Exact flash attention, forward and backward, on AMD and NVIDIA GPUs and on CPUs.
#[derive(Parser)]
#[command(version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print one JSON object on standard output, and nothing else there
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Check(check::Args),
    Bench(bench::Args),
    Doctor(doctor::Args),
    Kernels(kernels::Args),
}

/// Runs a command line, which starts with the program's name, and returns the exit code.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    let Cli { command, json } = match Cli::try_parse_from(words) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let console = Console::new(json);
    let outcome = match command {
        Command::Run(args) => run::main(&args, &console),
        Command::Check(args) => check::main(&args, &console),
        Command::Bench(args) => bench::main(&args, &console),
        Command::Doctor(args) => doctor::main(&args, &console),
        Command::Kernels(args) => kernels::main(&args, &console),
    };
    let (code, message) = outcome.map_or_else(Failure::outcome, |()| (0, None));
    if let Some(message) = message {
        console.note(format_args!("error: {message}"));
    }
    code
}
