//! `bench`. No test depends on how long anything takes.

use serde_json::{Value, json};

use crate::common;
use crate::shell::Shell;

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[test]
fn every_flag_reaches_the_report() {
    let report = Shell::new().json(
        "bench --device cpu --threads 3 --batch 2 --seq 24 --kv-seq 40 --heads 4 --kv-heads 2 \
         --head-dim 16 --causal --dtype bf16 --pass backward",
    );
    assert_eq!((&report["threads"], &report["device"]["processors"]), (&json!(3), &json!(3)));
    let [result] = report["results"].as_array().unwrap().as_slice() else { panic!("{report}") };
    let asked = json!({
        "batch": 2, "seq": 24, "kv_seq": 40, "heads": 4, "kv_heads": 2, "head_dim": 16,
        "causal": true, "dtype": "bf16", "pass": "backward",
    });
    for (key, value) in asked.as_object().unwrap() {
        assert_eq!(&result[key], value, "{key}");
    }

    let (seconds, unfused) = (number(&result["seconds"]), &result["unfused"]);
    let operations = (5 * 2 * 2 * 4 * 16 * 24 * (40 - 24 / 2)) as f64;
    assert!((number(&result["tflops"]) * 1e12 * seconds / operations - 1.0).abs() < 1e-9);
    assert!(
        (number(&unfused["speedup"]) * seconds / number(&unfused["seconds"]) - 1.0).abs() < 1e-9
    );
    let share = number(&result["tflops"]) / number(&result["peak_tflops"]);
    assert!((number(&result["share_of_peak"]) / share - 1.0).abs() < 1e-9);
    assert_eq!(result.get("fault"), Some(&Value::Null));
    assert!((0.001..0.0034).contains(&number(&result["error"])), "{result}");
    let tensor_bytes = 2 * 4 * 2 * 16 * (24 * 4 + 40 * 2);
    assert!(number(&result["memory_bytes"]) > f64::from(tensor_bytes), "{result}");
}

#[test]
fn variants_are_timed_and_checked() {
    let shape = "--seq 210 --heads 2 --head-dim 24 --value-dim 16 --dtype bf16 --packed 2";
    let options = "--window 9,0 --softcap 2 --alibi --bias --bias-gradient --mask --sinks";
    for (device, alignment) in common::devices().iter().zip(["", "--top-left"].iter().cycle()) {
        let line = format!("bench --device {} {shape} {options} {alignment}", device.id());
        let report = Shell::new().json(&line);
        let results = report["results"].as_array().unwrap();
        for (result, depth) in results.iter().zip([24 + 16, 3 * 24 + 2 * 16]) {
            assert_eq!((&result["window"], &result["packed"]), (&json!([9, 0]), &json!(2)));
            assert_eq!((&result["value_dim"], &result["unfused"]), (&json!(16), &Value::Null));
            assert!(number(&result["error"]) < 0.0034, "{result}");
            if !common::is_simulated(device) {
                let operations = number(&result["tflops"]) * 1e12 * number(&result["seconds"]);
                assert_eq!(operations.round(), f64::from(2 * depth * 2 * (210 * 10 - 2 * 45)));
            }
        }
        assert_eq!(results.len(), 2);
    }
    let text =
        Shell::new().text("bench --device cpu --seq 8 --head-dim 4 --dtype fp32 --dropout 0.1");
    assert!(text.contains("dropout 0.1\n") && text.contains("not measured with dropout"), "{text}");
}

#[test]
fn a_sparse_pattern_counts_only_its_blocks_and_is_checked() {
    let shape = "--seq 256 --heads 2 --head-dim 8 --dtype fp32 --sparse 0.5 --block-size 64";
    for way in ["", "--mask"] {
        let report = Shell::new().json(&format!("bench --device cpu {shape} {way}"));
        let [forward, backward] = &report["results"].as_array().unwrap()[..] else {
            panic!("{report}")
        };
        for (result, products) in [(forward, 2), (backward, 5)] {
            assert_eq!((&result["sparse"], &result["block_size"]), (&json!(0.5), &json!(64)));
            assert!(number(&result["error"]) < 1e-5, "{result}");
            let operations = number(&result["tflops"]) * 1e12 * number(&result["seconds"]);
            assert_eq!(operations.round(), f64::from(2 * products * 8 * 2 * 256 * 128));
        }
    }
    Shell::new().refuses("bench --sparse 0", 2, &["--sparse", "above 0"]);
    Shell::new().refuses("bench --block-size 64", 2, &["--sparse"]);
}

