//! Rehearsals of `scripts/gpu-check`, so that a first run on a real GPU is not lost to a typo.

#![cfg(unix)]

mod common;

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs};

/// Stands in for NVIDIA's tool: it runs the program, but its racecheck finds a hazard.
const SANITIZER: &str = r#"#!/bin/sh
[ "$1 $3 $5" = "--tool --error-exitcode --print-limit" ] || exit 64
[ "$2" = racecheck ] && echo "RACECHECK SUMMARY: 1 hazard displayed" && exit "$4"
shift 6
exec "$@"
"#;

/// Stands in for an adapter's tests, which fail on NVIDIA.
const ADAPTER: &str = r#"#!/bin/sh
echo "tested $FLASH_ATTN_HIP_TEST_DEVICE with $# flags"
[ "${FLASH_ATTN_HIP_TEST_DEVICE%:*}" = hip ]
"#;

/// The exit code, the report if one was written, and standard error.
fn gpu_check(device: &str) -> (Option<i32>, Option<String>, String) {
    let folder = tempfile::tempdir().unwrap();
    for (name, script) in
        [("compute-sanitizer", SANITIZER), ("burn-rocm", ADAPTER), ("candle-cuda", ADAPTER)]
    {
        let program = folder.path().join(name);
        fs::write(&program, script).unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/gpu-check"))
        .args(["--binary", env!("CARGO_BIN_EXE_flash-attn-hip"), "--device", device])
        .args(["--adapters", "."])
        .env("PATH", format!("{}:{}", folder.path().display(), env::var("PATH").unwrap()))
        .current_dir(&folder)
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(!errors.contains("Traceback"), "{errors}");
    (output.status.code(), fs::read_to_string(folder.path().join("gpu-check.md")).ok(), errors)
}

fn assert_reports(arch: &str, expected_code: i32, texts: &[&str]) {
    let Some(gpu) = common::simulated(arch) else { return };
    let (code, report, _) = gpu_check(&gpu.id().to_string());
    let report = report.unwrap();
    let adapter = format!("tested {} with 0 flags", gpu.id());
    let always = [
        &adapter,
        "rehearsal",
        "With `--thin --pass=backward`",
        "With `--latent --page-size=64`",
        "ok   random",
        "| 2, 1, 64, 128 | causal | backward | ran |",
        "| 1, 64, 128 | causal | ran | ran |",
    ];
    assert!(always.iter().chain(texts).all(|text| report.contains(text)), "{report}");
    assert_eq!(code, Some(expected_code), "{report}");
    if report.contains("Skipped: they need the wheel") {
        return common::skip("with the Python tests: `scripts/test` installs what they need");
    }
    let named = [
        "Eager inference past the dispatcher: passed",
        "The switch: passed",
        "A process group of one (NCCL or RCCL; gloo on the CPU): passed",
        "A side stream: skipped (it needs PyTorch's tensors on a real GPU)",
    ];
    assert!(named.iter().all(|text| report.contains(text)), "{report}");
}

#[test]
fn a_sound_gpu_passes() {
    assert_reports(
        "gfx950",
        0,
        &["Skipped: ROCm has no sanitizer", "burn-rocm:", "All that ran passed"],
    );
}

#[test]
fn a_sanitizers_finding_fails_and_is_quoted() {
    assert_reports(
        "sm_80",
        1,
        &[
            "compiled 1 of 1 files",
            "memcheck: clean",
            "1 hazard displayed",
            "FAILED: racecheck",
            "FAILED: candle-cuda",
        ],
    );
}

#[test]
fn the_cpu_never_stands_in() {
    let (code, report, errors) = gpu_check("cpu");
    assert_eq!((code, report), (Some(2), None));
    assert!(errors.contains("the device is the CPU\nRun this on a GPU"), "{errors}");
}
