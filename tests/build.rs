//! What `build.rs` does on other people's machines. Each test builds the crate again, so they run
//! only on request: `scripts/test` passes `--include-ignored`.

#![cfg(unix)]

mod common;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use flash_attn_hip::bf16;
use flash_attn_hip::ndarray::Array4;
use flash_attn_hip::reference::Reference;

/// What the example prints, after the device.
const RESULT: &str = "|out| = 63, |dq| = 12";

/// What a machine without a GPU builds.
const DEFAULTS: &str = "build gfx90a, gfx942, gfx950, gfx11-generic, sm_80, sm_90a (";

struct Build {
    command: Command,
}

impl Build {
    /// Builds and runs the example, on a machine without a GPU.
    fn example() -> Self {
        Self::of_example("quickstart")
    }

    fn of_example(name: &str) -> Self {
        let mut command = Command::new(env!("CARGO"));
        command.args(["run", "--locked", "--no-default-features", "--example", name]);
        command
            .env("CARGO_TARGET_DIR", scratch().join("target"))
            .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        for name in [
            "FLASH_ATTN_HIP_ARCHS",
            "FLASH_ATTN_HIP_CLANG",
            "FLASH_ATTN_HIP_RUNTIME",
            "FLASH_ATTN_HIP_CUDA_DRIVER",
        ] {
            command.env_remove(name);
        }
        Self { command }
    }

    fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Leaves the Rust toolchain, a linker and `extra` on the `PATH`.
    fn with_only(self, extra: &[&str]) -> Self {
        let folder = scratch().join(format!("path-{}", extra.concat()));
        fs::create_dir_all(&folder).unwrap();
        for name in ["cc", "ld", "as", "rustc", "c++"].iter().chain(extra) {
            let path = env::var_os("PATH").unwrap();
            let program =
                env::split_paths(&path).map(|folder| folder.join(name)).find(|p| p.exists());
            // A script rather than a link, so that a virtual environment's Python stays in it.
            let script = format!("exec '{}' \"$@\"", program.unwrap().display());
            write_script(&folder.join(name), &script);
        }
        self.env("PATH", folder)
    }

    fn on_simulated(self, arch: &str) -> Self {
        let simulator = env::var_os("FLASH_ATTN_HIP_RUNTIME").unwrap();
        self.env("FLASH_ATTN_HIP_RUNTIME", &simulator)
            .env("FLASH_ATTN_HIP_CUDA_DRIVER", simulator)
            .env("FLASH_SIM_ARCHS", arch)
    }

    /// Whether it succeeded, and all that it printed.
    fn run(mut self) -> (bool, String) {
        // The builds share a target folder, and so the example's binary.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let Output { status, stdout, stderr } = self.command.output().unwrap();
        (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
    }

    #[track_caller]
    fn expect(self, success: bool, texts: &[&str]) {
        let (succeeded, log) = self.run();
        assert!(succeeded == success && texts.iter().all(|text| log.contains(text)), "{log}");
    }
}

fn scratch() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("build")
}

/// Leaves an unchanged script alone, since another build may be running it.
fn write_script(path: &Path, commands: &str) {
    let script = format!("#!/bin/sh\n{commands}\n");
    if fs::read_to_string(path).ok().as_ref() != Some(&script) {
        fs::write(path, script).unwrap();
        Command::new("chmod").arg("+x").arg(path).status().unwrap();
    }
}

/// ROCm's clang is found whatever the `PATH` says.
fn can_hide_compilers() -> bool {
    let has_rocm = Path::new("/opt/rocm").exists() || env::var_os("ROCM_PATH").is_some();
    if has_rocm {
        common::skip("without a compiler: ROCm is installed");
    }
    !has_rocm && common::simulated("gfx90a").is_some()
}