#[test]
fn decoding_is_measured_in_bytes_of_the_cache() {
    let shape = "--batch 2 --kv-seq 70 --heads 4 --kv-heads 2 --head-dim 128 --dtype bf16";
    let cache = "--pass decode --page-size 16 --cache-dtype fp8_e4m3 --window 49,0 --sinks";
    for device in common::devices() {
        let report = Shell::new().json(&format!("bench --device {} {shape} {cache}", device.id()));
        let [step] = report["decode"].as_array().unwrap().as_slice() else { panic!("{report}") };
        assert!(report["results"] == json!([]) && number(&step["error"]) < 0.0034, "{report}");
        assert_eq!((&step["page_size"], &step["cache_dtype"]), (&json!(16), &json!("fp8_e4m3")));
        let bytes = step["gigabytes_per_second"]
            .as_f64()
            .map(|x| (x * 1e9 * number(&step["seconds"])).round());
        assert_eq!(bytes, (!common::is_simulated(&device)).then_some(f64::from(2 * 50 * 2 * 256)));
    }
    let text = Shell::new().text("bench --device cpu --seq 8 --head-dim 4 --dtype fp32");
    assert!(text.contains("GB/s") && text.contains(" decode "), "{text}");
    assert!(text.contains("no pages, no mask\n\n"), "{text}");
}

#[test]
fn latent_decoding_counts_each_token_once() {
    for (flags, tokens, token_bytes) in [
        ("--dtype bf16", 70, 1152),
        ("--page-size 16 --window 49,0 --cache-dtype fp8_e4m3", 50, 656),
        ("--dtype bf16 --top-k 20", 20, 1152),
    ] {
        let line = format!("bench --device cpu --latent --batch 2 --kv-seq 70 {flags}");
        let report = Shell::new().json(&line);
        let [step] = report["decode"].as_array().unwrap().as_slice() else { panic!("{report}") };
        assert!(report["results"] == json!([]) && number(&step["error"]) < 0.0034, "{report}");
        let bytes = number(&step["gigabytes_per_second"]) * 1e9 * number(&step["seconds"]);
        assert_eq!(bytes.round(), f64::from(2 * tokens * token_bytes));
    }
}

#[test]
fn the_help_gives_the_defaults_of_decoding() {
    let report = Shell::new().json("bench --device cpu --pass decode --head-dim 1 --dtype fp32");
    let help = Shell::new().text("bench --help");
    for (key, words) in [
        ("heads", "GPU, {} in decoding]"),
        ("kv_heads", "without --heads, {}]"),
        ("kv_seq", "without it, {}]"),
    ] {
        let words = words.replace("{}", &report["decode"][0][key].to_string());
        assert!(help.contains(&words), "{words}\n{help}");
    }
}

#[test]
fn threads_are_refused_on_a_gpu_without_the_baseline() {
    for gpu in common::gpus() {
        for flags in ["--no-baseline", "--sinks", "--pass decode"] {
            let line = format!("bench --device {} --threads 2 {flags}", gpu.id());
            Shell::new().refuses(&line, 2, &["--threads does nothing"]);
        }
    }
}

#[test]
fn either_backward_pass_can_be_timed() {
    let Some(gpu) = common::simulated("gfx90a") else { return };
    let shape = "--batch 1 --heads 1 --seq 64 --head-dim 32 --dtype bf16 --no-baseline";
    let bench = format!("bench --device {} {shape}", gpu.id());
    for name in ["five-products", "two-phases"] {
        let report = Shell::new().json(&format!("{bench} --pass backward --backward {name}"));
        let result = &report["results"][0];
        assert!(result["backward"] == name && number(&result["error"]) < 0.0034, "{report}");
    }
    let forward = format!("{bench} --pass forward --backward two-phases");
    Shell::new().refuses(&forward, 2, &["--backward does nothing"]);
}

