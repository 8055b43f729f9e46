//! What NVIDIA's assembler makes of the PTX.

mod common;

use std::process::Command;

use flash_attn_hip::{CodeObject, code_objects};

fn ptx_objects(target: &str) -> Vec<&'static CodeObject> {
    let objects: Vec<_> = code_objects().iter().filter(|object| object.arch == target).collect();
    if objects.is_empty() {
        common::skip(&format!("on PTX for {target}: this build has none"));
    }
    objects
}

/// The bytes of stack of each kernel, which hold its spills.
fn assemble(object: &CodeObject, chip: &str) -> Vec<u32> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(object.file_name), object.bytes).unwrap();
    let mut ptxas = Command::new("ptxas");
    ptxas.args(["-v", "--warning-as-error", "--gpu-name", chip, object.file_name]);
    let output = ptxas.current_dir(&folder).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    // It says so where it makes each wgmma wait for the one before.
    assert!(!log.contains("Performance Loss"), "{log}");
    let frames = log.lines().filter_map(|line| line.split_once(" bytes stack frame"));
    frames.map(|(bytes, _)| bytes.trim().parse().unwrap()).collect()
}

fn assert_no_spills(target: &str, chip: &str) {
    if Command::new("ptxas").arg("--version").output().is_err() {
        return common::skip("without ptxas, which `scripts/test` installs");
    }
    let mut spilling = Vec::new();
    for object in ptx_objects(target) {
        let frames = assemble(object, chip);
        assert_eq!(frames.len(), object.kernels.len());
        if !object.name.contains("d256") && frames.iter().any(|&bytes| bytes > 0) {
            spilling.push((object.name, frames));
        }
    }
    assert!(spilling.is_empty(), "{spilling:?}");
}

#[test]
fn only_head_dim_256_may_spill_on_sm_80() {
    assert_no_spills("sm_80", "sm_80");
}

#[test]
fn only_head_dim_256_may_spill_on_sm_90() {
    assert_no_spills("sm_80", "sm_90");
}

#[test]
fn hoppers_own_kernels_neither_spill_nor_serialise_their_products() {
    assert_no_spills("sm_90a", "sm_90a");
}

#[test]
fn hoppers_own_kernels_use_wgmma() {
    for object in ptx_objects("sm_90a") {
        for kernel in str::from_utf8(object.bytes).unwrap().split(".entry ").skip(1) {
            let has_products = !kernel.starts_with("flash_bwd5_first_key");
            assert_eq!(kernel.contains("wgmma.mma_async"), has_products, "{}", object.name);
        }
    }
}

#[test]
fn attention_kernels_load_asynchronously_and_use_tensor_cores_unless_in_fp32() {
    for object in ptx_objects("sm_80") {
        let text = str::from_utf8(object.bytes).unwrap();
        let kernels: Vec<_> = text.split(".entry ").skip(1).collect();
        assert_eq!(kernels.len(), object.kernels.len());
        for kernel in kernels {
            let is_attention = kernel.starts_with("flash_fwd") || kernel.starts_with("flash_bwd");
            if is_attention && !kernel.starts_with("flash_bwd5_first_key") {
                let is_fp32 = object.name.starts_with("fp32");
                assert_eq!(kernel.contains("mma.sync"), !is_fp32, "{}", object.name);
                let through_registers =
                    is_fp32 || ["decode", "d512"].iter().any(|x| object.name.contains(x));
                assert!(through_registers || kernel.contains("cp.async.cg"), "{}", object.name);
                // These multiply nothing by columns.
                let by_rows = ["flash_bwd_dbias", "flash_bwd5_prepare"];
                let transposes = !is_fp32 && !by_rows.iter().any(|name| kernel.starts_with(name));
                assert_eq!(kernel.contains("ldmatrix"), transposes, "{}", object.name);
            }
            // Without a rounding mode, ptxas may fuse a product into a sum.
            assert!(!kernel.contains("mul.f32") && !kernel.contains("sub.f32"));
        }
    }
}
