//! Reads the output of `rocminfo`, whole or in part.
//!
//! Pastes lose their indentation, rules and even line breaks, and `grep` keeps any subset of the
//! lines. What survives is the labels and their order, which no release has changed: a field that
//! cannot follow the one before it belongs to the next agent.

use regex_lite::{Match, Regex};

use super::paste::regex;
use crate::gpu::doctor::{Agent, Fault};
use crate::machine::System;

/// A chip's name. Generic targets, the CPU's `gfx000` and names that are cut short do not match.
pub const CHIP: &str = "gfx(?:[6-9]|1[0-9])[0-9][0-9a-f]";

/// The labels that are read, and those that can follow a name where line breaks are lost.
const LABELS: &str = r"(?x)
    Agent \s* \d+ | Done\b
    | (?: (?:Marketing\s* | Vendor\s*)? Name | Uuid | Feature | Device\s*Type | Compute\s*Unit
        | Wavefront\s*Size ) \s* :";

/// A chip, its ISA, a generic ISA, or an ISA as the first releases spelt it.
const NAMES: &str = r"(?x)^(?:
    (?<triple> amdgcn [\s-]+ amd [\s-]+ amdhsa [\s-]* )? (?: (?<chip> CHIP ) | gfx [\d-]+ generic )
    | AMD:AMDGPU: (?<digits> \d:\d:\d ) )";

/// What ROCm's runtime prints under WSL alone.
const WSL_MESSAGES: &str = "WSL environment detected|No WDDM adapters";

/// What a text says of a machine.
#[derive(Debug, Default)]
pub struct Listing {
    pub system: System,
    pub gpus: Vec<Agent>,
    /// GPUs whose architecture is not in the text.
    pub unnamed_gpus: usize,
    /// Whether there is any agent, be it a CPU.
    pub has_agents: bool,
    /// How often the agents are numbered from 1.
    pub runs: usize,
    /// Whether no agent seems to be missing.
    pub is_whole: bool,
    pub fault: Option<Fault>,
    pub hsa_version: Option<String>,
    pub driver_version: Option<String>,
}

/// In the order in which `rocminfo` prints them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Field {
    #[default]
    Heading,
    Name,
    Uuid,
    MarketingName,
    DeviceType,
    ComputeUnits,
    WaveSize,
    Isa,
    GenericIsa,
    /// The line that ends the output.
    Done,
}

/// The fields of one agent of any type.
#[derive(Default)]
struct Record {
    first: Field,
    last: Field,
    number: Option<usize>,
    is_gpu: Option<bool>,
    agent: Agent,
}

pub fn read(text: &str) -> Listing {
    let mut records = records(text);
    let numbers: Vec<_> = records.iter().filter_map(|record| record.number).collect();
    let ends = |record: &&Record| record.last == Field::Done;
    let last = records.iter().rfind(|record| ends(record) || record.number.is_some());
    let has_agents = !numbers.is_empty() || records.iter().any(|record| record.is_gpu.is_some());
    let is_empty = !has_agents && ends_right_after_the_heading(text);
    let is_whole = is_empty
        || last.is_some_and(|record| ends(&record))
            && numbers.first() == Some(&1)
            && numbers.windows(2).all(|pair| pair[1] == 1 || pair[1] - 1 == pair[0]);

    records.retain(|record| record.is_gpu == Some(true));
    // Bug reports often have a grep of the names, or `clinfo`, beside the full listing.
    if records.iter().any(|record| record.number.is_some()) {
        records.retain(|record| !record.is_mere_mention(is_whole));
    }
    let (gpus, unnamed): (Vec<_>, Vec<_>) =
        records.into_iter().map(|record| record.agent).partition(|agent| !agent.arch.is_empty());
    let fault = fault(text).or(is_empty.then_some(Fault::NoAgents));
    let lacks_gpus = is_whole && gpus.is_empty() && unnamed.is_empty();
    let fault = wsl_fault(text, fault.as_ref(), lacks_gpus).or(fault);
    let system = match fault {
        Some(Fault::NotInstalledInWindows) => System::Windows,
        _ if is_from_wsl(text) => System::Wsl,
        _ => System::Linux,
    };
    Listing {
        system,
        gpus,
        unnamed_gpus: unnamed.len(),
        has_agents,
        runs: numbers.iter().filter(|&&number| number == 1).count(),
        is_whole,
        fault,
        hsa_version: capture(text, r"Runtime\s+Version\s*:\s*(\d+\.\d+)"),
        driver_version: capture(text, r"ROCk\s+module\s+version\s+(\d[\d.]*)"),
    }
}

