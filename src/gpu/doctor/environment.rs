//! The environment variables that change which runtime and GPUs are found, and how those are used.

use std::env;

use super::Finding;
use crate::gpu::runtime::library::library_variable;
use crate::gpu::table::{Family, Vendor};
use crate::gpu::visibility::filters;
use crate::gpu::watchdog;
use crate::machine::System;
use crate::machine::arch_override::{self, VARIABLE as OVERRIDE};

/// Those that are set, by name.
pub fn read() -> Vec<(String, String)> {
    let [hip, cuda] = [Vendor::Amd, Vendor::Nvidia].map(library_variable);
    let matters = |name: &str| {
        name.starts_with(OVERRIDE)
            || filters(Vendor::Amd, System::Linux).contains(&name)
            || [hip, cuda, watchdog::VARIABLE, "ROCM_PATH", "HIP_PATH"].contains(&name)
    };
    let mut set: Vec<(String, String)> = env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
        .filter(|(name, _): &(String, _)| matters(name))
        .collect();
    set.sort_unstable();
    set
}

/// What a variable does to the driver's `nodes`, if it is an override of their architecture.
pub fn judge_override<'a>(
    system: System,
    name: &str,
    value: &str,
    nodes: impl IntoIterator<Item = (&'a u32, &'a String)>,
) -> Option<Finding> {
    let only_node = match name.strip_prefix(OVERRIDE)? {
        "" => None,
        suffix => Some(suffix.strip_prefix('_')?.parse::<u32>().ok()?),
    };
    let unset = system.unset(name);
    if !system.has_rocr() {
        let what = format!("{name}={value} is set, but has no effect on Windows");
        return Some(Finding::note(what, format!("run {unset}; this library does not need it")));
    }
    let Some(posed) = arch_override::chip(value) else {
        let what = format!("{name} is {value:?}, which is no version, so ROCm does not start");
        return Some(Finding::problem(what, format!("run {unset}, or write it as 11.0.0")));
    };
    let whom = only_node.map_or("every AMD GPU".into(), |node| format!("the GPU of node {node}"));
    let what = format!("{name}={value} is set, so the runtime takes {whom} for {posed}");

    let affected =
        nodes.into_iter().filter(|(node, _)| only_node.is_none_or(|only| only == **node));
    let mut chips: Vec<_> = affected.map(|(_, chip)| chip.as_str()).collect();
    chips.sort_unstable();
    chips.dedup();
    let is_foreign =
        |chip: &&str| Family::of(chip).is_some_and(|own| Family::of(&posed) != Some(own));
    let fix = format!(
        "run {unset}, unless another library needs it; this one takes each supported chip \
         by its own name"
    );
    Some(match (chips.iter().find(|chip| is_foreign(chip)), chips.is_empty()) {
        (Some(chip), _) => Finding::problem(
            format!("{what}, whose code does not run on this machine's {chip}"),
            fix,
        ),
        (None, true) => Finding::note(what, fix),
        (None, false) => {
            Finding::note(format!("{what}; the driver lists {}", chips.join(", ")), fix)
        }
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn an_override_is_a_problem_where_it_crosses_families_or_is_malformed() {
        let nodes = BTreeMap::from([(1, "gfx1103".into()), (2, "gfx90a".into())]);
        let judge = |suffix, value| {
            let finding =
                judge_override(System::Linux, &format!("{OVERRIDE}{suffix}"), value, &nodes)
                    .unwrap();
            (finding.is_problem, finding.what)
        };
        let (is_problem, what) = judge("_1", "11.0.0");
        assert!(!is_problem && what.ends_with("for gfx1100; the driver lists gfx1103"), "{what}");
        let (is_problem, what) = judge("", "11.0.0");
        assert!(is_problem && what.ends_with("does not run on this machine's gfx90a"), "{what}");
        let (is_problem, what) = judge("", "gfx1100");
        assert!(is_problem && what.contains("no version"), "{what}");
        assert_eq!(judge_override(System::Linux, "ROCM_PATH", "11.0.0", &nodes), None);
    }
}
