//! The simulator's GPUs are fixed when a process starts, so a test that needs others runs again.

use std::path::Path;
use std::process::Command;
use std::{env, thread};

/// Set only in the second process, to the path of the log.
const RERUN: &str = "FLASH_ATTN_HIP_TEST_RERUN";

/// Runs `work` in a new process of the current test, with these simulated GPUs. It gets the path
/// of the simulator's log of launches.
pub fn simulating(archs: &str, work: impl FnOnce(&Path)) {
    simulating_with(&[], archs, work);
}

/// The same with options for `scripts/sim`.
pub fn simulating_with(options: &[&str], archs: &str, work: impl FnOnce(&Path)) {
    if let Some(log) = env::var_os(RERUN) {
        return work(log.as_ref());
    }
    if archs.is_empty() || env::var_os("FLASH_SIM_ARCHS").is_none() {
        return super::skip("on simulated GPUs: run it with `scripts/sim`");
    }
    let log = tempfile::NamedTempFile::new().unwrap();
    let test = env::current_exe().unwrap();
    let mut command = if cfg!(windows) {
        assert!(options.is_empty(), "Windows has one build of the simulator");
        Command::new(test)
    } else {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/sim"));
        script.args(options).arg(archs).arg(test);
        script
    };
    let output = command
        .env("FLASH_SIM_ARCHS", archs)
        .args(["--exact", "--include-ignored", thread::current().name().unwrap()])
        .env("FLASH_SIM_LAUNCHES", log.path())
        .env(RERUN, log.path())
        .output()
        .unwrap();
    let [report, errors] = [output.stdout, output.stderr].map(|x| String::from_utf8(x).unwrap());
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}{errors}");
}