#[test]
#[ignore = "builds the crate"]
fn without_a_compiler_the_cpu_works_and_a_gpu_gets_the_fix() {
    if !can_hide_compilers() {
        return;
    }
    let build = || Build::example().with_only(&[]);
    build().expect(true, &["warning", DEFAULTS, "pip install ziglang", "on cpu", RESULT]);
    build()
        .on_simulated("gfx90a")
        .expect(false, &["no kernels for gfx90a", "FLASH_ATTN_HIP_ARCHS=gfx90a"]);
    build()
        .env("FLASH_ATTN_HIP_ARCHS", "gfx950")
        .expect(false, &["No compiler here can build gfx950"]);
}

#[test]
#[ignore = "builds the crate"]
fn the_ziglang_package_is_compiler_enough() {
    if !Command::new("python3").args(["-c", "import ziglang"]).status().is_ok_and(|s| s.success()) {
        return common::skip("with zig: `pip install ziglang`");
    }
    if can_hide_compilers() {
        let build =
            || Build::example().with_only(&["python3"]).env("FLASH_ATTN_HIP_ARCHS", "gfx950,sm_90");
        // The larger GPUs have no kernels in this build, and must not get in the way.
        build().on_simulated("gfx942,gfx950").expect(true, &["on hip:1", RESULT]);
        build().on_simulated("gfx942,sm_89").expect(true, &["on cuda:0", RESULT]);
    }
}

#[test]
#[ignore = "builds the crate"]
fn a_cluster_with_an_old_rocm_gets_the_newest_clang() {
    let (rocm, used) = (scratch().join("rocm-5.7"), scratch().join("rocm-5.7/was-used"));
    fs::create_dir_all(rocm.join("llvm/bin")).unwrap();
    let version = r#"[ "$1" = --version ] && echo "AMD clang version 17.0.0" && exit"#;
    write_script(
        &rocm.join("llvm/bin/clang"),
        &format!("{version}\n: >'{}'; exit 1", used.display()),
    );
    let _ = fs::remove_file(&used);
    if common::simulated("gfx90a").is_some() {
        let build = Build::example().env("ROCM_PATH", rocm).env("FLASH_ATTN_HIP_ARCHS", "gfx90a");
        build.on_simulated("gfx90a").expect(true, &["on hip:0", RESULT]);
        assert!(!used.exists());
    }
}

/// The folder of a ROCm whose clang is the newest, but ignores our flag against dual issue.
fn rocm_that_pairs_instructions() -> Option<PathBuf> {
    if Command::new("clang-22").arg("--version").output().is_err() {
        common::skip("with an unsafe compiler: install clang-22 and lld-22");
        return None;
    }
    let rocm = scratch().join("rocm-pairing");
    fs::create_dir_all(rocm.join("llvm/bin")).unwrap();
    let script = r#"[ "$1" = --version ] && echo "AMD clang version 99.0.0" && exit
                    for word; do shift; [ "$word" = -amdgpu-enable-vopd=0 ] && word=${word%0}1
                    set -- "$@" "$word"; done; exec clang-22 "$@""#;
    write_script(&rocm.join("llvm/bin/clang"), script);
    Some(rocm)
}

#[test]
#[ignore = "builds the crate"]
fn a_compiler_that_breaks_a_rule_gives_way_to_the_next() {
    let Some(rocm) = rocm_that_pairs_instructions() else { return };
    let build = || Build::example().env("FLASH_ATTN_HIP_ARCHS", "gfx11-generic");
    let refused = ["(clang 99) is refused for gfx11-generic", "`dual-issue-parity`"];
    build()
        .env("FLASH_ATTN_HIP_CLANG", rocm.join("llvm/bin/clang"))
        .expect(false, &[refused[0], refused[1], "No compiler here can build", "clang-22 lld-22"]);
    if common::simulated("gfx1101").is_some() {
        let build = build().env("ROCM_PATH", rocm).on_simulated("gfx1101");
        build.expect(true, &[refused[0], refused[1], "on hip:0", RESULT]);
    }
}