#[test]
fn fp8_has_only_its_forward_pass_timed() {
    let Some(gpu) = common::simulated("gfx950") else { return };
    let flags = "--seq 64 --head-dim 128 --dtype fp8_e4m3 --no-baseline";
    let report = Shell::new().json(&format!("bench --device {} {flags}", gpu.id()));
    let [result] = report["results"].as_array().unwrap().as_slice() else { panic!("{report}") };
    assert!((0.01..0.035).contains(&number(&result["error"])), "{report}");
}

#[test]
fn lists_are_combined_and_columns_can_be_left_out() {
    let table = Shell::new().text(
        "bench --device cpu --seq 8,12 --head-dim 4 --dtype fp16,fp32 --pass forward \
         --no-baseline --no-error",
    );
    let (_, table) = table.split_once("\n\n").unwrap();
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(
        rows[0],
        ["queries", "keys", "dim", "dtype", "pass", "ms", "TFLOP/s", "of", "peak", "MiB"]
    );
    let runs: Vec<_> = rows[1..].iter().map(|row| [row[0], row[3]]).collect();
    assert_eq!(runs, [["8", "fp16"], ["8", "fp32"], ["12", "fp16"], ["12", "fp32"]]);
}

#[test]
fn only_a_real_gpu_has_a_speed() {
    for gpu in common::gpus() {
        let shape = "--batch 1 --heads 1 --seq 32 --head-dim 32 --dtype fp16 --pass forward";
        let report = Shell::new().json(&format!("bench --device {} {shape}", gpu.id()));
        let result = &report["results"][0];
        assert_eq!(result["tflops"].is_null(), common::is_simulated(&gpu), "{report}");
        assert_eq!(result["unfused"]["speedup"].is_null(), common::is_simulated(&gpu), "{report}");
        assert!(number(&result["error"]) < 0.00042, "{report}");
    }
}

#[test]
fn impossible_requests_are_refused() {
    let refuses = |flags, code, words: &[&str]| {
        Shell::new().refuses(&format!("bench --device cpu {flags}"), code, words);
    };
    refuses("--seq 0", 2, &["--seq", "0"]);
    refuses("--dtype fp8", 2, &["--dtype", "fp8", "bf16"]);
    refuses("--heads 8 --kv-heads 3", 2, &["--kv-heads 3", "8 query heads"]);
    refuses("--head-dim 64,600", 3, &["600", "from 1 to 512"]);
    refuses("--value-dim 600", 3, &["600", "from 1 to 512"]);
    refuses("--top-k 4", 2, &["--latent"]);
    refuses("--latent --head-dim 64", 2, &["--latent", "--head-dim"]);
    refuses("--latent --kv-seq 8 --top-k 9", 2, &["--top-k", "8 keys"]);
    refuses("--packed 2 --batch 2", 2, &["--packed", "--batch"]);
    refuses("--bias --bias-gradient --pass forward", 2, &["--bias-gradient does nothing"]);
    refuses("--pass forward --page-size 16", 2, &["--page-size", "do nothing"]);
    refuses("--pass decode --bias", 2, &["decoding has no", "--bias"]);
    refuses("--seq 48 --page-size 24", 2, &["--page-size 24", "multiple of 16"]);
    refuses("--pass decode --seq 16 --kv-seq 48", 2, &["--seq does nothing", "--kv-seq"]);
    refuses("--dtype fp8_e4m3", 3, &["gfx942", "the CPU"]);
    refuses("--top-left", 2, &["--top-left does nothing"]);
    refuses("--seq 18446744073709551615", 2, &["18446744073709551615"]);
}

#[test]
#[cfg(unix)]
fn inputs_that_do_not_fit_the_host_are_an_error() {
    // In 3 GB of addresses the results fit, and the float64 inputs do not.
    for pass in ["forward", "decode"] {
        let script = format!(
            "ulimit -v 3000000; exec \"$0\" bench --device cpu --threads 1 --dtype bf16 --batch 1 \
             --heads 1 --seq 1500000 --head-dim 128 --pass {pass}"
        );
        let mut command = std::process::Command::new("sh");
        let output =
            command.args(["-c", &script, env!("CARGO_BIN_EXE_flash-attn-hip")]).output().unwrap();
        assert_eq!(output.status.code(), Some(3), "{output:?}");
        assert!(output.stderr.starts_with(b"error: cpu is out of memory"), "{output:?}");
    }
}
