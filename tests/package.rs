//! The crate as others get it: from `cargo package`, and as a git dependency. Both are built outside
//! the checkout, so they run only on request: `scripts/test` passes `--include-ignored`.

#![cfg(unix)]

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const README: &str = include_str!("../README.md");

/// Runs a line of the shell on a machine with one simulated GPU, and returns its standard output.
#[track_caller]
fn shell(folder: &Path, line: &str) -> String {
    let output = Command::new("bash")
        .args(["-euo", "pipefail", "-c", line])
        .current_dir(folder)
        .env("ROOT", ROOT)
        .env("FLASH_ATTN_HIP_ARCHS", "gfx90a")
        .env("FLASH_SIM_ARCHS", "gfx90a")
        .env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("package"))
        // Optimising would take minutes, and the simulator's kernels do not need it.
        .envs(["DEV", "RELEASE"].map(|name| (format!("CARGO_PROFILE_{name}_OPT_LEVEL"), "0")))
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .output()
        .unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn readme_block(language: &str) -> &'static str {
    README.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0
}

#[test]
#[ignore = "builds the crate"]
fn the_package_runs_the_main_job() {
    let Some(_) = common::simulated("gfx90a") else { return };
    let folder = tempfile::tempdir().unwrap();
    let name = concat!("flash-attn-hip-", env!("CARGO_PKG_VERSION"));
    let pack = r#"cargo package --manifest-path "$ROOT/Cargo.toml" --allow-dirty --no-verify"#;
    // New times, so that Cargo takes nothing of an earlier package for fresh.
    shell(folder.path(), &format!("{pack} --target-dir . && tar xmf package/{name}.crate"));
    let bytes = fs::metadata(folder.path().join(format!("package/{name}.crate"))).unwrap().len();
    assert!(bytes < 10_000_000, "crates.io would refuse {bytes} bytes");

    let unpacked = folder.path().join(name);
    let report = shell(&unpacked, "cargo run --release -- bench");
    assert!(["simulated gfx90a", "backward"].iter().all(|x| report.contains(x)), "{report}");
    assert!(shell(&unpacked, "cargo run --release -- doctor").contains("hip:0"));
    let install = "cargo install --locked --path . --root . && bin/flash-attn-hip kernels";
    assert!(shell(&unpacked, install).contains("gfx90a"));
}

#[test]
#[ignore = "builds the crate"]
fn a_git_dependency_runs_the_readmes_program_and_the_main_job() {
    let Some(_) = common::simulated("gfx90a") else { return };
    let folder = tempfile::tempdir().unwrap();
    // The working tree, so that changes are tested before they are committed.
    let commit = r#"git init --quiet repository && cd repository
        git --work-tree "$ROOT" add --all
        git -c user.name=test -c user.email=test@example.com commit --quiet --no-gpg-sign -m test"#;
    shell(folder.path(), commit);
    let url = format!("file://{}/repository", folder.path().display());

    shell(folder.path(), r#"cargo new --quiet --vcs none user && cp "$ROOT/Cargo.lock" user"#);
    let user = folder.path().join("user");
    let manifest = fs::read_to_string(user.join("Cargo.toml")).unwrap();
    let manifest = manifest.replace("[dependencies]\n", &readme_block("toml").replace("URL", &url));
    fs::write(user.join("Cargo.toml"), manifest).unwrap();
    fs::write(user.join("src/main.rs"), readme_block("rust")).unwrap();
    let no_optimising = "--config profile.dev.package.flash-attn-hip.opt-level=0";
    let gradient = shell(&user, &format!("cargo run {no_optimising}"));
    assert_eq!(gradient.trim(), "4.75");

    let install = format!("cargo install --locked --git {url} --root . flash-attn-hip");
    let report = shell(folder.path(), &format!("{install} && bin/flash-attn-hip bench"));
    assert!(report.contains("simulated gfx90a"), "{report}");
}
