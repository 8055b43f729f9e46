//! The `flash-attn-hip` command, run as a user runs it.

#![cfg(feature = "cli")]

mod bench;
mod check;
#[path = "../common/mod.rs"]
mod common;
mod doctor;
mod kernels;
mod manual;
mod rocminfo;
mod run;
mod shell;
mod stable;
#[cfg(unix)]
mod unix_files;
#[cfg(windows)]
mod windows;

use std::io;

use flash_attn_hip::Device;

use shell::Shell;

const SMALL_BENCH: &str = "bench --device cpu --seq 16 --head-dim 8 --dtype fp32 --pass forward";

#[test]
fn every_help_page_has_examples() {
    for command in ["", "run", "check", "bench", "doctor", "kernels"] {
        let help = Shell::new().text(&format!("{command} --help"));
        assert!(help.contains(&format!("Examples:\n  flash-attn-hip {command}")), "{help}");
    }
}

#[test]
fn an_option_of_another_command_is_refused() {
    Shell::new().refuses("kernels --device cpu", 2, &["--device"]);
    Shell::new().refuses("check --causal", 2, &["--causal"]);
}

#[test]
fn a_missing_gpu_is_an_error_and_never_the_cpu() {
    let shell = Shell::new();
    run::save_inputs(&shell, "in", &run::small_inputs());
    // Beside other GPUs the index is the user's mistake; without any, the machine is at fault.
    let has_gpus = Device::list().is_ok_and(|devices| devices.len() > 1);
    let code = if has_gpus { 2 } else { 3 };
    for command in ["check", "bench", "run in -o out"] {
        shell.refuses(&format!("{command} --device hip:999"), code, &["GPU"]);
        shell.refuses(&format!("{command} --device gpu"), 2, &["--device", "\"gpu\"", "hip:0"]);
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly_and_not_as_a_success() {
    for line in ["check --device cpu --only one-key", SMALL_BENCH] {
        for format in ["", "--json"] {
            let (reader, writer) = io::pipe().unwrap();
            drop(reader);
            let shell = Shell::new();
            let output =
                shell.command(&format!("{line} {format}")).stdout(writer).output().unwrap();
            assert_eq!((output.status.code(), &*output.stderr), (Some(141), &[][..]), "{line}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error() {
    let (shell, full) =
        (Shell::new(), std::fs::File::options().write(true).open("/dev/full").unwrap());
    let output = shell.command(SMALL_BENCH).stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(output.stderr.starts_with(b"error: cannot write to standard output"), "{output:?}");
}

#[test]
#[cfg(unix)]
fn where_threads_cannot_start_a_command_works_or_says_so() {
    let shell = Shell::new();
    for limit in common::ulimit::against_threads() {
        let run = |line: &str| {
            let output = shell.script(&format!("{limit}; exec \"$0\" {line}"));
            (output.status.code(), String::from_utf8(output.stderr).unwrap())
        };
        assert_eq!(run(SMALL_BENCH), (Some(0), String::new()), "{limit}");

        let (code, message) = run(&format!("{SMALL_BENCH} --threads 64"));
        assert!(code == Some(3) && message.contains("pass --threads"), "{limit}: {message}");

        // It must run each case again on another number of threads.
        let (code, message) = run("check --device cpu --only one-key");
        let is_refused = code == Some(3) && message.contains("threads cannot be started");
        assert!(code == Some(0) || is_refused, "{limit}: {message}");
    }
}
