//! The shipped machine code keeps the rules of `docs/errata.md`, and each rule can be broken.

#[path = "../common/mod.rs"]
mod common;
#[path = "../../build/compiler.rs"]
#[allow(dead_code, reason = "`build.rs` uses the rest")]
mod compiler;
#[path = "../common/disassembly.rs"]
#[allow(dead_code, reason = "`machine_code.rs` uses the rest")]
mod disassembly;
#[path = "../../build/errata/mod.rs"]
mod errata;
mod examples;
#[path = "../../build/sources.rs"]
mod sources;
#[path = "../../src/gpu/table/mod.rs"]
#[allow(dead_code, reason = "the library uses the rest")]
mod table;
#[path = "../../build/target.rs"]
#[allow(dead_code, reason = "`build.rs` uses the rest")]
mod target;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use compiler::Compiler;
use examples::EXAMPLES;
use flash_attn_hip::{CodeObject, code_objects};
use rayon::prelude::*;
use table::{Family, Unit};
use target::Target;

fn broken_rules(arch: &str, listing: &str) -> BTreeSet<&'static str> {
    errata::check(arch, listing).unwrap().iter().map(|finding| finding.rule).collect()
}

/// What one of LLVM's tools prints for `input`, or none after a skip.
fn llvm(tool: &str) -> Option<impl Fn(&[&str], &[u8]) -> String + Sync> {
    let Some(objdump) = disassembly::objdump() else {
        common::skip("on disassembly: install llvm-22");
        return None;
    };
    let program = objdump.replace("objdump", tool);
    Some(move |flags: &[&str], input: &[u8]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, input).unwrap();
        let output = Command::new(&program).args(flags).arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    })
}

/// The instructions of a code object, and then its kernels' descriptors.
fn disassemble(objdump: impl Fn(&[&str], &[u8]) -> String, object: &CodeObject) -> String {
    /// The byte of a descriptor that has the number of user SGPRs in bits 1 to 5.
    const USER_SGPR_BYTE: usize = 52;
    let mut listing = objdump(&["-d", "--symbolize-operands", "--no-leading-addr"], object.bytes);
    for symbol in objdump(&["-D", "--section=.rodata"], object.bytes).split("\n\n") {
        let Some((label, directives)) = symbol.split_once(".kd>:\n") else { continue };
        // The disassembler leaves that number out. In this section an address is a file offset.
        let address = usize::from_str_radix(label.split(' ').next().unwrap(), 16).unwrap();
        let count = object.bytes[address + USER_SGPR_BYTE] >> 1 & 31;
        listing += &format!("{directives}\n.amdhsa_user_sgpr_count {count}\n");
    }
    listing
}

fn amd_objects() -> Vec<&'static CodeObject> {
    let objects: Vec<_> = code_objects().iter().filter(|x| x.arch.starts_with("gfx")).collect();
    if objects.is_empty() {
        common::skip("on machine code: this build has no AMD kernels");
    }
    objects
}

/// RDNA 1 gets such a branch wrong. Only the assembler knows the distance, and it adds an `s_nop`.
fn has_branch_of_63_words(listing: &str) -> bool {
    let mut branches = listing.lines().filter(|line| line.contains("branch"));
    branches
        .any(|line| line.split(' ').any(|word| word.starts_with("BF8") && word.ends_with("003F")))
}

#[test]
fn the_assembler_keeps_rdna_1_from_a_branch_of_63_words() {
    let (Some(mc), Some(objdump)) = (llvm("mc"), llvm("objdump")) else { return };
    let source = format!("s_cbranch_scc1 .Lend\n{}.Lend: s_endpgm", "s_nop 0\n".repeat(63));
    for (chip, has_one) in [("gfx1030", true), ("gfx1010", false)] {
        let object = tempfile::NamedTempFile::new().unwrap();
        let (cpu, path) = (format!("-mcpu={chip}"), object.path().to_str().unwrap());
        mc(&["-triple=amdgcn", &cpu, "-filetype=obj", "-o", path], source.as_bytes());
        let listing = objdump(&["-d"], &fs::read(path).unwrap());
        assert_eq!(has_branch_of_63_words(&listing), has_one, "{listing}");
    }
}

