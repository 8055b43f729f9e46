//! `check`.

use std::collections::BTreeSet;
use std::fs;

use flash_attn_hip::code_objects;
use flash_attn_hip::conformance::Case;
use serde_json::json;

use crate::common;
use crate::shell::Shell;

#[test]
fn it_runs_every_case_by_default() {
    let (text, mut cases) = (Shell::new().text("check --device cpu"), Case::all());
    for name in ["fp8-forward", "fp8-tail", "wide-fp8-forward"] {
        cases.retain(|case| case.name != name);
        assert!(text.contains(&format!("no kernels for {name}")), "{text}");
    }
    Shell::new().refuses("check --device cpu --only fp8-forward", 3, &["gfx942", "the CPU"]);
    assert!(text.lines().nth(1) == Some(""), "{text}");
    for case in &cases {
        assert!(text.contains(&format!("\nok   {} ", case.name)), "{text}");
    }
    assert!(text.ends_with(&format!("{0} of {0} cases pass.\n", cases.len())), "{text}");
}

#[test]
fn it_reports_floors_and_bias_for_the_chosen_cases_on_the_chosen_device() {
    for device in common::devices() {
        let line = format!("check --device {} --only lowest-scores,huge-inputs", device.id());
        let report = Shell::new().json(&line);
        assert_eq!(report["device"]["id"], device.id().to_string());
        assert_eq!(report["device"]["simulated"], common::is_simulated(&device));
        assert_eq!((&report["passed"], &report["skipped"]), (&json!(true), &json!([])));

        let results = report["results"].as_array().unwrap();
        let names: Vec<_> = results.iter().map(|result| &result["case"]).collect();
        assert_eq!(names, ["huge-inputs", "lowest-scores"]);
        let dv = &results[1]["tensors"]["dv"];
        assert_eq!((dv["unit"].as_str(), dv["limit"].as_f64()), (Some("floors"), Some(3.0)));
        // Nothing in bf16 is much closer than the exact answer rounded once.
        assert!((0.8..3.0).contains(&dv["error"].as_f64().unwrap()), "{dv}");
        assert!(dv["bias"].is_f64(), "{dv}");
    }
}

#[test]
fn the_json_names_the_cases_that_were_left_out() {
    let report = Shell::new().json("check --device cpu --quick");
    assert_eq!((&report["passed"], &report["skipped"]), (&json!(true), &json!(["fp8-forward"])));
}

#[test]
fn a_misspelt_case_is_refused_with_the_right_name() {
    Shell::new().refuses(
        "check --only causal,key-ofset",
        2,
        &["--only", "key-ofset", "key-offset"],
    );
}

#[test]
fn the_quick_cases_reach_every_kind_of_kernel_every_dtype_and_every_bucket() {
    let Some(gpu) = common::simulated("gfx950") else { return };
    let (shell, line) = (Shell::new(), format!("check --quick --device {}", gpu.id()));
    let output = shell.command(&line).env("FLASH_SIM_LAUNCHES", "log").output().unwrap();
    assert!(output.stdout.ends_with(b"25 of 25 cases pass.\n"), "{output:?}");

    let traits = |symbol: &str| {
        let is_size = |word: &&str| word.contains(|c: char| c.is_ascii_digit()) && *word != "fp8";
        let (sizes, kind): (Vec<_>, Vec<_>) = symbol.split('_').partition(is_size);
        sizes.into_iter().map(String::from).chain([kind.join("_")]).collect::<Vec<_>>()
    };
    let log = fs::read_to_string(shell.path("log")).unwrap();
    let launched = log.lines().map(|line| line.split_once(" on gfx950").unwrap().0);
    let built = code_objects().iter().flat_map(|object| object.kernels).map(|kernel| kernel.symbol);
    assert_eq!(BTreeSet::from_iter(launched.flat_map(traits)), built.flat_map(traits).collect());
    shell.refuses("check --quick --only causal", 2, &["--quick", "--only"]);
}
