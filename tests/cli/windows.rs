//! How the command finds the runtimes on Windows. Copies of the simulator stand in for them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, fs};

use serde_json::Value;

use crate::common;
use crate::run::{save_inputs, small_inputs};
use crate::shell::Shell;

/// The variables that the search reads, with the folder below it in which HIP would be.
const PLACES: [(&str, &str); 4] = [
    ("VIRTUAL_ENV", r"Lib\site-packages\_rocm_sdk_core\bin"),
    ("CONDA_PREFIX", r"Lib\site-packages\_rocm_sdk_core\bin"),
    ("HIP_PATH", "bin"),
    ("ROCM_PATH", "bin"),
];

/// Some tests change the whole system.
static ALONE: Mutex<()> = Mutex::new(());

/// A machine on which each of those variables names a folder of its own.
struct Machine {
    shell: Shell,
    simulator: PathBuf,
    _alone: MutexGuard<'static, ()>,
}

impl Machine {
    fn new() -> Option<Self> {
        common::simulated("gfx1101")?;
        let alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        let simulator = env::var_os("FLASH_ATTN_HIP_RUNTIME")?.into();
        Some(Self { shell: Shell::new(), simulator, _alone: alone })
    }

    /// For tests that change the system, which only that of `scripts/test-windows` should suffer.
    fn in_wine() -> Option<Self> {
        if env::var_os("WINEPREFIX").is_none() {
            common::skip("outside Wine");
            return None;
        }
        Self::new()
    }

    /// `file` is in the test's own folder, unless it is a full path.
    fn install(&self, file: &str) -> PathBuf {
        let path = self.shell.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::copy(&self.simulator, &path).unwrap();
        path
    }

    fn prepare(&self, mut command: Command) -> Command {
        command.env_remove("FLASH_ATTN_HIP_RUNTIME").env_remove("FLASH_ATTN_HIP_CUDA_DRIVER");
        command.envs(PLACES.map(|(variable, _)| (variable, self.shell.path(variable))));
        command.env("FLASH_SIM_ARCHS", "gfx1101,sm_80");
        command
    }

    fn doctor(&self) -> Command {
        self.prepare(self.shell.command("doctor --json"))
    }
}

