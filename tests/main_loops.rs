//! The main loops of the plain 16-bit kernels keep their occupancy, prefetch, and have no bank
//! conflicts. `python/tests/test_main_loops.py` holds them to their modelled speed.

mod common;
#[path = "common/disassembly.rs"]
#[allow(dead_code, reason = "`machine_code.rs` uses the rest")]
mod disassembly;
#[path = "common/main_loop.rs"]
mod main_loop;

use std::process::Command;
use std::sync::LazyLock;

use disassembly::Instruction;
use main_loop::{CHIPS, PASSES, Tuned};

/// Fails with all that `fault` finds.
fn assert_each(fault: impl Fn(&Tuned) -> Option<String>) {
    static KERNELS: LazyLock<Vec<Tuned>> = LazyLock::new(|| {
        disassembly::objdump().map_or(Vec::new(), |x| main_loop::tuned_kernels(&x))
    });
    if KERNELS.len() < CHIPS.len() * PASSES.len() * 4 {
        return common::skip("on main loops: install llvm-22, and set FLASH_ATTN_HIP_ARCHS=all");
    }
    let named = |x: &Tuned| Some(format!("{} on {}: {}", x.info.symbol, x.chip.arch, fault(x)?));
    let faults: Vec<_> = KERNELS.iter().filter_map(named).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn no_kernel_loses_occupancy() {
    assert_each(|kernel| {
        // For each pass, at head dims 64 and 128.
        let least = match kernel.chip.arch {
            "gfx950" => [[4, 2, 2], [2, 1, 1]],
            "gfx11-generic" => [[4, 4, 4], [4, 2, 2]],
            "gfx12-generic" => [[5, 4, 4], [4, 4, 4]],
            _ => [[3, 2, 2], [2, 1, 1]],
        };
        let pass = PASSES.iter().position(|&pass| pass == kernel.pass).unwrap();
        let waves = kernel.waves_per_simd();
        (waves < least[kernel.head_dim / 128][pass]).then(|| format!("{waves} waves a SIMD"))
    });
}

#[test]
fn the_next_tile_is_loaded_before_the_products_and_awaited_after_them() {
    assert_each(|Tuned { code, .. }| {
        let products = code.find(Instruction::is_matrix);
        let in_loop = code.reachable(&products, |_| false);
        let within = |wanted: fn(&Instruction) -> bool| &code.find(wanted) & &in_loop;
        let mut waits =
            within(|i| i.operands.contains("vmcnt") || i.mnemonic.starts_with("s_wait_loadcnt"));
        let loads = within(Instruction::is_wide_load);
        // Before a load, a wait that lets all the others be in flight is for an earlier tile.
        let lenient = code.find(|i| {
            i.mnemonic == "s_wait_loadcnt" && i.operands == format!("{:#x}", loads.len() - 1)
        });
        let is_for_earlier_tile = |at: &u64| {
            lenient.contains(at) && code.reachable(&[*at].into(), |_| true).is_subset(&loads)
        };
        waits.retain(|at| !is_for_earlier_tile(at));
        let after_barriers =
            code.reachable(&within(Instruction::is_barrier), Instruction::is_wide_load);
        let after_products = code.reachable(&products, Instruction::is_barrier);
        if !after_barriers.is_disjoint(&products) || !after_products.is_disjoint(&loads) {
            return Some("a product comes before a load".into());
        }
        let after_waits = code.reachable(&waits, Instruction::is_barrier);
        (waits.is_empty() || !after_waits.is_disjoint(&products))
            .then(|| "a product waits for a load".into())
    });
}

#[test]
fn no_access_to_lds_has_a_bank_conflict() {
    for arch in ["gfx90a", "gfx942", "gfx950", "gfx1101", "gfx1201"] {
        let Some(gpu) = common::simulated(arch) else { continue };
        let log = tempfile::NamedTempFile::new().unwrap();
        let cases = if common::runs_bucket(&gpu, 64) { "random,causal" } else { "random" };
        let mut check = Command::new(env!("CARGO_BIN_EXE_flash-attn-hip"));
        check.args(["check", "--only", cases, "--device", &gpu.id().to_string()]);
        assert!(check.env("FLASH_SIM_CONFLICTS", log.path()).output().unwrap().status.success());

        let log = std::fs::read_to_string(log).unwrap();
        let plain: Vec<_> = log.lines().filter(|line| !line.contains("general")).collect();
        let is_clean = |line: &&str| line.ends_with(" 0 lost") && !line.contains(": 0 ");
        assert!(plain.len() >= 6 && plain.iter().all(is_clean), "{plain:#?}");
    }
}
