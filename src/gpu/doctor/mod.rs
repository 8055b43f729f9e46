//! What `flash-attn-hip doctor` finds out. Not part of the stable API.

mod elsewhere;
mod environment;
mod here;

use std::cmp::Reverse;
use std::path::PathBuf;

use super::table::Family;
use super::{catalog, chip};
use crate::machine::System;
use crate::{DeviceId, DeviceInfo, Error};
pub use elsewhere::{Agent, Fault, other_machine};
pub use here::this_machine;

/// What will work on a machine, and what to do about the rest.
#[derive(Debug, Default)]
pub struct Report {
    /// Whose fixes the findings give.
    pub system: System,
    /// HIP and CUDA. Empty for another machine.
    pub runtimes: Vec<Runtime>,
    /// The variables that are set and change which runtime or GPUs are found.
    pub environment: Vec<(String, String)>,
    /// Every GPU.
    pub gpus: Vec<Gpu>,
    /// What [`Device::best`](crate::Device::best) opens, unless it fails.
    pub default_device: Option<DeviceId>,
    /// Each distinct finding.
    pub findings: Vec<Finding>,
}

/// A vendor's runtime.
#[derive(Debug)]
pub struct Runtime {
    /// `HIP` or `CUDA`.
    pub name: &'static str,
    /// Whether its library loads.
    pub found: bool,
    /// The file of that library.
    pub path: Option<PathBuf>,
    /// Such as `6.4`.
    pub version: Option<String>,
}

/// A GPU, and what this build has for it.
#[derive(Debug)]
pub struct Gpu {
    /// Its name for `--device`.
    pub id: DeviceId,
    /// The product name, which may be empty.
    pub name: String,
    /// Without features, as `gfx90a`.
    pub arch: String,
    /// Lanes in a wave.
    pub wave_size: usize,
    /// Single compute units, or NVIDIA's multiprocessors. A partial listing may lack them.
    pub compute_units: Option<usize>,
    /// The target of this build's kernels for it.
    pub kernels: Option<&'static str>,
    /// Whether they load. Unknown without kernels, and on another machine.
    pub loads: Option<bool>,
}

/// Something that the user should know, with what to do about it.
#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    /// Whether it keeps the machine's best GPU from working. If not, it is a note.
    pub is_problem: bool,
    /// What is the matter.
    pub what: String,
    /// What to do.
    pub fix: String,
}

impl Report {
    /// The value of `FLASH_ATTN_HIP_ARCHS` for these GPUs, if any of them can have kernels.
    pub fn archs_to_build(&self) -> Option<String> {
        archs_to_build(self.gpus.iter().map(|gpu| gpu.arch.as_str()))
    }

    /// Adds a finding, unless an equal GPU has already caused it.
    pub fn add(&mut self, finding: Finding) {
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// The GPUs in the order in which they would be chosen.
    fn ranked(&self) -> Vec<&Gpu> {
        let mut gpus: Vec<_> = self.gpus.iter().collect();
        gpus.sort_by_key(|gpu| Reverse(chip::rank(&gpu.arch, gpu.compute_units.unwrap_or(0))));
        gpus
    }

    /// Whether `gpu` is, or is of one kind with, the best that the library could use.
    fn matters(&self, gpu: &Gpu) -> bool {
        let best = self.ranked().into_iter().find(|gpu| Family::of(&gpu.arch).is_some());
        best.is_none_or(|best| best.arch == gpu.arch)
    }

    fn explain_missing_kernels(&mut self) {
        let explain = |gpu: &Gpu| {
            let error = catalog::for_gpu(&gpu.info()).err()?;
            let mut finding = Finding::of(error, self.system, self.matters(gpu));
            if let (Some(family), Some(archs)) = (Family::of(&gpu.arch), self.archs_to_build()) {
                // With this GPU alone, the next build would lose the others.
                finding.fix = catalog::rebuild_advice(&archs, family);
            }
            Some(finding)
        };
        let findings: Vec<_> = self.gpus.iter().filter_map(explain).collect();
        findings.into_iter().for_each(|finding| self.add(finding));
    }
}

impl Gpu {
    fn new(id: DeviceId, name: String, arch: String, compute_units: Option<usize>) -> Self {
        let wave_size = chip::wave_size(&arch);
        let mut gpu = Self { id, name, arch, wave_size, compute_units, kernels: None, loads: None };
        gpu.kernels = catalog::for_gpu(&gpu.info()).ok().map(|objects| objects[0].arch);
        gpu
    }

    fn info(&self) -> DeviceInfo {
        let name = if self.name.is_empty() { "unnamed" } else { &self.name }.into();
        DeviceInfo { id: self.id, name, arch: self.arch.clone(), processors: 0 }
    }
}

impl Finding {
    /// Something that does not keep the best GPU from working.
    pub fn note(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { is_problem: false, what: what.into(), fix: fix.into() }
    }

    fn problem(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { is_problem: true, ..Self::note(what, fix) }
    }

    fn of(error: Error, system: System, is_problem: bool) -> Self {
        let (what, fix) = match error {
            Error::InvalidArgument { reason, fix, .. }
            | Error::Unsupported { reason, fix, .. }
            | Error::DeviceUnavailable { reason, fix } => (reason, fix),
            other => (other.to_string(), system.inspect_driver()),
        };
        Self { is_problem, what, fix }
    }
}

/// The value of `FLASH_ATTN_HIP_ARCHS` for those of `archs` that can have kernels.
pub fn archs_to_build<'a>(archs: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let target = |arch| Some(Family::of(arch)?.target_for(arch));
    let mut targets: Vec<_> = archs.into_iter().filter_map(target).collect();
    targets.sort_unstable();
    targets.dedup();
    (!targets.is_empty()).then(|| targets.join(","))
}
