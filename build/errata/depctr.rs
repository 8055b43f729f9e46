//! The counters of unfinished arithmetic that RDNA's `s_wait_alu` waits for. Before RDNA 4 that
//! instruction is called `s_waitcnt_depctr`.

use super::instruction::Instruction;

#[derive(Clone, Copy)]
pub struct Counter {
    /// As it is printed when it is awaited down to 0.
    awaited: &'static str,
    /// Its place in the operand, which older compilers print as a number.
    bits: u32,
}

/// Writes of scalar instructions to scalar registers.
pub const SA_SDST: Counter = Counter { awaited: "depctr_sa_sdst(0)", bits: 0x0001 };
/// Reads of their registers by loads and stores.
pub const VM_VSRC: Counter = Counter { awaited: "depctr_vm_vsrc(0)", bits: 0x001c };
/// Writes of vector instructions to VCC, to the other scalar registers, and to vector registers.
pub const VA_VCC: Counter = Counter { awaited: "depctr_va_vcc(0)", bits: 0x0002 };
pub const VA_SDST: Counter = Counter { awaited: "depctr_va_sdst(0)", bits: 0x0e00 };
pub const VA_VDST: Counter = Counter { awaited: "depctr_va_vdst(0)", bits: 0xf000 };

impl Counter {
    pub fn is_drained_by(self, wait: &Instruction) -> bool {
        matches!(wait.mnemonic, "s_wait_alu" | "s_waitcnt_depctr")
            && wait.immediate().map_or(wait.text.contains(self.awaited), |all| all & self.bits == 0)
    }
}
