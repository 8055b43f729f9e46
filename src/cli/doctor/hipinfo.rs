//! Reads the output of `hipInfo`, which is what Windows has in the place of `rocminfo`.

use super::paste::regex;
use super::rocminfo::{CHIP, Listing, capture};
use crate::gpu::doctor::{Agent, Fault};

/// `None` if the text is not from `hipInfo`. Any of its fields may be missing.
pub fn read(text: &str) -> Option<Listing> {
    // The last is in the message of a run that fails.
    let marks = r"gcnArchName\s*:|multiProcessorCount\s*:|pciBusID\s*:|hipInfo\.cpp";
    regex(marks).find(text)?;

    // The architecture is the last field that is read, and the only one that must be there.
    let ends = regex(&format!(r"gcnArchName\s*:\s*({CHIP})"));
    let devices = ends.captures_iter(text).zip(ends.split(text));
    let gpus = devices.map(|(arch, before)| {
        // Where the middle of a paste is cut out, the fields of an earlier device come first.
        let fields = regex(r"device\s*#\s*\d+\s+(?:\S+\s+){0,4}?Name").find_iter(before).last();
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
    Some(Listing { gpus: gpus.collect(), fault: Some(Fault::HipInfo), ..Listing::default() })
}
