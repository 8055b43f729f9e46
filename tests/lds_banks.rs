//! The plain 16-bit kernels have no bank conflicts, which the cycle model takes for granted.

mod common;

use std::process::Command;

#[test]
fn no_access_to_lds_has_a_bank_conflict() {
    for arch in ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1101", "gfx1201"] {
        let Some(gpu) = common::simulated(arch) else { continue };
        let log = tempfile::NamedTempFile::new().unwrap();
        let cases = if common::runs_bucket(&gpu, 64) { "random,causal" } else { "random" };
        let mut check = Command::new(env!("CARGO_BIN_EXE_flash-attn-hip"));
        check.args(["check", "--only", cases, "--device", &gpu.id().to_string()]);
        assert!(check.env("FLASH_SIM_CONFLICTS", log.path()).output().unwrap().status.success());

        let log = std::fs::read_to_string(log).unwrap();
        let plain: Vec<_> = log.lines().filter(|line| !line.contains("general")).collect();
        let is_clean = |line: &&str| line.ends_with(" 0 lost") && !line.contains(": 0 ");
        assert!(plain.len() >= 16 && plain.iter().all(is_clean), "{plain:#?}");
    }
}
