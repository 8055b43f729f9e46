//! Paths that name something other than a plain file.

use std::fs::File;
use std::io;
use std::os::windows::io::AsHandle;
use std::path::{self, Component, Path, Prefix};

/// Windows has no names for the standard streams.
pub fn behind(_: impl AsHandle, _: &Path) -> Option<File> {
    None
}

/// In full, the names of devices such as `NUL` start with `\\.\`, as those of pipes do.
pub fn open_in_place(path: &Path) -> Option<io::Result<File>> {
    let full = path::absolute(path).ok()?;
    let Component::Prefix(prefix) = full.components().next()? else { return None };
    matches!(prefix.kind(), Prefix::DeviceNS(_)).then(|| File::options().write(true).open(path))
}