/// Every chip that the text names, in whatever way.
pub fn chips_mentioned(text: &str) -> Vec<&str> {
    regex(CHIP).find_iter(text).map(|found| found.as_str()).collect()
}

/// Whether nothing but rules and the prefixes of lines stands where the agents would, and in
/// particular no mark of a cut.
fn ends_right_after_the_heading(text: &str) -> bool {
    let between = capture(text, r"(?s)HSA\s*Agents(.*?)Done");
    let marks = regex(r"(?i)\.\.\.|…|snip|omit|trunc|cut|Size|Segment");
    between.is_some_and(|between| between.len() < 1000 && !marks.is_match(&between))
}

fn records(text: &str) -> Vec<Record> {
    let mut records: Vec<Record> = Vec::new();
    for (field, value) in fields(text) {
        if !records.last().is_some_and(|record| record.can_take(field, &value)) {
            records.push(Record { first: field, ..Record::default() });
        }
        records.last_mut().expect("there is one by now").take(field, value);
    }
    records
}

/// Each field with its value. That of a name or an ISA is the chip, or empty.
fn fields(text: &str) -> Vec<(Field, String)> {
    let labels: Vec<_> = regex(LABELS).find_iter(text).collect();
    let ends = labels.iter().skip(1).map(Match::start).chain([text.len()]);
    let names = regex(&NAMES.replace("CHIP", CHIP));
    let field = |(label, end): (&Match, usize)| {
        let rest = &text[label.end()..end];
        let value = rest.trim_start().lines().next().unwrap_or_default();
        let label: String = label.as_str().split_whitespace().collect();
        let field = match label.as_str() {
            "Name:" => return name(&names, rest.trim_start()),
            "MarketingName:" => return Some((Field::MarketingName, product_name(rest))),
            "Uuid:" => Field::Uuid,
            "DeviceType:" => Field::DeviceType,
            "ComputeUnit:" => Field::ComputeUnits,
            "WavefrontSize:" => Field::WaveSize,
            "Done" => Field::Done,
            other => return Some((Field::Heading, other.strip_prefix("Agent")?.into())),
        };
        Some((field, value.into()))
    };
    labels.iter().zip(ends).filter_map(field).collect()
}

/// Agents and their ISAs share the label `Name`, so only the value tells them apart.
fn name(names: &Regex, value: &str) -> Option<(Field, String)> {
    let Some(found) = names.captures(value) else {
        return (!value.starts_with("amdgcn")).then(|| (Field::Name, String::new()));
    };
    let group = |name| found.name(name).map(|group| group.as_str());
    Some(match (group("chip"), group("digits")) {
        (Some(chip), _) if group("triple").is_some() => (Field::Isa, chip.into()),
        (Some(chip), _) => (Field::Name, chip.into()),
        (_, Some(digits)) => (Field::Isa, format!("gfx{}", digits.replace(':', ""))),
        (None, None) => (Field::GenericIsa, String::new()),
    })
}

/// The rest of the line, since an empty name is common and the next line may be anything.
fn product_name(rest: &str) -> String {
    let line = rest.lines().next().unwrap_or_default();
    line.split_whitespace().collect::<Vec<_>>().join(" ").trim_end_matches([',', ' ']).into()
}

impl Record {
    fn can_take(&self, field: Field, value: &str) -> bool {
        let is_only_for_gpus = matches!(field, Field::WaveSize | Field::Isa | Field::GenericIsa);
        let arch = &self.agent.arch;
        // Where the middle of a paste is cut out, the fields stay in order but change their owner.
        let contradicts = is_only_for_gpus && self.is_gpu == Some(false)
            || field == Field::Isa && !arch.is_empty() && arch != value;
        field > self.last && !contradicts
    }

