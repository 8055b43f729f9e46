//! RDNA 4's erratum of scalar registers.
//!
//! Once a vector instruction has read a pair of scalar registers, a new value in either can be
//! missed by the instructions that follow, until the wave has waited for it with `s_wait_alu`.

use super::depctr::{SA_SDST, VA_SDST, VA_VCC};
use super::instruction::{Instruction, Registers, Unit};
use super::kernel::Kernel;
use super::rule::Breach;

/// Scalar registers, a bit for each.
type Set = u128;

const VCC: Set = 0b11 << Registers::VCC.first;
const EVEN: Set = Set::MAX / 3;

/// What holds before an instruction, on at least one path to it.
#[derive(Clone, Copy, Default, PartialEq)]
struct State {
    /// The pairs that a vector instruction has read.
    exposed: Set,
    /// Those of their registers with a write that has not been waited for, by the unit that wrote.
    from_scalar: Set,
    from_vector: Set,
}

pub fn check(kernel: &Kernel) -> Vec<Breach> {
    let accesses: Vec<_> =
        kernel.instructions.iter().map(|any| (set_of(&any.reads), set_of(&any.writes))).collect();
    let mut states = vec![None; kernel.instructions.len()];
    states[0] = Some(State::default());
    // States only grow, so this ends: each round carries them once more round the loops.
    let mut is_settled = false;
    while !is_settled {
        is_settled = true;
        for (index, instruction) in kernel.instructions.iter().enumerate() {
            let Some(before) = states[index] else { continue };
            let after = before.after(instruction, accesses[index]);
            for &next in &kernel.successors[index] {
                let merged = Some(after.or(states[next].unwrap_or_default()));
                is_settled &= next > index || merged == states[next];
                states[next] = merged;
            }
        }
    }
    let steps = kernel.instructions.iter().zip(states).zip(accesses);
    let is_stale = |state: Option<State>, reader, reads| {
        state.is_some_and(|state| state.unsafe_for(reader) & reads != 0)
    };
    steps
        .filter(|&((reader, state), (reads, _))| is_stale(state, reader, reads))
        .map(|((reader, _), _)| Breach::at(reader))
        .collect()
}

/// The erratum spares M0 and the execution mask, which come after VCC.
fn set_of(operands: &[Registers]) -> Set {
    let affected = operands.iter().filter(|any| any.first < Registers::M0.first);
    affected.fold(0, |set, registers| set | ((1 << registers.count) - 1) << registers.first)
}

impl State {
    fn or(self, other: Self) -> Self {
        Self {
            exposed: self.exposed | other.exposed,
            from_scalar: self.from_scalar | other.from_scalar,
            from_vector: self.from_vector | other.from_vector,
        }
    }

    /// A scalar instruction waits by itself for what vector instructions write.
    fn unsafe_for(self, reader: &Instruction) -> Set {
        match reader.unit {
            Unit::Scalar => self.from_scalar,
            Unit::Vector => self.from_scalar | self.from_vector,
            _ => 0,
        }
    }

    fn after(mut self, instruction: &Instruction, (reads, writes): (Set, Set)) -> Self {
        match instruction.unit {
            Unit::Vector => {
                self.exposed |= ((reads | reads >> 1) & EVEN) * 0b11;
                self.from_vector |= writes & self.exposed;
                self.from_scalar &= !(writes & VCC);
            }
            Unit::Scalar => {
                if SA_SDST.is_drained_by(instruction) {
                    self.from_scalar = 0;
                }
                if VA_SDST.is_drained_by(instruction) || reads & !VCC != 0 {
                    self.from_vector &= VCC;
                }
                if VA_VCC.is_drained_by(instruction) || (reads | writes) & VCC != 0 {
                    self.from_vector &= !VCC;
                }
                self.from_scalar |= writes & self.exposed;
            }
            // These wait for all writes to scalar registers.
            Unit::ScalarMemory => (self.from_scalar, self.from_vector) = (0, 0),
            Unit::VectorMemory if instruction.is("buffer_") => {
                (self.from_scalar, self.from_vector) = (0, 0);
            }
            Unit::VectorMemory | Unit::Lds => {}
        }
        self
    }
}
