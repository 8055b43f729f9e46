//! Which architectures to build.

use std::collections::BTreeSet;

use crate::table::{self, FAMILIES, Family};
use crate::{Result, installed, setting};

pub struct Target {
    pub arch: String,
    pub family: &'static Family,
    /// Named by the user, so that failing to build it is an error.
    pub requested: bool,
}

impl Target {
    fn new(arch: &str, requested: bool) -> Option<Self> {
        Some(Self { arch: arch.into(), family: Family::of(arch)?, requested })
    }

    pub fn is_generic(&self) -> bool {
        table::is_generic(&self.arch)
    }

    pub fn oldest_clang(&self) -> u32 {
        const FIRST_WITH_GENERIC_TARGETS: u32 = 19;
        self.family.oldest_clang.max(if self.is_generic() { FIRST_WITH_GENERIC_TARGETS } else { 0 })
    }
}

/// `FLASH_ATTN_HIP_ARCHS`, else the machine's GPUs, else every family.
pub fn choose() -> Result<Vec<Target>> {
    let list = setting("FLASH_ATTN_HIP_ARCHS");
    if setting("DOCS_RS").is_some() {
        return Ok(Vec::new());
    }
    if let Some(list) = list {
        return requested(&list);
    }
    setting("HSA_OVERRIDE_GFX_VERSION");
    let mut present = BTreeSet::from_iter(installed::amd_archs());
    // Every NVIDIA chip takes the same PTX.
    present.extend(installed::has_nvidia_gpu().then(|| table::PTX_TARGET.into()));
    if present.is_empty() {
        return Ok(every_family().filter_map(|arch| Target::new(arch, false)).collect());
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
            "all" => archs.extend(every_family()),
            _ => {
                let arch = table::without_features(name);
                archs.insert(Family::of(arch).map_or(arch, |family| family.target_for(arch)));
            }
        }
    }
    let unknown = |arch| {
        let supported = table::supported_chips();
        format!(
            "FLASH_ATTN_HIP_ARCHS names {arch:?}, for which there are no kernels. Use `all`, \
             `none`, or a list of {supported}."
        )
    };
    archs
        .into_iter()
        .map(|arch| Ok(Target::new(arch, true).ok_or_else(|| unknown(arch))?))
        .collect()
}

fn every_family<'a>() -> impl Iterator<Item = &'a str> {
    FAMILIES.iter().map(|family| -> &'a str { family.widest_target() })
}
