//! The examination of this machine.

use super::{Finding, Gpu, Report, Runtime, environment};
use crate::gpu::runtime::library::named_library;
use crate::gpu::table::Vendor;
use crate::gpu::{chip, runtime, visibility};
use crate::machine::{System, gpus};
use crate::{Device, DeviceInfo, Error, Result};

const OLDEST_HIP: [i32; 2] = [5, 7];

/// Finds the runtimes and GPUs of this machine, and loads this build's kernels on each GPU.
pub fn this_machine() -> Report {
    let system = gpus::system();
    let mut report = Report { system, environment: environment::read(), ..Report::default() };
    let nodes = gpus::amd_nodes();
    let judge =
        |(name, value): &(String, String)| environment::judge_override(system, name, value, &nodes);
    report.findings.extend(report.environment.iter().filter_map(judge));

    let stacks = [Vendor::Amd, Vendor::Nvidia].map(|vendor| Stack::probe(vendor, &mut report));
    let has_gpu = stacks.iter().any(|stack| stack.has_hardware || stack.reached() > 0);
    for stack in &stacks {
        // Without any GPU, AMD's side says what one would need.
        if stack.is_expected() || stack.reached() > 0 || (!has_gpu && stack.vendor == Vendor::Amd) {
            let findings = stack.findings(&report.environment);
            findings.into_iter().for_each(|finding| report.add(finding));
        }
    }

    for info in stacks.into_iter().flat_map(|stack| stack.gpus.unwrap_or_default()) {
        let compute_units = chip::compute_units(&info);
        report.gpus.push(Gpu::new(info.id, info.name, info.arch, Some(compute_units)));
    }
    report.explain_missing_kernels();
    load_kernels(&mut report);
    report.default_device = Device::best().ok().map(|device| device.id());
    report
}

fn load_kernels(report: &mut Report) {
    for index in 0..report.gpus.len() {
        let gpu = &report.gpus[index];
        let opened = gpu.kernels.map(|_| Device::open(gpu.id));
        let (loads, matters) = (opened.as_ref().map(Result::is_ok), report.matters(gpu));
        if let Some(Err(error)) = opened {
            report.add(Finding::of(error, report.system, matters));
        }
        report.gpus[index].loads = loads;
    }
}

/// One vendor's layers, from the hardware up.
struct Stack {
    system: System,
    vendor: Vendor,
    has_hardware: bool,
    /// Whether the user has named the runtime's library.
    is_named: bool,
    driver: Result<()>,
    /// The architectures that AMD's driver lists.
    listed: Vec<String>,
    version: Option<[i32; 2]>,
    gpus: Result<Vec<DeviceInfo>>,
}

impl Stack {
    /// Also enters the runtime in `report`.
    fn probe(vendor: Vendor, report: &mut Report) -> Self {
        let identity = runtime::Runtime::identify(vendor).ok();
        let version = identity.as_ref().and_then(|identity| identity.version);
        report.runtimes.push(Runtime {
            name: runtime_name(vendor),
            found: identity.is_some(),
            path: identity.and_then(|identity| identity.path),
            version: version.map(|[major, minor]| format!("{major}.{minor}")),
        });
        let driver = gpus::check_driver(vendor.into()).map_err(Error::of_trouble);
        let listed: Vec<_> = match vendor {
            Vendor::Amd => gpus::amd_nodes().into_values().collect(),
            Vendor::Nvidia => Vec::new(),
        };
        let has_hardware = gpus::is_driven(vendor.into())
            || !listed.is_empty()
            || gpus::is_on_the_bus(vendor.into());
        let gpus = runtime::Runtime::get(vendor).and_then(runtime::Runtime::gpus);
        let is_named = named_library(vendor).is_some();
        Self {
            system: report.system,
            vendor,
            has_hardware,
            is_named,
            driver,
            listed,
            version,
            gpus,
        }
    }

    fn reached(&self) -> usize {
        self.gpus.as_ref().map_or(0, Vec::len)
    }

    /// Whether there is a reason for this stack to work.
    fn is_expected(&self) -> bool {
        self.has_hardware || self.is_named && self.gpus.is_err()
    }