    fn take(&mut self, field: Field, value: String) {
        let number = value.split(|c: char| !c.is_ascii_digit()).next().and_then(|n| n.parse().ok());
        self.last = field;
        match field {
            Field::Heading => self.number = number.filter(|&number| number > 0),
            Field::Name | Field::Isa if !value.is_empty() => {
                (self.agent.arch, self.is_gpu) = (value, Some(true));
            }
            Field::Uuid | Field::DeviceType => match value.get(..3) {
                Some("GPU") => self.is_gpu = Some(true),
                Some("CPU" | "DSP" | "AIE") if self.agent.arch.is_empty() => {
                    self.is_gpu = Some(false)
                }
                _ => {}
            },
            Field::MarketingName => self.agent.name = value,
            Field::ComputeUnits => self.agent.compute_units = number.filter(|&units| units > 0),
            Field::WaveSize => self.agent.wave_size = number.filter(|size| matches!(size, 32 | 64)),
            Field::GenericIsa => self.agent.lists_generic_target = true,
            Field::Name | Field::Isa | Field::Done => {}
        }
    }

    /// Whether it is neither a numbered agent nor the end of one whose start was cut off.
    fn is_mere_mention(&self, is_whole: bool) -> bool {
        let has_figures = self.agent.compute_units.or(self.agent.wave_size).is_some();
        self.number.is_none() && (is_whole || self.first == Field::Name && !has_figures)
    }
}

fn fault(text: &str) -> Option<Fault> {
    let find = |pattern: &str| capture(text, &pattern.replace(' ', r"\s+"));
    let unopened = |reason: &str| find(&format!("/dev/kfd read-write: ({reason})"));
    let status = find(r"Call returned (\w+)")
        .or_else(|| find("(hsa_init Failed)").map(|_| "an error from hsa_init".into()));
    if find("ROCk module is NOT (loaded|live)").is_some() {
        Some(Fault::ModuleNotLoaded)
    } else if unopened("No such file").is_some() {
        Some(Fault::DriverMissing)
    } else if unopened("Permission denied|Operation not permitted").is_some() {
        Some(Fault::DriverForbidden)
    } else if let Some(reason) = unopened(".{1,40}") {
        Some(Fault::DriverFails(reason.trim().into()))
    } else if status.is_some() && find("is (not) member of").is_some() {
        // Early releases check the user's groups, and not whether the driver opens.
        Some(Fault::DriverForbidden)
    } else if find("(?i)((?:rocminfo|hipInfo)(?:.exe)?'? is not recognized)").is_some() {
        Some(Fault::NotInstalledInWindows)
    } else if find("(rocminfo'?:? (?:command )?not found|not found: rocminfo)").is_some() {
        Some(Fault::NotInstalled)
    } else {
        status.map(Fault::RuntimeFails)
    }
}

/// Under WSL this replaces the `fault`, since what would mend that on Linux does not exist there.
fn wsl_fault(text: &str, fault: Option<&Fault>, lacks_gpus: bool) -> Option<Fault> {
    let has = |pattern| mentions(text, pattern);
    let has_failed = match fault {
        Some(Fault::NotInstalled | Fault::NotInstalledInWindows) => false,
        Some(_) => true,
        // A crash leaves nothing after that first line.
        None => lacks_gpus || has(WSL_MESSAGES) && !has(r"Runtime Version|Agent|Name :|gfx"),
    };
    let fault =
        if has("ROCR : unsupported GPU") { Fault::UnsupportedInWsl } else { Fault::NoGpuInWsl };
    (has_failed && is_from_wsl(text)).then_some(fault)
}

fn is_from_wsl(text: &str) -> bool {
    mentions(text, WSL_MESSAGES) || mentions(text, "microsoft-standard-WSL")
}

/// A space in the pattern stands for any white space, or none.
fn mentions(text: &str, pattern: &str) -> bool {
    regex(&pattern.replace(' ', r"\s*")).is_match(text)
}

/// The first group of the first match.
pub fn capture(text: &str, pattern: &str) -> Option<String> {
    Some(regex(pattern).captures(text)?.get(1)?.as_str().into())
}
