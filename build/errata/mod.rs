//! Holds a compiler's assembly to the rules of the silicon; `docs/errata.md` lists them.

mod absent;
mod cdna1;
mod depctr;
mod gcn;
mod instruction;
mod kernel;
mod loads;
mod mfma;
mod rdna;
mod rdna1;
mod rule;
mod scalar_forwarding;

use std::fmt;

use kernel::Kernel;
pub use rule::Rule;

/// For the key of cached code, which is stale once a rule changes.
pub const SOURCES: &[&str] = &[
    include_str!("absent.rs"),
    include_str!("cdna1.rs"),
    include_str!("depctr.rs"),
    include_str!("gcn.rs"),
    include_str!("instruction.rs"),
    include_str!("kernel.rs"),
    include_str!("loads.rs"),
    include_str!("mfma.rs"),
    include_str!("mod.rs"),
    include_str!("rdna.rs"),
    include_str!("rdna1.rs"),
    include_str!("rule.rs"),
    include_str!("scalar_forwarding.rs"),
];

pub fn rules() -> impl Iterator<Item = &'static Rule> {
    [gcn::RULES, cdna1::RULES, mfma::RULES, rdna1::RULES, rdna::RULES, loads::RULES, absent::RULES]
        .into_iter()
        .flatten()
}

/// A place where a listing breaks a rule.
#[derive(Debug)]
pub struct Finding<'a> {
    pub rule: &'static str,
    pub kernel: &'a str,
    /// From 0.
    pub line: usize,
    /// Before that line, or 0 if waiting would not help.
    pub missing_wait_states: u32,
}

/// All that is wrong with a listing for `arch`, in the order of its lines.
pub fn check<'a>(arch: &'a str, listing: &'a str) -> Result<Vec<Finding<'a>>, String> {
    let applies = |rule: &&Rule| rule.chips.iter().any(|chips| arch.starts_with(chips));
    let mut findings = Vec::new();
    for kernel in Kernel::parse_all(arch, listing)? {
        for rule in rules().filter(applies) {
            findings.extend((rule.check)(&kernel).into_iter().map(|breach| Finding {
                rule: rule.name,
                kernel: kernel.name,
                line: breach.line,
                missing_wait_states: breach.missing_wait_states,
            }));
        }
    }
    findings.sort_by_key(|finding| finding.line);
    Ok(findings)
}

/// Why a listing must not run.
#[derive(Debug)]
pub struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

/// The listing with the wait states that its compiler left out, unless it breaks a rule that
/// waiting cannot satisfy.
pub fn mend(arch: &str, listing: &str) -> Result<String, Refusal> {
    /// The most that one `s_nop` gives on every chip.
    const LONGEST_NOP: u32 = 8;
    let lines: Vec<_> = listing.lines().collect();
    let mut missing = vec![0; lines.len()];
    for finding in check(arch, listing).map_err(Refusal)? {
        let Finding { rule, kernel, line, missing_wait_states } = finding;
        if missing_wait_states == 0 {
            let text = lines[line].trim();
            return Err(Refusal(format!(
                "`{text}` in {kernel} breaks the rule `{rule}` of docs/errata.md"
            )));
        }
        missing[line] = missing[line].max(missing_wait_states);
    }
    let mut mended = String::with_capacity(listing.len());
    for (line, mut missing) in lines.into_iter().zip(missing) {
        while missing > 0 {
            let wait_states = missing.min(LONGEST_NOP);
            mended += &format!("\ts_nop {}\n", wait_states - 1);
            missing -= wait_states;
        }
        mended.extend([line, "\n"]);
    }
    Ok(mended)
}
