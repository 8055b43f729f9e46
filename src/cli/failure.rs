//! Why a command ends early, and its exit code.

use std::fmt::Display;
use std::path::Path;

use crate::Error;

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

    /// The exit code, and what to print.
    pub fn outcome(self) -> (u8, Option<String>) {
        match self {
            Self::Check(message) => (1, Some(message)),
            Self::Input(message) => (2, Some(message)),
            Self::System(message) => (3, Some(message)),
            // What a shell reports for SIGPIPE. Not 0: an unfinished `check` has not passed.
            Self::ClosedPipe => (141, None),
        }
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