struct Undo<F: FnMut()>(F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn report_of(command: &mut Command) -> Value {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_runs_on(report: &Value, runtime: &Path) {
    let found = report["runtimes"][0]["path"].as_str().map(str::to_lowercase);
    assert_eq!(found, runtime.to_str().map(str::to_lowercase), "{report}");
    assert_eq!(report["devices"][0]["kernels_load"], true, "{report}");
}

#[test]
fn each_place_of_hip_goes_before_those_after_it() {
    let Some(machine) = Machine::new() else { return };
    for (variable, folder) in PLACES.into_iter().rev() {
        let runtime = machine.install(&format!(r"{variable}\{folder}\amdhip64_7.dll"));
        assert_runs_on(&report_of(&mut machine.doctor()), &runtime);
    }
}

#[test]
fn the_newest_release_in_a_folder_is_taken() {
    let Some(machine) = Machine::new() else { return };
    for name in ["amdhip64.dll", "amdhip64_6.dll", "amdhip64_7.dll", "amdhip64_10.dll"] {
        let runtime = machine.install(&format!(r"HIP_PATH\bin\{name}"));
        assert_runs_on(&report_of(&mut machine.doctor()), &runtime);
    }
}

#[test]
fn copies_that_are_damaged_or_see_no_gpu_are_passed_over() {
    let Some(machine) = Machine::new() else { return };
    let doctor = || report_of(machine.doctor().env("HIP_PATH", machine.shell.path("blind")));
    let findings = |report: &Value| report["findings"].to_string();
    assert!(findings(&doctor()).contains("amdhip64.dll) was not found"));

    fs::write(machine.install(r"blind\bin\amdhip64_8.dll"), "cut short").unwrap();
    let damaged = findings(&doctor());
    assert!(damaged.contains("amdhip64_8.dll does not load") && damaged.contains("Adrenalin"));

    let blind = machine.install(r"blind\bin\amdhip64_7.dll");
    let report = doctor();
    assert_eq!(report["runtimes"][0]["path"], blind.to_str().unwrap(), "{report}");
    assert_eq!(report["default_device"], "cpu", "{report}");

    let sound = machine.install(r"ROCM_PATH\bin\amdhip64_7.dll");
    assert_runs_on(&doctor(), &sound);
}

#[test]
fn no_runtime_is_taken_from_the_current_folder() {
    let Some(machine) = Machine::new() else { return };
    machine.install("amdhip64_7.dll");
    machine.install("nvcuda.dll");
    let report = report_of(&mut machine.doctor());
    assert_eq!([0, 1].map(|index| &report["runtimes"][index]["found"]), [false; 2], "{report}");
}

#[test]
fn no_runtime_is_taken_from_above_the_program_unless_that_is_site_packages() {
    let Some(machine) = Machine::new() else { return };
    let report_in = |folder: &str| {
        let runtime = machine.install(&format!(r"{folder}\_rocm_sdk_core\bin\amdhip64_7.dll"));
        let program = machine.shell.path(&format!(r"{folder}\tools\flash-attn-hip.exe"));
        fs::create_dir(program.parent().unwrap()).unwrap();
        fs::copy(env!("CARGO_BIN_EXE_flash-attn-hip"), &program).unwrap();
        (report_of(machine.prepare(Command::new(program)).args(["doctor", "--json"])), runtime)
    };
    let (report, _) = report_in("drive");
    assert_eq!(report["runtimes"][0]["found"], false, "{report}");
    let (report, runtime) = report_in("site-packages");
    assert_runs_on(&report, &runtime);
}

#[test]
fn a_runtime_can_be_named_by_a_relative_path_with_any_letters_and_slashes() {
    let Some(machine) = Machine::new() else { return };
    let runtime = machine.install(r"mes données\hip.dll");
    let report = report_of(machine.doctor().env("FLASH_ATTN_HIP_RUNTIME", "mes données/hip.dll"));
    assert_runs_on(&report, &runtime);
}

#[test]
fn the_drivers_own_runtimes_come_last() {
    let Some(machine) = Machine::in_wine() else { return };
    let [system, programs] = ["SystemRoot", "ProgramFiles"].map(|name| env::var(name).unwrap());
    let files = [
        format!(r"{system}\System32\nvcuda.dll"),
        format!(r"{system}\System32\amdhip64_7.dll"),
        format!(r"{programs}\AMD\ROCm\6.4\bin\amdhip64_6.dll"),
        format!(r"{programs}\AMD\ROCm\7.1\bin\amdhip64_7.dll"),
    ];
    let _undo = Undo(|| files.iter().for_each(|file| drop(fs::remove_file(file))));

    machine.install(&files[0]);
    let report = report_of(&mut machine.doctor());
    assert_eq!(report["default_device"], "cuda:0", "{report}");
    assert_eq!(report["devices"][0]["kernels_load"], true, "{report}");
    for file in files[1..].iter().map(String::as_str).chain([r"ROCM_PATH\bin\amdhip64.dll"]) {
        let runtime = machine.install(file);
        assert_runs_on(&report_of(&mut machine.doctor()), &runtime);
    }
}

#[test]
fn a_call_launches_kernels_and_a_check_does_not_pass_unless_they_run() {
    let Some(machine) = Machine::new() else { return };
    machine.install(r"HIP_PATH\bin\amdhip64_7.dll");
    let (mut check, log) =
        (machine.shell.command("check --only one-key"), machine.shell.path("log"));
    check.env("FLASH_SIM_LAUNCHES", &log);
    let output = machine.prepare(check).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let launches = fs::read_to_string(log).unwrap();
    assert!(launches.contains("flash_bwd") && launches.contains("on gfx1101"), "{launches}");
}

#[test]
fn a_radeon_that_hip_does_not_reach_is_an_error_and_never_the_cpu() {
    const KEY: &str = r"HKLM\System\CurrentControlSet\Enum\PCI\VEN_1002&DEV_731F";
    const DISPLAY_CLASS: &str = "{4d36e968-e325-11ce-bfc1-08002be10318}";
    let Some(machine) = Machine::in_wine() else { return };
    let registry = |arguments: &[&str]| Command::new("reg").args(arguments).arg("/f").output();
    let _undo = Undo(|| drop(registry(&["delete", KEY])));
    registry(&["add", &format!(r"{KEY}\0"), "/v", "ClassGUID", "/d", DISPLAY_CLASS]).unwrap();

    let assert_fails = |words: &[&str]| {
        let mut check = machine.prepare(machine.shell.command("check --only one-key"));
        let output = check.env("HIP_PATH", machine.shell.path("blind")).output().unwrap();
        let report = report_of(machine.doctor().env("HIP_PATH", machine.shell.path("blind")));
        assert_eq!(report["findings"][0]["severity"], "problem", "{report}");
        assert_eq!(output.status.code(), Some(3), "{output:?}");
        for text in [String::from_utf8(output.stderr).unwrap(), report["findings"].to_string()] {
            assert!(words.iter().all(|word| text.contains(word)), "{text}");
            assert!(!text.contains("/dev/") && !text.contains("dmesg"), "{text}");
        }
    };
    assert_fails(&["was not found", "Adrenalin", "HIP_PATH"]);
    machine.install(r"blind\bin\amdhip64_7.dll");
    assert_fails(&["sees no", "Device Manager", "HIP SDK 6.4"]);
}

#[test]
fn results_replace_a_file_or_go_to_a_device() {
    let shell = Shell::new();
    save_inputs(&shell, "in", &small_inputs());
    shell.text("run in -o expected --device cpu");
    fs::write(shell.path("out"), "earlier results").unwrap();
    shell.text(r"run in -o .\out --device cpu");
    assert_eq!(fs::read(shell.path("out")).unwrap(), fs::read(shell.path("expected")).unwrap());
    shell.text("run in -o NUL --device cpu");
    assert_eq!(fs::read_dir(shell.path("")).unwrap().count(), 3, "a draft is left");
    shell.refuses("run in -o IN --device cpu", 2, &["would replace the input"]);
}
