//! Why a command ends early, and its exit code.

use std::fmt::Display;
use std::path::Path;

use crate::Error;
use crate::cli::console::Console;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    /// The device ran the calls, and some results are wrong.
    Check(String),
    /// The command line or the input file is wrong.
    Input(String),
    /// The request is sound, but the device or the file system cannot serve it.
    System(String),
    /// Nobody reads standard output any more.
    ClosedPipe,
}

impl Failure {
    pub fn cannot_write(path: &Path, cause: impl Display) -> Self {
        Self::System(format!("cannot write {}: {cause}", path.display()))
    }

    pub fn report(self, console: &Console) -> u8 {
        let (code, message) = match self {
            Self::Check(message) => (1, message),
            Self::Input(message) => (2, message),
            Self::System(message) => (3, message),
            // What a shell reports for SIGPIPE. Not 0: an unfinished `check` has not passed.
            Self::ClosedPipe => return 141,
        };
        console.note(format_args!("error: {message}"));
        code
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidArgument { .. } => Self::Input(error.to_string()),
            _ => Self::System(error.to_string()),
        }
    }
}
