//! `doctor` on this machine.

use std::{env, fs};

use flash_attn_hip::{Device, DeviceId};
use serde_json::{Value, json};

use crate::common;
use crate::shell::Shell;

/// The report with these variables set. Whatever it finds, the command succeeds.
pub fn examine(variables: &[(&str, &str)]) -> Value {
    let shell = Shell::new();
    let output = shell.command("doctor --json").envs(variables.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn it_agrees_with_the_library() {
    let (report, text) = (examine(&[]), Shell::new().text("doctor"));
    let best = Device::best().ok().map(|device| device.id().to_string());
    assert_eq!(report["default_device"], json!(best));
    let listed = Device::list().unwrap_or_default();
    let gpus: Vec<_> = listed.iter().filter(|info| info.id != DeviceId::Cpu).collect();
    let devices = report["devices"].as_array().unwrap();
    assert_eq!(devices.len(), gpus.len(), "{report}");
    assert_eq!(text.contains("No GPU was found"), gpus.is_empty(), "{text}");
    for (device, info) in devices.iter().zip(gpus) {
        assert_eq!(
            (&device["id"], &device["arch"]),
            (&json!(info.id.to_string()), &json!(info.arch))
        );
        assert!(text.contains(&format!("\n{:7} {} ", info.id, info.arch)), "{text}");
    }
}

#[test]
fn it_names_the_runtime_and_prefers_the_card_to_the_integrated_gpu() {
    if common::simulated("gfx1101").is_none() {
        return;
    }
    let report = examine(&[("FLASH_SIM_ARCHS", "gfx1036,gfx1101,gfx701")]);
    let library = report["runtimes"][0]["path"].as_str().unwrap();
    let named = env::var("FLASH_ATTN_HIP_RUNTIME").unwrap();
    assert_eq!(fs::canonicalize(library).unwrap(), fs::canonicalize(named).unwrap());
    let hip = json!({ "name": "HIP", "found": true, "path": library, "version": "6.4" });
    assert_eq!(report["runtimes"][0], hip);
    assert_eq!(report["default_device"], "hip:1");

    let [integrated, card, ancient] = [0, 1, 2].map(|index| &report["devices"][index]);
    // The runtime counts one pair.
    assert_eq!((&integrated["compute_units"], &integrated["wave_size"]), (&json!(2), &json!(32)));
    assert_eq!((&card["has_kernels"], &card["kernels_load"]), (&json!(true), &json!(true)));
    assert_eq!((&ancient["has_kernels"], &ancient["wave_size"]), (&json!(false), &json!(64)));
    let findings = report["findings"].to_string();
    assert!(
        findings.contains("no kernels for gfx701") && !findings.contains("problem"),
        "{findings}"
    );
}

#[test]
fn it_reports_an_override_of_the_architecture() {
    let report = examine(&[("HSA_OVERRIDE_GFX_VERSION", "10.3.0")]);
    assert_eq!(report["environment"]["HSA_OVERRIDE_GFX_VERSION"], "10.3.0");
    let finding = report["findings"][0].to_string();
    assert!(finding.contains("HSA_OVERRIDE_GFX_VERSION=10.3.0 is set"), "{finding}");
    let words = if cfg!(windows) { ["no effect", "Remove-Item"] } else { ["gfx1030", "unset"] };
    assert!(words.iter().all(|word| finding.contains(word)), "{finding}");
}

#[test]
fn a_runtime_that_does_not_load_is_a_problem_with_a_fix() {
    let report = examine(&[("FLASH_ATTN_HIP_RUNTIME", "/absent/libamdhip64.so")]);
    assert_eq!(report["runtimes"][0]["found"], false);
    let findings = report["findings"].as_array().unwrap();
    let finding = findings.iter().find(|finding| finding.to_string().contains("/absent/")).unwrap();
    assert_eq!(finding["severity"], "problem");
    assert!(finding["fix"].as_str().unwrap().contains("FLASH_ATTN_HIP_RUNTIME"), "{finding}");
}

#[test]
fn a_runtime_that_lacks_a_function_is_an_error_that_names_it() {
    let shell = Shell::new();
    let mut command = shell.command("check --device hip:0");
    let other = if cfg!(windows) { "version.dll" } else { "libm.so.6" };
    let output = command.env("FLASH_ATTN_HIP_RUNTIME", other).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(3), "{message}");
    assert!(
        message.contains(&format!("{other} has no function hip")) && message.contains("ROCm 5.7")
    );
}

#[test]
#[cfg(unix)]
fn the_real_hip_5_loads_and_sees_no_device() {
    let path = format!("/usr/lib/{}-linux-gnu/libamdhip64.so.5", env::consts::ARCH);
    if !fs::exists(&path).unwrap() {
        return common::skip("with the real HIP 5: install Debian's libamdhip64-dev");
    }
    let variables = [
        ("FLASH_ATTN_HIP_RUNTIME", &*path),
        ("HIP_VISIBLE_DEVICES", "-1"),
        ("FLASH_SIM_ARCHS", ""),
    ];
    let report = examine(&variables);
    assert_eq!(report["runtimes"][0]["found"], true, "{report}");
    assert!(!report["devices"].to_string().contains("hip:"), "{report}");

    let shell = Shell::new();
    let output = shell.command("check --device hip:0").envs(variables).output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{output:?}");
    assert!(output.stderr.starts_with(b"error: no usable GPU"), "{output:?}");
}