#[test]
#[ignore = "builds the crate"]
fn a_compiler_from_before_an_erratum_is_refused_with_the_fix() {
    let clang = scratch().join("clang-19");
    fs::create_dir_all(scratch()).unwrap();
    write_script(&clang, r#"echo "AMD clang version 19.0.0git""#);
    let build = Build::example().env("FLASH_ATTN_HIP_CLANG", clang);
    build
        .env("FLASH_ATTN_HIP_ARCHS", "gfx1201")
        .expect(false, &["gfx1201 needs clang 20 or later", "pip install ziglang"]);
}

#[test]
#[ignore = "builds the crate"]
fn bad_settings_are_errors_that_name_them() {
    let archs = Build::example().env("FLASH_ATTN_HIP_ARCHS", "gfx90a,mi250");
    archs.expect(false, &["FLASH_ATTN_HIP_ARCHS names \"mi250\"", "gfx1101"]);
    let clang = Build::example().env("FLASH_ATTN_HIP_CLANG", "/bin/true");
    clang.expect(false, &["FLASH_ATTN_HIP_CLANG is \"/bin/true\""]);
}

#[test]
#[ignore = "builds the crate"]
fn a_compiler_that_fails_is_quoted() {
    let clang = scratch().join("failing-clang");
    fs::create_dir_all(scratch()).unwrap();
    let script = r#"[ "$1" = --version ] && echo "clang version 99.0.0" && exit
                    echo "error: the disk is full" >&2 && exit 1"#;
    write_script(&clang, script);
    let build = || Build::example().env("FLASH_ATTN_HIP_CLANG", &clang);
    build().expect(true, &["warning", "error: the disk is full", RESULT]);
    build()
        .env("FLASH_ATTN_HIP_ARCHS", "gfx90a")
        .expect(false, &["No compiler here can build gfx90a", "error: the disk is full"]);
}

#[test]
#[ignore = "builds the crate"]
fn the_example_of_raw_pointers_agrees_with_float64() {
    // Its inputs, which lie heads first.
    let [q, k, v, dout] = [0.1, 0.2, 0.3, 0.4].map(|frequency: f32| {
        let wave = (0..2 * 64 * 64).map(|index| bf16::from_f32((frequency * index as f32).sin()));
        let wave = Array4::from_shape_vec((1, 2, 64, 64), wave.map(f64::from).collect());
        wave.unwrap().permuted_axes([0, 2, 1, 3])
    });
    let exact = Reference::new(q.view(), k.view(), v.view()).unwrap().causal(true);
    let (out, gradients) = (exact.forward().out, exact.backward(dout.view()).unwrap());
    if common::simulated("gfx90a").is_some() {
        let build = Build::of_example("raw_pointers").env("FLASH_ATTN_HIP_ARCHS", "gfx90a");
        let (_, log) = build.on_simulated("gfx90a").run();
        let norms = log.lines().filter_map(|line| line.split_once("| = ")?.1.parse().ok());
        let norms: Vec<f64> = norms.collect();
        assert_eq!(norms.len(), 4, "{log}");
        for (norm, exact) in norms.iter().zip([out, gradients.dq, gradients.dk, gradients.dv]) {
            assert!((norm / exact.pow2().sum().sqrt() - 1.0).abs() < 0.005, "{log}");
        }
    }
}

#[test]
#[ignore = "builds the crate"]
fn docs_rs_needs_no_compiler() {
    let (succeeded, log) = Build::example().with_only(&[]).env("DOCS_RS", "1").run();
    assert!(succeeded && !log.contains("warning"), "{log}");
}

#[test]
#[ignore = "builds the crate"]
fn link_hip_runs_against_the_real_runtime() {
    if !Path::new("/usr/include/hip/hip_runtime_api.h").exists() {
        return common::skip("with `link-hip`: install libamdhip64-dev");
    }
    let build = || {
        let mut build =
            Build::example().env("HIP_PATH", "/usr").env("FLASH_ATTN_HIP_ARCHS", "none");
        build.command.args(["--features", "link-hip"]);
        build.env("HIP_VISIBLE_DEVICES", "-1")
    };
    build().expect(true, &["on cpu", RESULT]);
    build().env("FLASH_ATTN_HIP_RUNTIME", "other.so").expect(false, &["HIP was linked in"]);
}
