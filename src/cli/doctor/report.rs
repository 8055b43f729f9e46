//! The text and the JSON of `doctor`.

use serde_json::{Map, Value, json};

use super::rocminfo::Listing;
use crate::cli::console::{Console, cell};
use crate::cli::device;
use crate::cli::failure::Result;
use crate::gpu::doctor::{Finding, Gpu, Report, Runtime};
use crate::{Device, code_objects};

/// `listing` is what the report was made from, if it is about another machine.
pub fn print(report: &Report, listing: Option<&Listing>, console: &Console) -> Result<()> {
    let line =
        |label: &str, value: &str| console.text(format_args!("{:12} {value}", format!("{label}:")));
    let targets = built_targets();
    let kernels = if targets.is_empty() { "no GPU".into() } else { targets.join(", ") };
    line("Build", &format!("{}, with kernels for {kernels}", env!("CARGO_PKG_VERSION")))?;
    line("System", report.system.name())?;
    if let Some(Listing { hsa_version, driver_version, .. }) = listing {
        if report.system.has_rocr() {
            line("HSA runtime", hsa_version.as_deref().unwrap_or("not in the text"))?;
            line("Driver", driver_version.as_deref().unwrap_or("version not in the text"))?;
        }
    } else {
        report.runtimes.iter().try_for_each(|runtime| line(runtime.name, &describe(runtime)))?;
        line("CPU", &device::describe(&Device::cpu().info()))?;
    }
    for (name, value) in &report.environment {
        line("Environment", &format!("{name}={value}"))?;
    }

    console.text("")?;
    match (report.gpus.as_slice(), listing) {
        ([], None) => console.text("No GPU was found. The device `cpu` works without one.")?,
        ([], Some(_)) => console.text("No GPU is named in this text.")?,
        (gpus, _) => print_gpus(gpus, console)?,
    }
    console.text("")?;
    let default = report.default_device.map(|id| id.to_string());
    line("Default", default.as_deref().unwrap_or("none; `--device cpu` works regardless"))?;
    if let Some(archs) = report.archs_to_build() {
        line("Build with", &format!("FLASH_ATTN_HIP_ARCHS={archs}"))?;
    }

    for finding in &report.findings {
        let Finding { what, fix, .. } = finding;
        console.text(format_args!("\n{:>7}: {what}\n    fix: {fix}", severity(finding)))?;
    }
    if report.findings.is_empty() {
        console.text("\nNothing is wrong. `flash-attn-hip check` tests a device's results.")?;
    }
    console.json(&to_json(report, listing))
}

fn built_targets() -> Vec<&'static str> {
    let mut targets: Vec<_> = code_objects().iter().map(|object| object.arch).collect();
    targets.dedup();
    targets
}

fn describe(Runtime { found, path, version, .. }: &Runtime) -> String {
    let version = version.as_deref().unwrap_or("unknown version");
    match path {
        _ if !found => "not found".into(),
        Some(path) => format!("{version}, {}", path.display()),
        None => version.into(),
    }
}

fn print_gpus(gpus: &[Gpu], console: &Console) -> Result<()> {
    let row = |[id, arch, wave, units, kernels, name]: [&str; 6]| {
        console.text(format_args!("{id:7} {arch:8} {wave:>4} {units:>5}  {kernels:28} {name}"))
    };
    row(["device", "arch", "wave", "units", "kernels", "name"])?;
    gpus.iter().try_for_each(|gpu| {
        let kernels = match (gpu.kernels, gpu.loads) {
            (None, _) => "none in this build".into(),
            (Some(target), None) => format!("{target}, built"),
            (Some(target), Some(true)) => format!("{target}, loaded"),
            (Some(target), Some(false)) => format!("{target}, do not load"),
        };
        let units = cell(gpu.compute_units, |units| units.to_string());
        row([
            &gpu.id.to_string(),
            &gpu.arch,
            &gpu.wave_size.to_string(),
            &units,
            &kernels,
            &gpu.name,
        ])
    })
}

fn severity(finding: &Finding) -> &'static str {
    if finding.is_problem { "problem" } else { "note" }
}

fn to_json(report: &Report, listing: Option<&Listing>) -> Value {
    let runtime = |Runtime { name, found, path, version }: &Runtime| {
        let path = path.as_ref().map(|path| path.to_string_lossy());
        json!({ "name": name, "found": found, "path": path, "version": version })
    };
    let gpu = |gpu: &Gpu| {
        json!({
            "id": gpu.id.to_string(),
            "name": gpu.name,
            "arch": gpu.arch,
            "wave_size": gpu.wave_size,
            "compute_units": gpu.compute_units,
            "has_kernels": gpu.kernels.is_some(),
            "kernel_target": gpu.kernels,
            "kernels_load": gpu.loads,
        })
    };
    let finding = |finding: &Finding| {
        let Finding { what, fix, .. } = finding;
        json!({ "severity": severity(finding), "message": what, "fix": fix })
    };
    let rocminfo = |listing: &Listing| {
        json!({
            "hsa_version": listing.hsa_version,
            "driver_version": listing.driver_version,
            "complete": listing.is_whole,
        })
    };
    let variable = |(name, value): &(String, String)| (name.clone(), json!(value));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "system": report.system.name(),
        "built_targets": built_targets(),
        "runtimes": report.runtimes.iter().map(runtime).collect::<Vec<_>>(),
        "environment": report.environment.iter().map(variable).collect::<Map<_, _>>(),
        "rocminfo": listing.map(rocminfo),
        "devices": report.gpus.iter().map(gpu).collect::<Vec<_>>(),
        "default_device": report.default_device.map(|id| id.to_string()),
        "archs_to_build": report.archs_to_build(),
        "findings": report.findings.iter().map(finding).collect::<Vec<_>>(),
    })
}
