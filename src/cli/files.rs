//! Reading and replacing whole files.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use tempfile::Builder;

use crate::cli::failure::{Failure, Result};
use crate::machine::files::{behind, open_in_place};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path)
        .map_err(|error| Failure::Input(format!("cannot read {}: {error}", path.display())))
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
    if let Some(special) = open_in_place(path) {
        return write(&special?);
    }
    let behind_links = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let (folder, drafts) = (behind_links.parent().unwrap_or(Path::new(".")), Builder::new());
    let draft = match fs::metadata(path) {
        // Nobody else may open the draft until it has the old file's permissions.
        Ok(old) => drafts.tempfile_in(folder).and_then(|private| {
            private.as_file().set_permissions(old.permissions()).map(|()| private)
        })?,
        Err(_) => drafts.make_in(folder, |draft| File::create_new(draft))?,
    };
    write(draft.as_file())?;
    draft.as_file().sync_all()?;
    draft.persist(&behind_links)?;
    Ok(())
}