/// The build has checked its compiler's text. This checks the bytes that came of it.
#[test]
fn the_shipped_code_keeps_every_rule() {
    let Some(objdump) = llvm("objdump") else { return };
    let faults = |object: &CodeObject| {
        let listing = disassemble(&objdump, object);
        let has = |symbol| listing.contains(&format!("<{symbol}>:"));
        assert!(object.kernels.iter().all(|kernel| has(kernel.symbol)));
        let mut broken = broken_rules(object.arch, &listing);
        if Family::of(object.arch).unwrap().name == "gfx101x" && has_branch_of_63_words(&listing) {
            broken.insert("offset-3f-bug");
        }
        (!broken.is_empty()).then(|| format!("{}: {broken:?}", object.file_name))
    };
    let faults: Vec<_> = amd_objects().into_par_iter().filter_map(faults).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_shipped_code_breaks_rules_without_its_waits() {
    let Some(objdump) = llvm("objdump") else { return };
    for object in amd_objects().into_iter().filter(|object| object.name == "fp16_d64") {
        let (arch, listing) = (object.arch, disassemble(&objdump, object));
        let without = |wait: &str| {
            let lines: Vec<_> = listing.lines().filter(|line| !line.contains(wait)).collect();
            lines.join("\n")
        };
        let (wait, rule) = match Family::of(arch).unwrap().name {
            "gfx90a" | "gfx942" | "gfx950" => ("s_nop", "mfma-result"),
            "gfx908" => ("s_nop", "mfma-to-agpr-move"),
            "gfx101x" => ("s_waitcnt_vscnt", "lds-branch-memory"),
            "gfx11" if !arch.starts_with("gfx115") => ("s_waitcnt_depctr", "transcendental-use"),
            "gfx12" => ("s_wait_alu", "scalar-forwarding"),
            _ => ("s_wait", "unfinished-load"),
        };
        assert!(broken_rules(arch, &without(wait)).contains(rule), "{arch}");
        assert!(broken_rules(arch, &without("s_wait")).contains("unfinished-load"), "{arch}");
        if wait == "s_nop" {
            assert_eq!(broken_rules(arch, &errata::mend(arch, &without(wait)).unwrap()), [].into());
        }
    }
}

/// One side of an example as a kernel, in the words of LLVM's assembler.
fn listing(mc: impl Fn(&[&str], &[u8]) -> String, arch: &str, diff: &[&str], side: char) -> String {
    let lines = diff.iter().map(|line| line.strip_prefix(side).unwrap_or(line));
    let lines = lines.filter(|line| !line.starts_with(['-', '+']));
    let (descriptor, code): (Vec<_>, Vec<_>) = lines.partition(|line| line.starts_with(".amdhsa_"));
    let source = format!("kernel:\n{}\ns_endpgm\n", code.join("\n"));
    let code = mc(&["-triple=amdgcn", &format!("-mcpu={arch}")], source.as_bytes());
    let usual = ".amdhsa_kernel kernel\n.amdhsa_wavefront_size32 1\n.amdhsa_user_sgpr_count 15\n\
                 .amdhsa_system_sgpr_workgroup_id_x 1\n";
    [&code, usual, &descriptor.join("\n")].concat()
}

#[test]
fn each_example_breaks_its_rule_and_is_mended_or_refused() {
    let Some(mc) = llvm("mc") else { return };
    for &(rule, arch, diff) in EXAMPLES {
        let [wrong, right] = ['-', '+'].map(|side| listing(&mc, arch, diff, side));
        assert_eq!(broken_rules(arch, &wrong), [rule].into(), "{wrong}");
        assert_eq!(broken_rules(arch, &right), [].into(), "{right}");
        let needs_one_wait_state = !arch.starts_with("gfx1") && diff.contains(&"+s_nop 0");
        match errata::mend(arch, &wrong) {
            Ok(mended) => {
                assert!(needs_one_wait_state && mended.trim() == right.trim(), "{mended}")
            }
            Err(refusal) => assert!(!needs_one_wait_state && refusal.to_string().contains(rule)),
        }
    }
}

#[test]
fn every_rule_has_an_example_and_a_row_in_the_docs() {
    let page = include_str!("../../docs/errata.md");
    for name in errata::rules().map(|rule| rule.name) {
        assert!(EXAMPLES.iter().any(|example| example.0 == name), "no example of {name}");
        assert!(page.contains(&format!("\n| `{name}` |")), "no row for {name}");
    }
}

#[test]
fn a_listing_that_cannot_be_followed_is_refused() {
    let refusal = |listing| errata::mend("gfx90a", listing).unwrap_err().to_string();
    assert!(refusal("").contains("no kernel"));
    assert!(refusal("kernel:\ns_branch .Lelsewhere").contains("leads nowhere"));
}

/// They define `__GFX11__`, so gfx11's header would compile for them, with the wrong operands.
#[test]
fn gfx117x_gets_no_kernels() {
    assert!(["gfx1170", "gfx1171", "gfx1172"].iter().all(|chip| Family::of(chip).is_none()));
}

fn assert_compiler_breaks(rule: &str, version: u32, target: &Target) {
    let Some(compiler) = Compiler::identify(&[&format!("clang-{version}")], false) else {
        return common::skip(&format!("with that compiler: install clang-{version}"));
    };
    let unit = Unit::Attention { dtype: "bf16", head_dim: 32, general: false };
    let assembly = compiler.assembly(target, unit).unwrap();
    assert!(broken_rules(&target.arch, &assembly).contains(rule));
}

#[test]
#[ignore = "compiles kernels"]
fn clang_16_is_unsafe_for_rdna_3() {
    assert_compiler_breaks("release-without-nop", 16, &Target::new("gfx1100", true).unwrap());
}

#[test]
#[ignore = "compiles kernels"]
fn clang_19_is_unsafe_for_rdna_4() {
    assert_compiler_breaks("scalar-forwarding", 19, &Target::new("gfx1201", true).unwrap());
}