    fn findings(&self, environment: &[(String, String)]) -> Vec<Finding> {
        let mut findings = Vec::new();
        // WSL and the simulator have GPUs without the driver's file.
        if let (Err(error), 0) = (&self.driver, self.reached()) {
            findings.push(Finding::of(error.clone(), self.system, self.has_hardware));
        }
        match &self.gpus {
            Err(error) => {
                findings.push(Finding::of(error.clone(), self.system, self.is_expected()))
            }
            Ok(gpus) if self.driver.is_ok() && self.has_hardware => {
                findings.extend(self.explain_unseen(gpus, environment));
            }
            Ok(_) => {}
        }
        let too_old =
            self.version.filter(|&version| self.vendor == Vendor::Amd && version < OLDEST_HIP);
        findings.extend(too_old.map(|[major, minor]| Finding {
            is_problem: self.has_hardware,
            what: format!("HIP {major}.{minor} is older than any that this library supports"),
            fix: self.system.install_hip().into(),
        }));
        findings
    }

    /// Why the runtime shows fewer GPUs than the driver has.
    fn explain_unseen(
        &self,
        seen: &[DeviceInfo],
        environment: &[(String, String)],
    ) -> Option<Finding> {
        if seen.len() >= self.listed.len().max(1) {
            return None;
        }
        let runtime = runtime_name(self.vendor);
        let what = match self.listed.as_slice() {
            [] => format!("{runtime} sees no GPU, though the machine has one"),
            listed => format!(
                "{runtime} sees {} of the driver's GPUs ({})",
                seen.len(),
                listed.join(", ")
            ),
        };
        let filters = visibility::filters(self.vendor, self.system);
        let filter = environment.iter().find(|(name, _)| filters.contains(&name.as_str()));
        let fix = match (filter, self.vendor) {
            (Some((name, value)), _) => {
                format!("{name}={value} selects the GPUs; unset it to see all")
            }
            (None, Vendor::Amd) => self.system.reach_amd_gpu().into(),
            (None, Vendor::Nvidia) => "see what `nvidia-smi` says".into(),
        };
        Some(Finding { is_problem: seen.is_empty(), what, fix })
    }
}

fn runtime_name(vendor: Vendor) -> &'static str {
    if vendor == Vendor::Amd { "HIP" } else { "CUDA" }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;
    use crate::machine::advice;

    /// A machine with one card, of which the runtime sees nothing.
    fn unseen_card(driver: Result<()>) -> Stack {
        Stack {
            system: System::Linux,
            vendor: Vendor::Amd,
            has_hardware: true,
            is_named: false,
            driver,
            listed: vec!["gfx90a".into()],
            version: Some([6, 4]),
            gpus: Ok(Vec::new()),
        }
    }

    #[track_caller]
    fn assert_one_problem(findings: &[Finding], what: &str, fix: &str) {
        let [finding] = findings else { panic!("{findings:?}") };
        let is_right = finding.what.contains(what) && finding.fix.contains(fix);
        assert!(finding.is_problem && is_right, "{finding:?}");
    }

    #[test]
    fn each_reason_for_an_unseen_card_has_its_own_fix() {
        let without_driver =
            |kind| unseen_card(Err(Error::of_trouble(advice::unopened_driver(kind)))).findings(&[]);
        assert_one_problem(&without_driver(ErrorKind::NotFound), "is missing", "--device /dev/kfd");
        assert_one_problem(&without_driver(ErrorKind::PermissionDenied), "may not open", "usermod");

        let (card, hidden) = (unseen_card(Ok(())), [("ROCR_VISIBLE_DEVICES".into(), "7".into())]);
        assert_one_problem(&card.findings(&[]), "sees 0 of the driver's GPUs (gfx90a)", "renderD");
        assert_one_problem(&card.findings(&hidden), "sees 0", "ROCR_VISIBLE_DEVICES=7");
    }

    #[test]
    fn a_missing_driver_and_a_missing_runtime_are_both_reported() {
        let gpus = Err(Error::unavailable("no runtime", "install it"));
        let stack = Stack {
            gpus,
            ..unseen_card(Err(Error::of_trouble(advice::unopened_driver(ErrorKind::NotFound))))
        };
        let findings = stack.findings(&[]);
        assert_one_problem(&findings[..1], "/dev/kfd is missing", "modprobe");
        assert_one_problem(&findings[1..], "no runtime", "install it");

        let findings = Stack { has_hardware: false, ..stack }.findings(&[]);
        assert!(findings.len() == 2 && findings.iter().all(|finding| !finding.is_problem));
    }
}
