//! What compilers make of the kernels for AMD.

mod common;
#[path = "../build/compiler.rs"]
#[allow(dead_code, reason = "`build.rs` uses the rest")]
mod compiler;
#[path = "common/disassembly.rs"]
mod disassembly;
#[path = "../build/errata/mod.rs"]
mod errata;
#[path = "../build/sources.rs"]
mod sources;
#[path = "../src/gpu/table/mod.rs"]
#[allow(dead_code, reason = "the library uses the rest")]
mod table;
#[path = "../build/target.rs"]
#[allow(dead_code, reason = "`build.rs` uses the rest")]
mod target;

use std::env;
use std::path::PathBuf;

use compiler::Compiler;
use disassembly::{Code, Instruction};
use flash_attn_hip::{CodeObject, code_objects};
use rayon::prelude::*;
use table::{Family, Unit};
use target::Target;

/// Of the chips without matrix instructions, whose products are long.
const INSTRUCTION_CACHE_BYTES: usize = 32 << 10;

enum Product {
    Matrix(&'static str),
    /// Any mnemonic that contains one of these.
    Vector(&'static [&'static str]),
}

impl Product {
    /// None for a kernel that multiplies no matrices.
    fn of(arch: &str, symbol: &str) -> Option<Self> {
        if symbol.contains("first_key") {
            return None;
        }
        let dtype =
            ["fp8", "fp16", "bf16", "fp32"].into_iter().find(|dtype| symbol.contains(dtype))?;
        Some(match (Family::of(arch).unwrap().name, dtype) {
            ("gfx908", "bf16") => Self::Matrix("v_mfma_f32_32x32x4bf16"),
            ("gfx908" | "gfx90a", "fp16") => Self::Matrix("v_mfma_f32_32x32x8f16"),
            ("gfx90a", "bf16") => Self::Matrix("v_mfma_f32_32x32x8bf16_1k"),
            ("gfx908" | "gfx90a", "fp32") => Self::Matrix("v_mfma_f32_16x16x4f32"),
            ("gfx942", "fp16") => Self::Matrix("v_mfma_f32_32x32x8_f16"),
            ("gfx942", "bf16") => Self::Matrix("v_mfma_f32_32x32x8_bf16"),
            ("gfx950", "fp16") => Self::Matrix("v_mfma_f32_32x32x16_f16"),
            ("gfx950", "bf16") => Self::Matrix("v_mfma_f32_32x32x16_bf16"),
            ("gfx942" | "gfx950", "fp32") => Self::Matrix("v_mfma_f32_16x16x4_f32"),
            ("gfx11" | "gfx12", "fp16") => Self::Matrix("v_wmma_f32_16x16x16_f16"),
            ("gfx11" | "gfx12", "bf16") => Self::Matrix("v_wmma_f32_16x16x16_bf16"),
            ("gfx942", "fp8") => Self::Matrix("v_mfma_f32_32x32x16_fp8_fp8"),
            ("gfx950", "fp8") => Self::Matrix("v_mfma_f32_32x32x64_f8f6f4"),
            ("gfx12", "fp8") => Self::Matrix("v_wmma_f32_16x16x16_fp8_fp8"),
            ("gfx906" | "gfx103x", "fp16") => Self::Vector(&["dot2_f32_f16", "dot2c_f32_f16"]),
            ("gfx803", _) => Self::Vector(&["v_mac_f32", "v_mad_f32"]),
            _ => Self::Vector(&["fma_f32", "fmac_f32", "fma_mix_f32"]),
        })
    }

    fn fills(&self, body: &[&Instruction]) -> bool {
        match self {
            Self::Matrix(name) => {
                let products: Vec<_> = body.iter().filter(|i| i.is_matrix()).collect();
                !products.is_empty() && products.iter().all(|product| product.mnemonic == *name)
            }
            // The least is one round of two products at head dim 32.
            Self::Vector(names) => {
                // RDNA 3 writes the second of two paired instructions among the operands.
                let texts = body.iter().flat_map(|i| [&i.mnemonic, &i.operands]);
                texts.filter(|text| names.iter().any(|name| text.contains(name))).count() >= 64
            }
        }
    }
}

fn check_main_loop(code: &Code, product: &Product, symbol: &str) -> Result<(), String> {
    // A compiler may leave the barriers out of a block of one wave.
    let is_mark = if symbol.ends_with("one_wave") {
        Instruction::is_wide_load
    } else {
        Instruction::is_barrier
    };
    let loops = code.find(is_mark).into_iter().map(|mark| code.loop_around(mark));
    let loops: Vec<_> = loops.filter(|body| product.fills(body)).collect();
    if loops.is_empty() {
        return Err("no loop has the right product".into());
    }
    // The decode kernel has a second loop, for fp8.
    let body = loops.iter().find(|body| body.iter().any(|i| i.is_wide_load()));
    let body = body.ok_or("the main loop has no load of 16 bytes")?;
    // A general kernel branches around most of its options.
    let bytes: usize = body.iter().map(|instruction| instruction.bytes).sum();
    let runs_whole = matches!(product, Product::Vector(_))
        && !["general", "decode", "latent"].iter().any(|end| symbol.ends_with(end));
    if runs_whole && bytes > INSTRUCTION_CACHE_BYTES {
        return Err(format!("the main loop has {bytes} bytes"));
    }
    Ok(())
}

/// How many barriers a trip of the main loop has for its teams' sums. The next tile's copies go to
/// another buffer, and so may pass those.
fn team_barriers(symbol: &str) -> usize {
    let is = |kernel| symbol.starts_with(kernel) && symbol.contains("d512");
    if is("flash_bwd_") || is("flash_bwd5_dkv") { 4 } else { usize::from(is("flash_fwd")) }
}

