//! Which architectures to build.

use std::collections::BTreeSet;

use crate::machine::{Maker, arch_override, gpus};
use crate::table::{self, FAMILIES, Family, HOPPER, HOPPER_TARGET, PTX_TARGET};
use crate::target::Target;
use crate::{Result, depend_on, setting};

/// `FLASH_ATTN_HIP_ARCHS`, else the machine's GPUs, else the default families.
pub fn choose() -> Result<Vec<Target>> {
    if let Some(list) = setting("FLASH_ATTN_HIP_ARCHS") {
        return requested(&list);
    }
    if setting("DOCS_RS").is_some() {
        return Ok(Vec::new());
    }
    depend_on(arch_override::VARIABLE);
    let mut present = BTreeSet::from_iter(gpus::amd_archs());
    if present.is_empty() && gpus::is_driven(Maker::Amd) {
        // Windows without `hipInfo`, where AMD's GPUs are Radeons.
        let radeons = FAMILIES.iter().filter(|family| family.name.starts_with("gfx1"));
        present.extend(radeons.map(|family| family.widest_target().to_owned()));
        println!(
            "cargo::warning=no hipInfo names this machine's GPU, so every RDNA family is built; \
             `flash-attn-hip doctor` will then give the FLASH_ATTN_HIP_ARCHS of a faster build"
        );
    }
    // Only NVIDIA's driver could say which chip it is.
    if gpus::is_driven(Maker::Nvidia) {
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
