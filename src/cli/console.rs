//! Everything that is printed: text or JSON on standard output, the rest on standard error.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::cli::failure::{Failure, Result};
use crate::machine::files;

pub struct Console {
    json: bool,
    /// Whether each is free for text, and not where a file is written.
    has_stdout: bool,
    has_stderr: bool,
    progress: ProgressBar,
}

impl Console {
    pub fn new(json: bool) -> Self {
        Self { json, has_stdout: true, has_stderr: true, progress: ProgressBar::hidden() }
    }

    /// A console that prints nothing into `file`, which may be `/dev/stdout` or the like. In that
    /// case the report goes to standard error.
    pub fn avoiding(&self, file: &Path) -> Self {
        Self {
            json: self.json,
            has_stdout: files::behind(io::stdout(), file).is_none(),
            has_stderr: files::behind(io::stderr(), file).is_none(),
            progress: self.progress.clone(),
        }
    }

    /// Prints a line of the text report, unless JSON was asked for.
    pub fn text(&self, line: impl Display) -> Result<()> {
        if self.json { Ok(()) } else { self.print(line.to_string().trim_end_matches(' ')) }
    }

    /// Prints the JSON report, if it was asked for.
    pub fn json(&self, report: &serde_json::Value) -> Result<()> {
        self.progress.finish_and_clear();
        if self.json { self.print(format_args!("{report:#}")) } else { Ok(()) }
    }

    /// Prints a line on standard error. If that fails, there is nowhere left to say so.
    pub fn note(&self, line: impl Display) {
        if self.has_stderr {
            let _ = self.progress.suspend(|| writeln!(io::stderr(), "{line}"));
        }
    }

    /// Shows a progress bar, if standard error is a terminal.
    pub fn start_progress(&self, steps: usize) {
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {wide_msg}");
        self.progress.set_style(style.expect("the template is valid"));
        self.progress.set_length(steps as u64);
        self.progress.set_draw_target(ProgressDrawTarget::stderr());
    }

    /// Does one step of the progress bar.
    pub fn step<T>(&self, name: impl Display, work: impl FnOnce() -> T) -> T {
        self.progress.set_message(name.to_string());
        let result = work();
        self.progress.inc(1);
        result
    }

    fn print(&self, line: impl Display) -> Result<()> {
        if !self.has_stdout {
            self.note(line);
            return Ok(());
        }
        let written = self.progress.suspend(|| writeln!(io::stdout(), "{line}"));
        written.map_err(|error| match error.kind() {
            ErrorKind::BrokenPipe => Failure::ClosedPipe,
            _ => Failure::System(format!("cannot write to standard output: {error}")),
        })
    }
}

/// A cell of a table: the value, or a dash if there is none.
pub fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "-".into(), show)
}
