//! `stable.txt` lists the released flags and JSON keys, and all of them still exist.

use std::collections::BTreeSet;
use std::fs;

use flash_attn_hip::code_objects;
use serde_json::Value;

use crate::run::{save_inputs, small_inputs};
use crate::shell::Shell;

/// Between them, their reports have every key.
const LINES: [&str; 6] = [
    "run in -o out --device cpu",
    "check --only one-key --device cpu",
    "bench --seq 16 --head-dim 8 --dtype fp32 --pass forward,decode --device cpu",
    "doctor",
    "doctor --rocminfo unsupported.txt",
    "kernels",
];
const UNSUPPORTED_GPU: &str = "HSA Agents\nAgent 1\n  Name: gfx700\n  Device Type: GPU\n";

/// Each key of `value` as `path.key`.
fn add_keys(keys: &mut BTreeSet<String>, path: &str, value: &Value) {
    value.as_array().into_iter().flatten().for_each(|item| add_keys(keys, path, item));
    for (key, value) in value.as_object().into_iter().flatten() {
        let path = format!("{path}.{key}");
        // The names inside these two are data.
        match key.as_str() {
            "environment" => {}
            "tensors" => add_keys(keys, &format!("{path}.*"), &value["out"]),
            _ => add_keys(keys, &path, value),
        }
        keys.insert(path);
    }
}

#[test]
fn no_flag_or_key_is_lost_and_new_ones_are_listed() {
    let shell = Shell::new();
    save_inputs(&shell, "in", &small_inputs());
    fs::write(shell.path("unsupported.txt"), UNSUPPORTED_GPU).unwrap();
    let can_run = |line: &&str| !line.starts_with("kernels") || !code_objects().is_empty();

    let mut current = BTreeSet::new();
    for line in LINES.into_iter().filter(can_run) {
        let command = line.split(' ').next().unwrap();
        add_keys(&mut current, &format!("{command} "), &shell.json(line));
        let help = shell.text(&format!("{command} --help"));
        let words = help.lines().flat_map(|line| {
            line.split([' ', ',']).filter(|word| !word.is_empty()).take_while(|word| {
                word.starts_with('-') && word.ends_with(|last: char| last.is_ascii_lowercase())
            })
        });
        current.extend(words.map(|flag| format!("{command} {flag}")));
    }
    let listed: BTreeSet<_> =
        include_str!("stable.txt").lines().filter(can_run).map(String::from).collect();
    let [lost, new] = [&listed - &current, &current - &listed].map(Vec::from_iter);
    assert!(lost.is_empty(), "programs rely on these:\n{}", lost.join("\n"));
    assert!(new.is_empty(), "add these to stable.txt:\n{}", new.join("\n"));
}
