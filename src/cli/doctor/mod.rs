//! `doctor`: what will work on this machine or another, and the fix for what will not.

mod hipinfo;
mod paste;
mod report;
mod rocminfo;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::cli::console::Console;
use crate::cli::failure::{Failure, Result};
use crate::cli::files;
use crate::gpu::doctor::{self, Fault, Finding, Report};
use crate::machine::System;
use rocminfo::Listing;

const EXAMPLES: &str = "\
Examples:
  flash-attn-hip doctor
  flash-attn-hip doctor --rocminfo bug-report.txt
  srun --gpus 1 rocminfo | flash-attn-hip doctor --rocminfo -
  hipInfo | flash-attn-hip doctor --hipinfo -";

/// Show the runtimes and GPUs, whether this build has kernels for them, and how to fix what is wrong
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Judge another machine by the output of its `rocminfo` or `hipInfo`; `-` reads standard input
    #[arg(long, visible_alias = "hipinfo", value_name = "FILE")]
    rocminfo: Option<PathBuf>,
}

pub fn main(args: &Args, console: &Console) -> Result<()> {
    let Some(path) = &args.rocminfo else {
        return report::print(&doctor::this_machine(), None, console);
    };
    let (source, bytes) = read(path)?;
    let text = paste::plain_text(&bytes);
    let mut listing = rocminfo::read(&text);
    // Beside the output of `rocminfo`, that of `hipInfo` is from Linux.
    let is_rocminfo = listing.hsa_version.is_some()
        || listing.runs > 0
        || listing.fault.as_ref().is_some_and(|fault| *fault != Fault::NotInstalledInWindows);
    if let Some(of_hipinfo) = hipinfo::read(&text).filter(|_| !is_rocminfo) {
        listing = of_hipinfo;
    } else if !is_rocminfo && !listing.has_agents && listing.fault.is_none() {
        return Err(not_rocminfo(&source, &text));
    }
    let mut report = doctor::other_machine(listing.system, &listing.gpus, listing.fault.as_ref());
    note_gaps(&listing, &mut report);
    report::print(&report, Some(&listing), console)
}

/// A name for messages, and the contents.
fn read(path: &Path) -> Result<(String, Vec<u8>)> {
    if path != Path::new("-") {
        return Ok((path.display().to_string(), files::read(path)?));
    }
    let mut bytes = Vec::new();
    let unreadable = |error| Failure::Input(format!("cannot read standard input: {error}"));
    io::stdin().read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(("standard input".into(), bytes))
}

fn not_rocminfo(source: &str, text: &str) -> Failure {
    let reason = if text.trim().is_empty() {
        "is empty"
    } else {
        "is not the output of rocminfo or hipInfo"
    };
    let hint = doctor::archs_to_build(rocminfo::chips_mentioned(text)).map(|archs| {
        format!("\nIf the chips that it mentions are the GPUs, use FLASH_ATTN_HIP_ARCHS={archs}.")
    });
    let hint = hint.unwrap_or_default();
    let fix = get_all(System::Linux);
    Failure::Input(format!(
        "no GPU is listed in {source}, which {reason}; {fix} (on Windows, hipInfo's){hint}"
    ))
}

fn get_all(system: System) -> String {
    let lister = system.lister();
    format!("run `{lister} > {lister}.txt` on the machine with the GPU, and pass all of its output")
}

/// Says where the text leaves the verdict in doubt.
fn note_gaps(listing: &Listing, report: &mut Report) {
    if listing.unnamed_gpus > 0 {
        let what =
            format!("the text lacks the architecture of {} of its GPUs", listing.unnamed_gpus);
        report.add(Finding::note(what, get_all(listing.system)));
    } else if listing.fault.is_none() && !listing.is_whole {
        let what = "the text is only a part of the output, so GPUs may be missing or misnumbered";
        report.add(Finding::note(what, get_all(listing.system)));
    } else if listing.fault.is_none() && listing.gpus.is_empty() {
        report.add(Finding::note(
            "rocminfo found no GPU, only other agents",
            "on a cluster, run it in a job that has a GPU; in a container, pass --device /dev/kfd \
             --device /dev/dri; and check ROCR_VISIBLE_DEVICES",
        ));
    }
    if listing.runs > 1 {
        let what =
            format!("the text holds {} listings, and the GPUs of all are shown", listing.runs);
        report.add(Finding::note(what, "pass one at a time for a machine's device numbers"));
    }
    if listing.gpus.is_empty() && !listing.is_whole {
        report.default_device = None;
    }
}
