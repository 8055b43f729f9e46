//! The verdict on a machine that is known only from its `rocminfo` or `hipInfo`.

use std::io::ErrorKind;

use super::{Finding, Gpu, Report};
use crate::DeviceId;
use crate::gpu::table::{self, Family};
use crate::gpu::{catalog, chip};
use crate::machine::{System, Trouble, advice};

/// A GPU as either program lists it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Agent {
    /// Without features, as `gfx90a`.
    pub arch: String,
    /// The product name, which may be empty.
    pub name: String,
    /// If the text has it.
    pub wave_size: Option<usize>,
    /// If the text has it.
    pub compute_units: Option<usize>,
    /// Whether a generic target is among its ISAs, which shows that the runtime loads such code.
    pub lists_generic_target: bool,
}

impl Agent {
    /// With HIP's count of multiprocessors, each of which is a pair of compute units on RDNA.
    pub fn with_multiprocessors(self, count: Option<usize>) -> Self {
        let units = if chip::is_rdna(&self.arch) { 2 } else { 1 };
        let compute_units = count.filter(|&count| count > 0).and_then(|n| n.checked_mul(units));
        Self { compute_units, ..self }
    }
}

/// What the text shows to be wrong with the machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The kernel has no amdgpu module.
    ModuleNotLoaded,
    /// `/dev/kfd` does not exist.
    DriverMissing,
    /// The user may not open `/dev/kfd`.
    DriverForbidden,
    /// `/dev/kfd` does not open, for this reason.
    DriverFails(String),
    /// The HSA runtime returned this status.
    RuntimeFails(String),
    /// The shell did not find `rocminfo`.
    NotInstalled,
    /// The listing is whole, and has not even a CPU.
    NoAgents,
    /// Under WSL, the runtime fails or lists no GPU.
    NoGpuInWsl,
    /// Under WSL, the runtime says that it does not support the GPU.
    UnsupportedInWsl,
    /// A shell of Windows did not find `rocminfo`, or `hipInfo`.
    NotInstalledInWindows,
    /// `hipInfo` fails, most often for want of a GPU that its runtime knows.
    HipInfoFails,
}

/// Judges this build against the GPUs of another machine, in the order of their listing.
pub fn other_machine(system: System, agents: &[Agent], fault: Option<&Fault>) -> Report {
    let describe = |(index, agent): (u32, &Agent)| {
        let Agent { arch, name, wave_size, compute_units, .. } = agent.clone();
        let gpu = Gpu::new(DeviceId::Hip(index), name, arch, compute_units);
        Gpu { wave_size: wave_size.unwrap_or(gpu.wave_size), ..gpu }
    };
    let mut report =
        Report { system, gpus: (0..).zip(agents).map(describe).collect(), ..Report::default() };
    report.default_device = match report.ranked().as_slice() {
        [] => fault.is_none().then_some(DeviceId::Cpu),
        gpus => gpus.iter().find(|gpu| gpu.kernels.is_some()).map(|gpu| gpu.id),
    };
    // Beside GPUs, the fault is that of another run in the same text, such as one without sudo.
    report.findings.extend(fault.map(|fault| explain(fault, agents.is_empty())));
    report.explain_missing_kernels();

    let unproven = report.gpus.iter().zip(agents).filter(|(_, agent)| !agent.lists_generic_target);
    let doubts: Vec<_> = unproven.filter_map(|(gpu, _)| doubt_generic(gpu, &report)).collect();
    doubts.into_iter().for_each(|doubt| report.add(doubt));
    report
}

fn doubt_generic(gpu: &Gpu, report: &Report) -> Option<Finding> {
    let target = gpu.kernels.filter(|target| table::is_generic(target))?;
    // Only `rocminfo` lists the targets that the runtime loads, so only its silence is a bad sign.
    let is_listed = report.system.has_rocr();
    let doubt = match is_listed {
        true => format!("the text does not list {target} among that GPU's ISAs"),
        false => "the text does not give HIP's version".into(),
    };
    let what = format!(
        "this build serves {} with {target} code, which needs ROCm 6.4 or later, and {doubt}",
        gpu.arch
    );
    let fix = catalog::rebuild_advice(&report.archs_to_build()?, Family::of(target)?);
    Some(Finding { is_problem: is_listed && report.matters(gpu), what, fix })
}

fn explain(fault: &Fault, is_problem: bool) -> Finding {
    let of_trouble = |Trouble { what, fix }| Finding::note(what, fix);
    let of_driver = |kind| of_trouble(advice::unopened_driver(kind));
    let finding = match fault {
        Fault::DriverMissing => of_driver(ErrorKind::NotFound),
        Fault::DriverForbidden => of_driver(ErrorKind::PermissionDenied),
        Fault::DriverFails(reason) => Finding {
            what: format!("{} does not open ({reason})", advice::AMD_DRIVER),
            ..of_driver(ErrorKind::Other)
        },
        Fault::ModuleNotLoaded => Finding::note(
            "the amdgpu driver is not loaded",
            "run `sudo modprobe amdgpu` and look for its errors in `dmesg`; on a cluster, run \
             rocminfo on a compute node; under WSL, which has no such driver, install ROCm by \
             AMD's instructions for WSL",
        ),
        Fault::RuntimeFails(status) => Finding::note(
            format!("ROCm's runtime fails with {status}"),
            "check that the user may open /dev/kfd and /dev/dri/renderD*, unset \
             HSA_OVERRIDE_GFX_VERSION, and use a ROCm release that knows the GPU",
        ),
        Fault::NotInstalled => Finding::note(
            "rocminfo is not on that machine's PATH",
            "run /opt/rocm/bin/rocminfo, or `module load rocm`, or install ROCm 5.7 or later",
        ),
        Fault::NoAgents => Finding::note(
            "ROCm's runtime starts but finds no agent, not even the CPU, so the driver shows it \
             no device",
            "check that /sys/class/kfd/kfd/topology/nodes has entries, and if not look for \
             amdgpu's errors in `dmesg`; in a container, pass --device /dev/kfd --device /dev/dri; \
             and use a rocminfo and a runtime of one ROCm release that knows the GPU",
        ),
        Fault::NoGpuInWsl => of_trouble(advice::no_gpu_in_wsl()),
        Fault::UnsupportedInWsl => Finding::note(
            "this ROCm release does not support the GPU under WSL",
            "use a release whose list of GPUs for WSL has it, or run Linux itself on that machine",
        ),
        Fault::NotInstalledInWindows => Finding::note(
            "that machine runs Windows, which has no rocminfo, and hipInfo only in AMD's HIP SDK",
            r"run `flash-attn-hip doctor` there, which needs neither, or the SDK's bin\hipInfo.exe",
        ),
        Fault::HipInfoFails => Finding::note(
            "hipInfo fails, so the HIP runtime beside it reaches no GPU",
            System::Windows.reach_amd_gpu(),
        ),
    };
    Finding { is_problem, ..finding }
}
