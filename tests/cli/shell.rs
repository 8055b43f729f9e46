//! Runs the command in an empty folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

pub struct Shell {
    folder: TempDir,
}

impl Shell {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `line` holds the arguments, with spaces between them.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flash-attn-hip"));
        command.args(line.split_whitespace()).current_dir(&self.folder);
        command
    }

    /// Runs a script in which `$0` is the command.
    #[cfg(unix)]
    pub fn script(&self, script: &str) -> Output {
        let mut command = Command::new("sh");
        command.args(["-c", script, env!("CARGO_BIN_EXE_flash-attn-hip")]);
        command.current_dir(&self.folder).output().unwrap()
    }

    /// Standard output and standard error of a command that must exit with `code`.
    #[track_caller]
    pub fn exits(&self, line: &str, code: i32) -> (String, String) {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(status.code(), Some(code), "{line}\n{stdout}{stderr}");
        (stdout, stderr)
    }

    /// The report of a command that succeeds without a warning or a progress bar.
    #[track_caller]
    pub fn text(&self, line: &str) -> String {
        let (stdout, stderr) = self.exits(line, 0);
        assert_eq!(stderr, "", "{line}");
        stdout
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap()
    }

    /// Asserts that a command fails, that its message has all the `words`, and that it writes
    /// nothing else.
    #[track_caller]
    pub fn refuses(&self, line: &str, code: i32, words: &[&str]) {
        let before = self.files();
        let (stdout, stderr) = self.exits(line, code);
        assert!(stderr.starts_with("error: "), "{line}\n{stderr}");
        assert!(words.iter().all(|word| stderr.contains(word)), "{line}\n{stderr}");
        assert_eq!(stdout, "", "{line}");
        assert!(self.files() == before, "{line} changed a file");
    }

    fn files(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        let paths = fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
    }
}
