//! Reads the output of `hipInfo`, which is what Windows has in the place of `rocminfo`.

use super::paste::regex;
use super::rocminfo::{CHIP, Listing, capture};
use crate::gpu::doctor::{Agent, Fault};
use crate::machine::System;

/// `None` if the text is not from `hipInfo`. Any of its fields may be missing.
pub fn read(text: &str) -> Option<Listing> {
    // A run that fails names its source file.
    let fault = regex(r"hipInfo\.cpp|checkHipErrors").find(text).map(|_| Fault::HipInfoFails);
    let has_fields = regex(r"(?:gcnArchName|multiProcessorCount|pciBusID)\s*:").is_match(text);
    if fault.is_none() && !has_fields {
        return None;
    }

    // The architecture is the last field that is read, and the only one that must be there.
    let ends = regex(&format!(r"gcnArchName\s*:\s*({CHIP})"));
    let heading = regex(r"device\s*#\s*(\d+)\s+(?:\S+\s+){0,4}?Name");
    let devices = ends.captures_iter(text).zip(ends.split(text));
    let gpus = devices.map(|(arch, before)| {
        // Where the middle of a paste is cut out, the fields of an earlier device come first.
        let fields = heading.find_iter(before).last();
        let fields = &before[fields.map_or(0, |found| found.start())..];
        let number = |label| capture(fields, &format!(r"{label}\s*:\s*(\d+)"))?.parse().ok();
        let name = capture(fields, r"Name\s*:(.*?)(?:pciBusID|\n|$)").unwrap_or_default();
        let agent = Agent {
            arch: arch[1].into(),
            name: name.split_whitespace().collect::<Vec<_>>().join(" "),
            wave_size: number("warpSize").filter(|size| matches!(size, 32 | 64)),
            ..Agent::default()
        };
        agent.with_multiprocessors(number("multiProcessorCount"))
    });
    let gpus: Vec<_> = gpus.collect();

    let numbers: Vec<usize> =
        heading.captures_iter(text).flat_map(|found| found[1].parse()).collect();
    // The size of its memory is the last that is printed of a device.
    let has_end = ends.split(text).last().is_some_and(|rest| rest.contains("memInfo"));
    let is_in_order = numbers.windows(2).all(|pair| pair[1] == 0 || pair[1] - 1 == pair[0]);
    Some(Listing {
        system: System::Windows,
        unnamed_gpus: numbers.len().saturating_sub(gpus.len()),
        runs: numbers.iter().filter(|&&number| number == 0).count(),
        is_whole: has_end
            && is_in_order
            && numbers.first() == Some(&0)
            && numbers.len() == gpus.len(),
        gpus,
        fault,
        ..Listing::default()
    })
}
