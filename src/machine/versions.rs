//! Files and folders whose names hold a version.

use std::fs;
use std::path::{Path, PathBuf};

/// The entries of `folder` whose names start with `prefix`, by the numbers that follow it.
pub fn newest_first(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let versioned = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let version = name.to_str()?.strip_prefix(prefix)?.split(['.', '_']);
        Some((version.filter_map(|part| part.parse().ok()).collect(), entry.path()))
    };
    let mut found: Vec<(Vec<u64>, PathBuf)> =
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(versioned).collect();
    found.sort_unstable();
    found.into_iter().rev().map(|(_, path)| path).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_version_comes_first_however_high() {
        for (prefix, expected) in [
            ("libamdhip64.so", ["libamdhip64.so.12", "libamdhip64.so.7", "libamdhip64.so.6.4"]),
            ("amdhip64", ["amdhip64_12.dll", "amdhip64_7.dll", "amdhip64.dll"]),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let paths = expected.map(|name| folder.path().join(name));
            for path in paths.iter().chain([&folder.path().join("libhsa.so.99")]) {
                fs::write(path, "").unwrap();
            }
            assert_eq!(newest_first(folder.path(), prefix), paths);
        }
    }
}
