//! Which architectures to build.

use std::collections::BTreeSet;

use crate::table::{self, FAMILIES, Family, HOPPER, HOPPER_TARGET, PTX_TARGET};
use crate::target::Target;
use crate::{Result, installed, setting};

/// `FLASH_ATTN_HIP_ARCHS`, else the machine's GPUs, else the default families.
pub fn choose() -> Result<Vec<Target>> {
    let list = setting("FLASH_ATTN_HIP_ARCHS");
    if setting("DOCS_RS").is_some() {
        return Ok(Vec::new());
    }
    if let Some(list) = list {
        return requested(&list);
    }
    // Only so that Cargo reruns when it changes: `amd_archs` reads it.
    setting(installed::OVERRIDE);
    let mut present = BTreeSet::from_iter(installed::amd_archs());
    // Only NVIDIA's driver could say which chip it is.
    if installed::has_nvidia_gpu() {
        present.extend([PTX_TARGET, HOPPER_TARGET].map(String::from));
    }
    if present.is_empty() {
        let defaults = FAMILIES.iter().chain([&HOPPER]).filter(|family| family.is_default);
        return Ok(defaults
            .filter_map(|family| Target::new(family.widest_target(), false))
            .collect());
    }
    let target = |arch: &String| {
        Target::new(arch, false).or_else(|| {
            let supported = table::supported_chips();
            println!(
                "cargo::warning=this machine's {arch} gets no kernels; supported: {supported}"
            );
            None
        })
    };
    Ok(present.iter().filter_map(target).collect())
}

fn requested(list: &str) -> Result<Vec<Target>> {
    let mut archs = BTreeSet::new();
    for name in list.split([',', ';', ' ']).filter(|name| !name.is_empty()) {
        match name {
            "none" if list.trim() == name => {}
            "all" => archs.extend(
                FAMILIES.iter().chain([&HOPPER]).map(|family| -> &str { family.widest_target() }),
            ),
            _ => {
                let arch = table::without_features(name);
                archs.insert(Family::of(arch).map_or(arch, |family| family.target_for(arch)));
            }
        }
    }
    if archs.contains(HOPPER_TARGET) {
        archs.insert(PTX_TARGET);
    }
    let unknown = |arch| {
        let supported = table::supported_chips();
        format!(
            "FLASH_ATTN_HIP_ARCHS names {arch:?}, for which there are no kernels. Use `all`, \
             `none`, or a list of {supported}."
        )
    };
    // Hopper runs without its own kernels too, so a clang that is too old for them is no error.
    archs
        .into_iter()
        .map(|arch| Ok(Target::new(arch, arch != HOPPER_TARGET).ok_or_else(|| unknown(arch))?))
        .collect()
}