/// The simulator cannot see this, and the compiler has got it wrong.
fn check_waits(code: &Code, team_barriers: usize) -> Result<(), String> {
    let stores = code.find(|i| ["ds_write", "ds_store"].iter().any(|m| i.mnemonic.starts_with(m)));
    let mut copies =
        code.find(|i| i.mnemonic.starts_with("buffer_load") && i.operands.ends_with(" lds"));
    if stores.is_empty() && copies.is_empty() {
        return Err("nothing writes to LDS".into());
    }
    let ends_stores = |i: &Instruction| match i.mnemonic.as_str() {
        "s_waitcnt" => i.operands.contains("lgkmcnt(0)"),
        "s_wait_dscnt" | "s_wait_loadcnt_dscnt" | "s_wait_storecnt_dscnt" => {
            i.operands == "0x0" || i.operands.ends_with("00")
        }
        _ => false,
    };
    let ends_copies =
        |i: &Instruction| i.mnemonic == "s_waitcnt" && i.operands.contains("vmcnt(0)");
    let barriers = code.find(Instruction::is_barrier);
    for _ in 0..team_barriers {
        copies = &code.reachable(&copies, |i| ends_copies(i) || i.is_barrier()) & &barriers;
    }
    let in_flight = &code.reachable(&stores, ends_stores) | &code.reachable(&copies, ends_copies);
    match barriers.intersection(&in_flight).next() {
        Some(barrier) => Err(format!("a write to LDS can be in flight at barrier {barrier:#x}")),
        None => Ok(()),
    }
}

/// What is wrong with the attention kernels among `symbols`.
fn faults(objdump: &str, arch: &str, code_object: &[u8], symbols: &[String]) -> Vec<String> {
    let kernels = disassembly::kernels(objdump, code_object);
    let fault = |symbol: &String| {
        let (code, product) = (&kernels[symbol], Product::of(arch, symbol)?);
        // That kernel multiplies one tile, and has no loop.
        let in_loop = if symbol.contains("prepare") {
            Ok(())
        } else {
            check_main_loop(code, &product, symbol)
        };
        let fault = in_loop.and(check_waits(code, team_barriers(symbol))).err()?;
        Some(format!("{symbol} on {arch}: {fault}"))
    };
    symbols.iter().filter_map(fault).collect()
}

fn amd_objects() -> Vec<&'static CodeObject> {
    let objects: Vec<_> =
        code_objects().iter().filter(|object| object.arch.starts_with("gfx")).collect();
    if objects.is_empty() {
        common::skip("on machine code: this build has no AMD kernels");
    }
    objects
}

fn objdump() -> Option<String> {
    let found = disassembly::objdump();
    if found.is_none() {
        common::skip("on disassembly: install llvm-22");
    }
    found
}

#[test]
fn no_kernel_spills() {
    let mut spilling = Vec::new();
    for object in amd_objects() {
        let kernels = object.kernels.iter().filter(|kernel| kernel.scratch_bytes != Some(0));
        spilling.extend(kernels.map(|kernel| format!("{} on {}", kernel.symbol, object.arch)));
    }
    assert!(spilling.is_empty(), "{spilling:#?}");
}

#[test]
fn main_loops_have_their_products_wide_loads_and_waits() {
    let Some(objdump) = objdump() else { return };
    let check = |object: &CodeObject| {
        let symbols: Vec<_> = object.kernels.iter().map(|kernel| kernel.symbol.into()).collect();
        faults(&objdump, object.arch, object.bytes, &symbols)
    };
    let faults: Vec<_> = amd_objects().into_par_iter().flat_map(check).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

/// Builds as `build.rs` would: every unit in the full run, and otherwise a sample.
fn check_old_clang(version: u32, archs: &[&str]) {
    // An old compiler's scheduler can hang on such kernels.
    let launcher = ["timeout", "300", &format!("clang-{version}")];
    let Some(compiler) = Compiler::identify(&launcher, false) else {
        return common::skip(&format!(
            "with old compilers: install clang-{version} and lld-{version}"
        ));
    };
    let Some(objdump) = objdump() else { return };
    let scratch = tempfile::tempdir().unwrap();
    let cache = env::var_os("FLASH_ATTN_HIP_CACHE").map_or(scratch.path().into(), PathBuf::from);

    let sample = [
        "bf16_d128",
        "fp16_d64_five_products",
        "fp16_d64_general",
        "fp32_d32_general",
        "bf16_d128_decode",
        "bf16_d512",
    ];
    let is_wanted = |unit: &Unit| common::is_full_run() || sample.contains(&unit.name().as_str());
    for arch in archs {
        let target = Target::new(arch, true).unwrap();
        let units: Vec<_> = Unit::of(target.family).filter(is_wanted).collect();
        assert!(units.len() >= sample.len());
        for &unit in &units {
            let built = compiler.compile_cached(&target, unit, &cache, scratch.path());
            let faults = faults(&objdump, arch, &built.unwrap(), &unit.symbols());
            assert!(faults.is_empty(), "{faults:#?}");
        }
    }
}

#[test]
#[ignore = "compiles kernels"]
fn clang_16_builds_gfx90a() {
    check_old_clang(16, &["gfx90a"]);
}

#[test]
#[ignore = "compiles kernels"]
fn clang_19_builds_gfx90a_and_gfx1100() {
    check_old_clang(19, &["gfx90a", "gfx1100"]);
}
