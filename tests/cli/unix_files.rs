//! `run` among the links, descriptors, permissions and limits of Unix.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use flash_attn_hip::DType;
use flash_attn_hip::conformance::{Inputs, Random, Shape};
use safetensors::SafeTensors;

use crate::common;
use crate::run::{encode, save_inputs, small_inputs};
use crate::shell::Shell;

#[test]
fn results_go_through_a_link_and_replace_earlier_ones() {
    let shell = Shell::new();
    save_inputs(&shell, "in", &small_inputs());
    fs::write(shell.path("out"), "earlier results").unwrap();
    symlink("out", shell.path("link")).unwrap();
    symlink("in", shell.path("input")).unwrap();

    shell.refuses(
        "run in -o input --device cpu",
        2,
        &["--output input", "would replace the input"],
    );
    shell.text("run in -o link --device cpu");
    assert!(shell.path("link").is_symlink());
    let bytes = fs::read(shell.path("out")).unwrap();
    assert_eq!(SafeTensors::deserialize(&bytes).unwrap().len(), 5);
}

#[test]
fn a_file_that_is_written_to_a_descriptor_is_whole_and_holds_nothing_else() {
    let (shell, mut inputs) = (Shell::new(), small_inputs());
    inputs.insert("unknown", inputs["q"].clone());
    save_inputs(&shell, "in", &inputs);
    shell.exits("run in -o expected --device cpu", 0);
    let expected = fs::read(shell.path("expected")).unwrap();

    for (ending, report) in [
        ("-o /dev/stdout", "dq"),
        ("-o /dev/stdout --json", "\"tensors\""),
        ("-o /proc/self/fd/1", "dq"),
        ("-o /dev/stdout 2>&1", ""),
        ("-o /dev/stderr 3>&1 1>&2 2>&3", "dq"),
        ("-o /dev/fd/3 3>&1 1>&2", "dq"),
        ("-o /dev/stdout >file && cat file", "dq"),
        ("-o file >file && cat file", "dq"),
        ("-o /dev/fd/3 3>file 1>&2 && cat <file", "dq"),
    ] {
        let output = shell.script(&format!("cat in | \"$0\" run /dev/stdin --device cpu {ending}"));
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && errors.contains(report), "{ending}: {errors}");
        assert!(output.stdout == expected, "{ending}");
    }
}

#[test]
fn threads_that_cannot_start_change_no_result() {
    let (shell, shape) = (Shell::new(), Shape::new(256, 256, 64).heads(4, 4));
    save_inputs(&shell, "in", &encode(&Inputs::random(DType::BF16, shape, &mut Random::new(0))));
    shell.text("run in -o expected --device cpu");
    for limit in common::ulimit::against_threads() {
        let output = shell.script(&format!("{limit}; exec \"$0\" run in -o out --device cpu"));
        assert!(output.status.success() && output.stderr.is_empty(), "{limit}: {output:?}");
        let [out, expected] = ["out", "expected"].map(|name| fs::read(shell.path(name)).unwrap());
        assert!(out == expected, "{limit}");
        fs::remove_file(shell.path("out")).unwrap();
    }
}

#[test]
fn the_umask_applies_to_a_new_file_and_not_to_a_replaced_one() {
    let shell = Shell::new();
    save_inputs(&shell, "in", &small_inputs());
    let mode_after_a_run = || {
        let output = shell.script("umask 027; exec \"$0\" run in -o out --device cpu");
        assert!(output.status.success(), "{output:?}");
        fs::metadata(shell.path("out")).unwrap().permissions().mode() & 0o777
    };
    assert_eq!(mode_after_a_run(), 0o640);
    for mode in [0o664, 0o600] {
        fs::set_permissions(shell.path("out"), fs::Permissions::from_mode(mode)).unwrap();
        assert_eq!(mode_after_a_run(), mode);
    }
}

#[test]
fn a_write_that_fails_or_is_killed_halfway_keeps_the_earlier_results() {
    // Beyond this limit a write fails if the signal is ignored, and else the signal kills.
    for (signal, code) in [("trap '' XFSZ;", Some(3)), ("", None)] {
        let shell = Shell::new();
        save_inputs(&shell, "in", &small_inputs());
        fs::write(shell.path("out"), "earlier results").unwrap();
        let script =
            format!("{signal} ulimit -c 0; ulimit -f 1; exec \"$0\" run in -o out --device cpu");
        let output = shell.script(&script);
        assert_eq!(output.status.code(), code, "{output:?}");
        assert_eq!(fs::read(shell.path("out")).unwrap(), b"earlier results");
        if code.is_some() {
            assert!(output.stderr.starts_with(b"error: cannot write out"), "{output:?}");
            assert_eq!(fs::read_dir(shell.path("")).unwrap().count(), 2, "a draft is left");
        }
    }
}
