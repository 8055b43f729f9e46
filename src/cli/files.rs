//! Reading and replacing whole files.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use crate::cli::failure::{Failure, Result};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path)
        .map_err(|error| Failure::Input(format!("cannot read {}: {error}", path.display())))
}

/// The file or pipe behind a standard stream, if `path` names the same. Terminals and `/dev/null`
/// do not count, since nobody reads a file back from them.
pub fn behind(stream: impl AsFd, path: &Path) -> Option<File> {
    let file = File::from(stream.as_fd().try_clone_to_owned().ok()?);
    let (open, named) = (file.metadata().ok()?, fs::metadata(path).ok()?);
    let is_same = (open.dev(), open.ino()) == (named.dev(), named.ino());
    (is_same && !open.file_type().is_char_device()).then_some(file)
}

/// Writes `pieces` so that a reader, or a crash, finds the old contents or all of the new. A pipe, a
/// device or a file that the caller has opened for us is written in place.
pub fn replace(path: &Path, pieces: &[&[u8]]) -> Result<()> {
    try_replace(path, pieces).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe if behind(io::stdout(), path).is_some() => Failure::ClosedPipe,
        _ => Failure::cannot_write(path, error),
    })
}

fn try_replace(path: &Path, pieces: &[&[u8]]) -> io::Result<()> {
    let write = |mut file: &File| pieces.iter().try_for_each(|piece| file.write_all(piece));
    // These may be sockets, which cannot be opened by name.
    if let Some(stream) = behind(io::stdout(), path).or_else(|| behind(io::stderr(), path)) {
        return write(&stream);
    }
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) || names_a_descriptor(path) {
        // A rename would put a file in the place of a pipe or a device, or leave whoever holds the
        // descriptor with the old file.
        return write(&File::create(path)?);
    }
    let behind_links = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let folder = behind_links.parent().unwrap_or(Path::new("."));
    let kept = existing.map(|old| old.permissions());
    let permissions = kept.clone().unwrap_or(Permissions::from_mode(0o666));
    let draft = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    if let Some(kept) = kept {
        // Creating the draft has applied the umask to them.
        draft.as_file().set_permissions(kept)?;
    }
    write(draft.as_file())?;
    draft.as_file().sync_all()?;
    draft.persist(&behind_links)?;
    Ok(())
}

/// Whether `path` is like `/dev/fd/3`.
fn names_a_descriptor(path: &Path) -> bool {
    let folder = path.parent().and_then(|folder| fs::canonicalize(folder).ok());
    folder.is_some_and(|folder| folder.starts_with("/proc") && folder.ends_with("fd"))
}
