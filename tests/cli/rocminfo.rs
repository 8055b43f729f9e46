//! `doctor --rocminfo`, on made-up machines and on what becomes of their text.

use std::fs::{self, File};

use flash_attn_hip::code_objects;
use serde_json::{Value, json};

use crate::shell::Shell;

/// Architecture, product name, wave size, compute units, and a generic target or nothing.
type Gpu = (&'static str, &'static str, u32, u32, &'static str);

const INTEGRATED: Gpu = ("gfx1036", "AMD Radeon Graphics", 32, 2, "gfx10-3-generic");
const RADEON: Gpu = ("gfx1100", "Radeon RX 7900 XTX", 32, 96, "gfx11-generic");
const INSTINCT: Gpu = ("gfx90a", "", 64, 104, "");
const GPUS: [Gpu; 4] = [INTEGRATED, RADEON, INSTINCT, INSTINCT];

const NO_AGENTS: &str = "ROCk module is loaded\nRuntime Version: 1.1\n==========\nHSA Agents\n==========\n***  Done ***\n";

fn field(depth: usize, label: &str, value: impl ToString) -> String {
    format!("{:depth$}{label:25}{:35}\n", "", value.to_string())
}

fn agent(number: usize, [name, product, kind]: [&str; 3], units: u32) -> String {
    let uuid = if kind == "DSP" { "AIE" } else { kind };
    format!("*******\nAgent {number}\n*******\n")
        + &field(2, "Name:", name)
        + &field(2, "Uuid:", format!("{uuid}-XX"))
        + &field(2, "Marketing Name:", product)
        + &field(2, "Vendor Name:", if kind == "CPU" { "CPU" } else { "AMD" })
        + &field(2, "Feature:", "KERNEL_DISPATCH")
        + &field(2, "Device Type:", kind)
        + &field(2, "Cacheline Size:", "64(0x40)")
        + &field(2, "Compute Unit:", units)
        + &field(2, "SIMDs per CU:", 2)
}

/// What `rocminfo` prints for a CPU, these GPUs and an NPU.
fn listing(gpus: &[Gpu]) -> String {
    let mut text = "\x1b[37mROCk module version 6.12.12 is loaded\x1b[0m\n".to_owned()
        + &field(0, "Runtime Version:", "1.15")
        + "==========\nHSA Agents\n==========\n"
        + &agent(1, ["AMD Ryzen 9 w/ Radeon Graphics", "AMD Ryzen 9", "CPU"], 24);
    for (number, &(arch, product, wave, units, generic)) in (2..).zip(gpus) {
        text += &agent(number, [arch, product, "GPU"], units);
        text += &field(2, "Wavefront Size:", format!("{wave}({wave:#x})"));
        let features = if wave == 64 { ":sramecc+:xnack-" } else { "" };
        for (number, isa) in (1..).zip([arch, generic]).filter(|(_, isa)| !isa.is_empty()) {
            text += &format!("    ISA {number}\n");
            text += &field(6, "Name:", format!("amdgcn-amd-amdhsa--{isa}{features}"));
            text += &field(6, "Fast f16:", "TRUE");
        }
    }
    text + &agent(gpus.len() + 2, ["aie2", "AIE-ML", "DSP"], 0) + "*** Done ***\n"
}

fn pasted(text: impl AsRef<[u8]>) -> Shell {
    let shell = Shell::new();
    fs::write(shell.path("paste"), text).unwrap();
    shell
}

#[track_caller]
fn judge(text: impl AsRef<[u8]>) -> Value {
    pasted(text).json("doctor --rocminfo paste")
}

fn column(report: &Value, key: &str) -> Value {
    report["devices"].as_array().unwrap().iter().map(|device| device[key].clone()).collect()
}

fn says(report: &Value, words: &str) -> bool {
    report["findings"].to_string().contains(words)
}

fn grep(text: &str, words: &[&str]) -> String {
    let lines = text.split_inclusive('\n');
    lines.filter(|line| words.iter().any(|word| line.contains(word))).collect()
}

#[test]
fn it_lists_each_gpu_and_no_other_agent() {
    let report = judge(listing(&GPUS));
    assert_eq!(column(&report, "id"), json!(["hip:0", "hip:1", "hip:2", "hip:3"]));
    assert_eq!(column(&report, "arch"), json!(GPUS.map(|gpu| gpu.0)));
    assert_eq!(column(&report, "name"), json!(GPUS.map(|gpu| gpu.1)));
    assert_eq!(column(&report, "wave_size"), json!(GPUS.map(|gpu| gpu.2)));
    assert_eq!(column(&report, "compute_units"), json!(GPUS.map(|gpu| gpu.3)));
    let versions = json!({ "hsa_version": "1.15", "driver_version": "6.12.12", "complete": true });
    assert_eq!(report["rocminfo"], versions);
}

#[test]
fn it_says_what_to_build_and_whether_this_build_has_it() {
    let unsupported = ("gfx701", "Hawaii", 64, 44, "");
    let text = listing(&[RADEON, unsupported, INSTINCT, INSTINCT]);
    let (report, shell) = (judge(&text), pasted(&text));
    assert_eq!(report["archs_to_build"], "gfx1100,gfx90a");
    assert!(says(&report, "this library has no kernels for gfx701 (Hawaii)"), "{report}");

    let is_built = code_objects().iter().any(|object| object.arch == "gfx90a");
    assert_eq!(report["devices"][2]["has_kernels"], is_built);
    assert_eq!(report["default_device"] == "hip:2", is_built);
    assert_eq!(says(&report, "this build has no kernels for gfx90a"), !is_built, "{report}");

    let mut command = shell.command("doctor --rocminfo -");
    let output = command.stdin(File::open(shell.path("paste")).unwrap()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains(" FLASH_ATTN_HIP_ARCHS=gfx1100,gfx90a\n"), "{text}");
}

#[test]
fn generic_code_is_doubted_unless_the_runtime_lists_its_target() {
    let old = judge(listing(&[("gfx1102", "", 32, 32, "")]));
    let is_generic = old["devices"][0]["kernel_target"] == "gfx11-generic";
    assert_eq!(says(&old, "needs ROCm 6.4"), is_generic, "{old}");
    assert!(!says(&judge(listing(&[("gfx1102", "", 32, 32, "gfx11-generic")])), "ROCm 6.4"));
}

#[test]
fn a_paste_reads_like_the_original() {
    let text = listing(&GPUS);
    let each_line = |change: &dyn Fn(&str) -> String| text.lines().map(change).collect::<String>();
    let words: Vec<_> = text.split_whitespace().collect();
    let utf16 = |order: fn(u16) -> [u8; 2], mark: &str| -> Vec<u8> {
        mark.encode_utf16().chain(text.encode_utf16()).flat_map(order).collect()
    };
    let pastes: Vec<(&str, Vec<u8>)> = vec![
        ("CRLF and a BOM", format!("\u{feff}{}", text.replace('\n', "\r\n")).into()),
        ("CR", text.replace('\n', "\r").into()),
        ("UTF-16 LE", utf16(u16::to_le_bytes, "\u{feff}")),
        ("UTF-16 BE", utf16(u16::to_be_bytes, "\u{feff}")),
        ("UTF-16 without a BOM", utf16(u16::to_le_bytes, "")),
        ("no-break spaces", text.replace(' ', "\u{a0}").into()),
        ("those in Latin-1", text.bytes().map(|b| if b == b' ' { 0xa0 } else { b }).collect()),
        ("zero-width spaces", text.replace("gfx", "gfx\u{200b}").into()),
        ("smart dashes", text.replace("--", "–").into()),
        ("one line", words.join(" ").into()),
        ("lines run together", each_line(&|line| line.trim().into()).into()),
        ("markdown", each_line(&|line| line.replace('*', "").trim().to_owned() + "\n\n").into()),
        ("bold labels", text.replace("Name:", "**Name**:").replace("gfx90a ", "`gfx90a`").into()),
        (
            "a table",
            each_line(&|line| format!("| {} | |\n", line.replacen(": ", ": | ", 1))).into(),
        ),
        ("a quotation", each_line(&|line| format!("> > {line}\n")).into()),
        ("a log", each_line(&|line| format!("2025-03-01T10:00:07Z [node3] 0: {line}\n")).into()),
        ("HTML", text.replace(' ', "&nbsp;").replace('\n', "<br/>").replace(':', "&#58;").into()),
        ("HTML escaped twice", text.replace(' ', "&amp;nbsp;").into()),
        ("highlighted HTML", text.replace(':', "<span class=\"p\">:</span>").into()),
        ("JSON", json!({ "body": text }).to_string().into()),
        ("colours", text.replace("gfx", "\x1b[01;31m\x1b[Kgfx\x1b[m\x1b[K").into()),
        ("colours without ESC", text.replace("gfx", "[01;31mgfx[0m").into()),
        (
            "a bug report",
            format!("My gfx906 works.\n{}\n```{text}```", grep(&text, &["Name"])).into(),
        ),
    ];
    let original = judge(&text);
    for (what, paste) in pastes {
        assert_eq!(judge(paste), original, "{what}");
    }
    let without_spaces = judge(text.replace(' ', ""));
    for key in ["arch", "wave_size", "compute_units"] {
        assert_eq!(column(&without_spaces, key), column(&original, key));
    }
}

#[test]
fn a_part_gives_what_it_holds_and_a_note() {
    let text = listing(&GPUS);
    let archs = json!(GPUS.map(|gpu| gpu.0));
    for words in [&["gfx"][..], &["Name"], &["amdgcn"], &["Agent", "gfx"], &["Marketing", "gfx"]] {
        let report = judge(grep(&text, words));
        assert_eq!(column(&report, "arch"), archs, "{words:?}");
        assert_eq!(column(&report, "wave_size"), json!([32, 32, 64, 64]), "{words:?}");
        assert_eq!(column(&report, "compute_units"), json!([null, null, null, null]), "{words:?}");
        assert!(says(&report, "only a part"), "{report}");
    }
    let report = judge(grep(&text, &["gfx", "Compute Unit"]));
    assert_eq!(column(&report, "compute_units"), json!([2, 96, 104, 104]));

    let at = |words| text.find(words).unwrap();
    let without_start = judge(&text[at("Wavefront")..]);
    assert_eq!(column(&without_start, "arch"), archs);
    assert_eq!(column(&without_start, "compute_units"), json!([null, 96, 104, 104]));
    let cut_in_a_name = judge(&text[..at("gfx1100") + 6]);
    assert_eq!(column(&cut_in_a_name, "arch"), json!(["gfx1036"]));
    // The CPU's count of cores must not become the GPU's.
    let without_middle =
        judge([&text[..at("SIMDs")], "[...]\n", &text[at("Wavefront")..]].concat());
    assert_eq!(without_middle["devices"], without_start["devices"]);

    assert!(says(&judge(grep(&text, &["Device Type"])), "lacks the architecture of 4"));
    assert!(says(&judge(text.repeat(2)), "holds 2 listings"));
}

#[test]
fn the_first_releases_are_read_too() {
    let text = listing(&[("gfx803", "", 64, 64, "")])
        .replace("amdgcn-amd-amdhsa--gfx803:sramecc+:xnack-", "AMD:AMDGPU:8:0:3")
        .replace("64(0x40)", "64");
    let report = judge(grep(&text, &["Agent", "  Name", "Type", "Unit", "Wavefront", "Done"]));
    assert_eq!(column(&report, "arch"), json!(["gfx803"]));
    assert_eq!(column(&report, "compute_units"), json!([64]));
}

#[test]
fn each_failure_of_rocminfo_has_its_own_fix() {
    let unopened = |why| {
        format!("ROCk module is loaded\n\x1b[31mUnable to open /dev/kfd read-write: {why}\x1b[0m\n")
    };
    let in_wsl = |text: &str| format!("WSL environment detected.\n{text}");
    let failed = "hsa api call failure at: rocminfo.cc:1\nCall returned HSA_STATUS_ERROR: no\n";
    for (text, what, fix) in [
        ("ROCk module is NOT loaded, possibly no GPU devices".into(), "not loaded", "modprobe"),
        (unopened("No such file or directory"), "/dev/kfd is missing", "--device /dev/kfd"),
        (unopened("Permission denied") + failed, "may not open /dev/kfd", "usermod"),
        (unopened("Bad address"), "does not open (Bad address)", "dmesg"),
        (failed.into(), "fails with HSA_STATUS_ERROR", "renderD"),
        ("bash: rocminfo: command not found".into(), "PATH", "/opt/rocm/bin"),
        (NO_AGENTS.into(), "finds no agent", "topology/nodes"),
        (NO_AGENTS.replace('\n', " "), "finds no agent", "topology/nodes"),
        (in_wsl(""), "under WSL", "driver in Windows"),
        (in_wsl(failed), "under WSL", "driver in Windows"),
        (in_wsl("hsa_init Failed, possibly no supported GPU devices"), "under WSL", "librocdxg"),
        (in_wsl(NO_AGENTS), "under WSL", "driver in Windows"),
        (in_wsl(&listing(&[])), "under WSL", "/dev/dxg"),
        (in_wsl(&format!("ROCR: unsupported GPU\n{failed}")), "does not support", "list of GPUs"),
        ("6.6.87.2-microsoft-standard-WSL2\nROCk module is NOT loaded".into(), "WSL", "/dev/dxg"),
        (
            "'rocminfo' is not recognized as an internal or external command".into(),
            "Windows",
            "hipInfo.exe",
        ),
        ("hipinfo : The term 'hipinfo' is not recognized as".into(), "Windows", "hipInfo.exe"),
        ("error: 'hipErrorNoDevice'(100) at hipInfo.cpp:208".into(), "hipInfo fails", "Adrenalin"),
        (r#"checkHipErrors() HIP API error = 0100 "no ROCm""#.into(), "hipInfo fails", "SDK 6.4"),
    ] {
        let report = judge(text);
        assert_eq!(report["devices"], json!([]));
        let [finding] = report["findings"].as_array().unwrap().as_slice() else {
            panic!("{report}")
        };
        assert_eq!(finding["severity"], "problem");
        assert!(finding["message"].as_str().unwrap().contains(what), "{finding}");
        assert!(finding["fix"].as_str().unwrap().contains(fix), "{finding}");
    }
}

#[test]
fn a_listing_whose_agents_were_cut_out_is_only_a_part() {
    let cut = NO_AGENTS.replace("***  Done", "[...]\n*** Done");
    for text in [&cut, NO_AGENTS.split("***").next().unwrap()] {
        let report = judge(text);
        assert!(says(&report, "only a part") && !says(&report, "no agent"), "{report}");
    }
}

#[test]
fn a_gpu_that_wsl_lists_is_as_good_as_any() {
    let text = listing(&[RADEON]);
    let mut in_wsl = judge(format!("WSL environment detected.\n{text}"));
    assert_eq!(std::mem::replace(&mut in_wsl["system"], json!("Linux")), "WSL");
    assert_eq!(in_wsl, judge(text));
}

/// What `hipInfo` prints for these GPUs, which are of RDNA.
fn hipinfo(gpus: &[Gpu]) -> String {
    let device = |(index, &(arch, product, wave, units, _)): (usize, &Gpu)| {
        format!("{:-<80}\n", "")
            + &field(0, "device#", index)
            + &field(0, "Name:", product)
            + &field(0, "pciBusID:", 3)
            + &field(0, "multiProcessorCount:", units / 2)
            + &field(0, "warpSize:", wave)
            + &field(0, "gcnArchName:", arch)
            + &field(0, "non-peers:", "device#0 device#1")
            + &field(0, "memInfo.total:", "23.98 GB")
    };
    gpus.iter().enumerate().map(device).collect()
}

#[test]
fn hipinfo_gets_the_verdict_of_rocminfo() {
    let (gpus, keys) = ([INTEGRATED, RADEON], ["id", "arch", "name", "wave_size", "compute_units"]);
    let (text, of_rocminfo) = (hipinfo(&gpus), judge(listing(&gpus)));
    let powershell = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let powershell: Vec<_> = powershell.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for report in [judge(&text), judge(text.replace('\n', " ")), judge(powershell)] {
        assert_eq!(keys.map(|key| column(&report, key)), keys.map(|key| column(&of_rocminfo, key)));
        assert_eq!(report["system"], "Windows");
        assert!(!says(&report, "rocminfo") && !says(&report, "only a part"), "{report}");
        for key in ["default_device", "archs_to_build"] {
            assert_eq!(report[key], of_rocminfo[key], "{report}");
        }
    }
    let second = text.rsplit_once("-\n").unwrap().1;
    for part in [second, text.rsplit_once("non-peers").unwrap().0] {
        let report = judge(part);
        assert!(says(&report, "only a part") && says(&report, "run `hipInfo >"), "{report}");
    }
    assert!(says(
        &judge(text.rsplit_once("gcnArchName").unwrap().0),
        "lacks the architecture of 1"
    ));
    assert_eq!(pasted(&text).json("doctor --hipinfo paste"), judge(&text));
    assert_eq!(column(&judge(grep(&text, &["gfx"])), "arch"), json!(["gfx1036", "gfx1100"]));
    assert_eq!(judge(listing(&gpus) + &text), of_rocminfo);
}

#[test]
fn text_without_a_gpu_gets_a_message() {
    let report = judge(listing(&[]));
    assert_eq!((&report["devices"], &report["default_device"]), (&json!([]), &json!("cpu")));
    assert!(says(&report, "found no GPU"), "{report}");
    assert!(pasted(listing(&[])).text("doctor --rocminfo paste").contains("No GPU"));

    let refuses = |text: &[u8], words| pasted(text).refuses("doctor --rocminfo paste", 2, words);
    refuses(b" \n", &["no GPU", "paste", "is empty"]);
    refuses(b"Name: torch\n\xff\x00\xfe", &["no GPU", "not the output of rocminfo"]);
    refuses(b"gfx000\ngfx90a\ngfx90a\n", &["no GPU", "FLASH_ATTN_HIP_ARCHS=gfx90a."]);
    Shell::new().refuses("doctor --rocminfo absent", 2, &["cannot read absent"]);
}

/// Cuts, repeats, overwrites or inserts somewhere in `text`.
fn damage(text: &mut Vec<u8>, random: &mut fastrand::Rng) {
    const WORDS: &str = "Agent 0|Agent 18446744073709551615|Agent 99999999999999999999|Done|Name:|\
        Name: gfx|Name: gfx9zz|Name: gfx1999|Name: AMD:AMDGPU:9:0:6|Name: AMD:AMDGPU:0:0:0|Uuid: é€|\
        Device Type: GPU|Compute Unit: 18446744073709551615|Compute Unit: -1|Wavefront Size: 0|\
        Marketing Name:|amdgcn-amd-amdhsa--gfx12-generic|&#x110000;|&amp;amp;|<br|\x1b[|\u{feff}|\0|\n|\
        Call returned |/dev/kfd read-write: |ROCk module version |Runtime Version: 1.|\
        WSL environment detected.|gcnArchName: gfx1100|multiProcessorCount: 18446744073709551615";
    let at = random.usize(..=text.len());
    let most = random.choice([3, 80, 2000]).unwrap();
    let span = at..text.len().min(at + random.usize(..most));
    let word = random.choice(WORDS.split('|').collect::<Vec<_>>()).unwrap();
    match random.u8(..5) {
        0 => drop(text.drain(span)),
        1 => {
            let (copy, to) = (text[span].to_vec(), random.usize(..=text.len()));
            text.splice(to..to, copy);
        }
        2 => random.fill(&mut text[span]),
        3 => drop(text.splice(span, word.bytes())),
        _ => drop(text.splice(at..at, word.bytes())),
    }
}

#[test]
fn damaged_text_gets_a_sound_report_or_a_message() {
    for seed in crate::common::fuzz_seeds(200) {
        let random = &mut fastrand::Rng::with_seed(seed);
        let print = if random.u8(..4) == 0 { hipinfo } else { listing };
        let mut text = print(&GPUS[..random.usize(..=GPUS.len())]).into_bytes();
        (0..1 << random.u8(..7)).for_each(|_| damage(&mut text, random));
        let line = ["doctor --rocminfo paste", "doctor --rocminfo paste --json"][seed as usize % 2];
        let shell = pasted(&text);
        let output = shell.command(line).output().unwrap();
        let context = format!("seed {seed}: {output:?}");
        if output.status.code() == Some(2) {
            assert!(output.stderr.starts_with(b"error: no GPU is listed"), "{context}");
            continue;
        }
        assert!(output.status.success() && output.stderr.is_empty(), "{context}");
        assert!(!output.stdout.contains(&0x1b), "{context}");
        if line.ends_with("--json") {
            let report: Value = serde_json::from_slice(&output.stdout).unwrap();
            for device in report["devices"].as_array().unwrap() {
                assert!(device["arch"].as_str().unwrap().starts_with("gfx"), "{context}");
                assert!(matches!(device["wave_size"].as_u64(), None | Some(32 | 64)), "{context}");
            }
        }
    }
}
