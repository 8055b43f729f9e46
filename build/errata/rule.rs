//! What a rule is, and the shapes that most rules have.

use super::instruction::Instruction;
use super::kernel::Kernel;

pub struct Rule {
    /// As `docs/errata.md` has it.
    pub name: &'static str,
    /// It applies to every target whose name starts with one of these.
    pub chips: &'static [&'static str],
    pub check: fn(&Kernel) -> Vec<Breach>,
}

/// A place where a kernel breaks a rule.
pub struct Breach {
    /// The line of the instruction that would go wrong.
    pub line: usize,
    /// The wait states that are missing before it, or 0 if waiting would not help.
    pub missing_wait_states: u32,
}

impl Breach {
    pub fn at(instruction: &Instruction) -> Self {
        Self { line: instruction.line, missing_wait_states: 0 }
    }
}

/// For a rule that some instructions must never appear.
pub fn forbid(kernel: &Kernel, is_wrong: impl Fn(&Instruction) -> bool) -> Vec<Breach> {
    kernel
        .instructions
        .iter()
        .filter(|&instruction| is_wrong(instruction))
        .map(Breach::at)
        .collect()
}

/// For a rule about a kernel as a whole, which is reported at its first instruction.
pub fn forbid_kernel(kernel: &Kernel, is_wrong: bool) -> Vec<Breach> {
    kernel.instructions.first().filter(|_| is_wrong).map(Breach::at).into_iter().collect()
}

/// For a rule that two instructions must be some wait states apart. `distance` gives that number
/// for an instruction that could be the first of the two, and 0 for any other.
pub fn keep_apart(
    kernel: &Kernel,
    distance: impl Fn(&Instruction) -> u32,
    conflict: impl Fn(&Instruction, &Instruction) -> bool,
) -> Vec<Breach> {
    let mut breaches = Vec::new();
    for (index, first) in kernel.instructions.iter().enumerate() {
        let distance = distance(first);
        if distance == 0 {
            continue;
        }
        kernel.follow(index, distance, |second, missing_wait_states| {
            if conflict(first, second) {
                breaches.push(Breach { line: second.line, missing_wait_states });
            }
            missing_wait_states.checked_sub(second.wait_states).filter(|&missing| missing > 0)
        });
    }
    breaches
}

/// A `distance` for [`keep_apart`].
pub fn when(is_first: bool, wait_states: u32) -> u32 {
    if is_first { wait_states } else { 0 }
}

/// For a rule that no `s_nop` can satisfy. Follows every path from each instruction that
/// `is_first`, and reports a later one that `is_wrong` after it. `step` keeps count along a path,
/// and gives `None` once the danger is over.
pub fn after<State: Copy + Ord + Default>(
    kernel: &Kernel,
    is_first: impl Fn(&Instruction) -> bool,
    is_wrong: impl Fn(&Instruction, &Instruction) -> bool,
    step: impl Fn(&Instruction, State) -> Option<State>,
) -> Vec<Breach> {
    let mut breaches = Vec::new();
    for (index, first) in kernel.instructions.iter().enumerate().filter(|(_, any)| is_first(any)) {
        kernel.follow(index, State::default(), |later, state| {
            if is_wrong(first, later) {
                breaches.push(Breach::at(later));
                return None;
            }
            step(later, state)
        });
    }
    breaches
}
