//! Paths that name something other than a plain file.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

/// The file or pipe behind a standard stream, if `path` names the same. Terminals and `/dev/null`
/// do not count, since nobody reads a file back from them.
pub fn behind(stream: impl AsFd, path: &Path) -> Option<File> {
    let file = File::from(stream.as_fd().try_clone_to_owned().ok()?);
    let (open, named) = (file.metadata().ok()?, fs::metadata(path).ok()?);
    let is_same = (open.dev(), open.ino()) == (named.dev(), named.ino());
    (is_same && !open.file_type().is_char_device()).then_some(file)
}

/// Opens `path` for writing if no other file may be renamed to it. That would put a file in the place
/// of a pipe or a device, or leave whoever holds a descriptor such as `/dev/fd/3` with the old file.
pub fn open_in_place(path: &Path) -> Option<io::Result<File>> {
    let folder = path.parent().and_then(|folder| fs::canonicalize(folder).ok());
    let is_special = fs::metadata(path).is_ok_and(|existing| !existing.is_file())
        || folder.is_some_and(|folder| folder.starts_with("/proc") && folder.ends_with("fd"));
    is_special.then(|| File::create(path))
}
