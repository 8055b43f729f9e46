//! Reading and replacing whole files.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::cli::failure::{Failure, Result};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path)
        .map_err(|error| Failure::Input(format!("cannot read {}: {error}", path.display())))
}

/// Writes `pieces` so that a reader, or a crash, finds the old contents or all of the new.
pub fn replace(path: &Path, pieces: &[&[u8]]) -> Result<()> {
    try_replace(path, pieces).map_err(|error| Failure::cannot_write(path, error))
}

fn try_replace(path: &Path, pieces: &[&[u8]]) -> io::Result<()> {
    let write = |mut file: &File| pieces.iter().try_for_each(|piece| file.write_all(piece));
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        // A rename would put a file in the place of a pipe or a device.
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
