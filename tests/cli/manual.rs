//! `docs/cli.md` is true to the command.

use flash_attn_hip::code_objects;
use flash_attn_hip::conformance::Case;
use serde_json::Value;

use crate::run::{save_inputs, small_inputs};
use crate::shell::Shell;

const MANUAL: &str = include_str!("../../docs/cli.md");

#[test]
fn its_commands_run_and_it_names_every_key_of_their_reports() {
    let shell = Shell::new();
    save_inputs(&shell, "in.safetensors", &small_inputs());
    let blocks = MANUAL.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let lines: Vec<_> = blocks.flat_map(str::lines).collect();
    assert!(!lines.is_empty());
    for line in lines {
        let line = line.strip_prefix("flash-attn-hip ").expect("only this command is run");
        let report = match line.starts_with("kernels") {
            true if code_objects().is_empty() => {
                shell.refuses(line, 3, &["no GPU kernels"]);
                continue;
            }
            true => shell.json(line),
            // These shapes would take a simulated GPU too long.
            false => shell.json(&format!("{line} --device cpu")),
        };
        assert_keys_are_named(&report);
    }
}

fn assert_keys_are_named(value: &Value) {
    for (key, value) in value.as_object().into_iter().flatten() {
        assert!(MANUAL.contains(&format!("`{key}`")), "docs/cli.md lacks `{key}`");
        assert_keys_are_named(value);
    }
    value.as_array().into_iter().flatten().for_each(assert_keys_are_named);
}

#[test]
fn it_names_every_flag() {
    for command in ["run", "check", "bench", "kernels"] {
        let help = Shell::new().text(&format!("{command} --help"));
        let words = help.split(|c: char| !c.is_ascii_lowercase() && c != '-');
        for flag in words.filter(|word| word.starts_with("--")) {
            let is_named = ['`', ' '].iter().any(|end| MANUAL.contains(&format!("`{flag}{end}")));
            assert!(is_named, "docs/cli.md lacks {flag}");
        }
    }
}

#[test]
fn the_page_of_cases_lists_every_case() {
    let page = include_str!("../../docs/cases.md");
    for Case { name, catches, .. } in Case::all() {
        let is_its_row =
            |row: &str| row.starts_with(&format!("| `{name}` |")) && row.contains(catches);
        assert!(page.lines().any(is_its_row), "docs/cases.md lacks {name}: {catches}");
    }
}
