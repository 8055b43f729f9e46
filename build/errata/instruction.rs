//! One line of AMD assembly: the unit that runs it, and the registers that it reads and writes.

/// Consecutive registers, numbered as in the instruction encoding: scalar registers from 0 and
/// vector registers from 256. Accumulation registers follow from 512.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Registers {
    pub first: u16,
    pub count: u16,
}

impl Registers {
    /// Stands for an operand that is a constant, or is not there.
    pub const NONE: Self = Self { first: 0, count: 0 };
    pub const VCC: Self = Self { first: 106, count: 2 };
    pub const M0: Self = Self { first: 124, count: 1 };
    pub const EXEC: Self = Self { first: 126, count: 2 };
    const FIRST_VECTOR: u16 = 256;
    const FIRST_ACCUMULATION: u16 = 512;

    /// Of an operand such as `s4`, `-|v7|`, `v7.h`, `a[0:15]` or `sext(v3)`.
    fn parse(operand: &str) -> Option<Self> {
        let one = |first| Some(Self { first, count: 1 });
        let (base, number) = match operand.as_bytes() {
            [b'v', b'0'..=b'9' | b'[', ..] => (Self::FIRST_VECTOR, &operand[1..]),
            [b'a', b'0'..=b'9' | b'[', ..] => (Self::FIRST_ACCUMULATION, &operand[1..]),
            [b's', b'0'..=b'9' | b'[', ..] => (0, &operand[1..]),
            [b'-' | b'|', ..] => return Self::parse(operand[1..].trim_end_matches('|')),
            [b's', b'e', b'x', b't', b'(', .., b')'] => return Self::parse(&operand[5..]),
            b"vcc" => return Some(Self::VCC),
            b"vcc_lo" => return one(Self::VCC.first),
            b"vcc_hi" => return one(Self::VCC.first + 1),
            b"exec" => return Some(Self::EXEC),
            b"exec_lo" => return one(Self::EXEC.first),
            b"exec_hi" => return one(Self::EXEC.first + 1),
            b"m0" => return Some(Self::M0),
            _ => return None,
        };
        let mut numbers = number.trim_start_matches('[').split([':', ']', '.', ')']);
        let first: u16 = numbers.next()?.parse().ok()?;
        let last = numbers.next().and_then(|last| last.parse().ok()).unwrap_or(first);
        Some(Self { first: base + first, count: last - first + 1 })
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.first < other.first + other.count && other.first < self.first + self.count
    }

    /// Of a 64-bit operand.
    pub fn low_half(self) -> Self {
        Self { count: self.count.min(1), ..self }
    }

    pub fn is_scalar(self) -> bool {
        self.count > 0 && self.first < Self::FIRST_VECTOR
    }

    /// The number of the last one, if they are vector registers.
    pub fn last_vector(self) -> Option<u16> {
        let is_vector = Self::FIRST_VECTOR <= self.first && self.first < Self::FIRST_ACCUMULATION;
        is_vector.then(|| self.first + self.count - 1 - Self::FIRST_VECTOR)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// Scalar arithmetic, and also branches and waits.
    Scalar,
    ScalarMemory,
    /// Vector arithmetic, the matrix instructions included.
    Vector,
    VectorMemory,
    Lds,
}

pub struct Instruction<'a> {
    /// Its line in the listing, from 0.
    pub line: usize,
    pub text: &'a str,
    /// Without the suffix `_e32` or `_e64`, which only names the encoding.
    pub mnemonic: &'a str,
    pub unit: Unit,
    /// As they are written. Those of a dual-issue pair's second half are in `partner`.
    operands: Vec<Registers>,
    pub partner: Option<Box<Instruction<'a>>>,
    /// These two include what the text leaves unsaid, and both halves of a pair.
    pub reads: Vec<Registers>,
    pub writes: Vec<Registers>,
    /// The time that it takes at least, in the unit of AMD's manuals.
    pub wait_states: u32,
}

/// Scalar instructions whose first operand is no result.
#[rustfmt::skip]
const WITHOUT_RESULT: &[&str] = &["s_cmp", "s_bitcmp", "s_wait", "s_setreg", "s_barrier"];

/// Instructions that add to their result, or keep a part of it.
#[rustfmt::skip]
const READING_THEIR_RESULT: &[&str] = &[
    "s_addk", "s_mulk", "s_cmov", "s_bitset", "s_fmac", "v_mac", "v_fmac", "v_pk_fmac", "v_dot2c",
    "v_dual_fmac", "v_dual_dot2acc", "v_dot2acc", "v_writelane", "v_fma_mixlo", "v_fma_mixhi",
    "v_swap", "v_permlane16_swap", "v_permlane32_swap",
];

/// Vector instructions whose second operand is a result too, most often a carry.
#[rustfmt::skip]
const WITH_TWO_RESULTS: &[&str] = &[
    "v_add_co", "v_sub_co", "v_subrev_co", "v_addc", "v_subb", "v_mad_u64", "v_mad_i64", "v_mad_co",
    "v_div_scale", "v_swap", "v_permlane16_swap", "v_permlane32_swap",
];

impl<'a> Instruction<'a> {
    pub fn parse(line: usize, text: &'a str) -> Self {
        let (own, partner) = match text.starts_with("v_dual").then(|| text.split_once(" :: ")) {
            Some(Some((own, partner))) => (own, Some(Box::new(Self::parse(line, partner)))),
            _ => (text, None),
        };
        let (name, rest) = own.split_once(' ').unwrap_or((own, ""));
        let mnemonic = name.strip_suffix("_e32").or(name.strip_suffix("_e64")).unwrap_or(name);
        let unit = match mnemonic.as_bytes() {
            [b'v', ..] => Unit::Vector,
            [b'd', ..] => Unit::Lds,
            [b's', b'_', ..] if mnemonic.contains("_load_") => Unit::ScalarMemory,
            [b's', b'_', ..] => Unit::Scalar,
            _ => Unit::VectorMemory,
        };
        let mut operands = Vec::new();
        for word in rest.split(' ') {
            let operand = word.strip_suffix(',');
            operands.push(Registers::parse(operand.unwrap_or(word)).unwrap_or(Registers::NONE));
            // Modifiers follow the operand that has no comma.
            if operand.is_none() {
                break;
            }
        }
        let (reads, writes) = (Vec::new(), Vec::new());
        let mut parsed =
            Self { line, text, mnemonic, unit, operands, partner, reads, writes, wait_states: 1 };
        parsed.note_reads_and_writes();
        if mnemonic == "s_nop" {
            parsed.wait_states += parsed.immediate().unwrap_or(0);
        }
        parsed
    }

    fn note_reads_and_writes(&mut self) {
        let results = self.results().min(self.operands.len());
        let first_read = if self.is_any(READING_THEIR_RESULT) { 0 } else { results };
        self.writes = self.operands[..results].to_vec();
        self.reads = self.operands[first_read..].to_vec();
        self.writes.retain(|registers| registers.count > 0);
        self.reads.retain(|registers| registers.count > 0);
        if self.is("v_cmpx") {
            self.writes.push(Registers::EXEC);
        } else if self.is("v_div_fmas") || self.is("s_cbranch_vcc") {
            self.reads.push(Registers::VCC);
        } else if self.is("v_dual_cndmask") {
            self.reads.push(Registers { count: 1, ..Registers::VCC });
        } else if self.loads_into_lds() {
            self.reads.push(Registers::M0);
        }
        if let Some(partner) = &self.partner {
            self.reads.extend(&partner.reads);
            self.writes.extend(&partner.writes);
        }
    }

    /// How many of the first operands are results.
    fn results(&self) -> usize {
        let has = |part| self.mnemonic.contains(part);
        match self.unit {
            Unit::Scalar => usize::from(!self.is_any(WITHOUT_RESULT)),
            // From RDNA on, its only result is the execution mask.
            Unit::Vector if self.is("v_cmpx") => self.operands.len().saturating_sub(2),
            Unit::Vector if self.is_any(WITH_TWO_RESULTS) => 2,
            // On gfx803 these have a carry, and so four operands.
            Unit::Vector if matches!(self.mnemonic, "v_add_u32" | "v_sub_u32" | "v_subrev_u32") => {
                self.operands.len().saturating_sub(2)
            }
            Unit::Vector | Unit::ScalarMemory => 1,
            Unit::VectorMemory | Unit::Lds => {
                usize::from(!(has("_store") || has("_write") || self.loads_into_lds()))
            }
        }
    }

    pub fn operand(&self, index: usize) -> Registers {
        self.operands.get(index).copied().unwrap_or(Registers::NONE)
    }

    /// Its only operand, if that is a number.
    pub fn immediate(&self) -> Option<u32> {
        let (_, number) = self.text.split_once(' ')?;
        number.strip_prefix("0x").map_or(number.parse(), |hex| u32::from_str_radix(hex, 16)).ok()
    }

    /// The value of a modifier: `[0,1]` for `op_sel`, say.
    pub fn modifier(&self, name: &str) -> Option<&'a str> {
        self.text.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix(':'))
    }

    /// Whether its mnemonic starts so.
    pub fn is(&self, prefix: &str) -> bool {
        self.mnemonic.starts_with(prefix)
    }

    pub fn is_any(&self, prefixes: &[&str]) -> bool {
        // The build script is not optimised, and runs this for every instruction. One letter rules
        // out most prefixes far sooner than a call to compare strings.
        let name = self.mnemonic.as_bytes();
        let mut rest = prefixes;
        while let [prefix, later @ ..] = rest {
            if name.len() > 2 && name[2] == prefix.as_bytes()[2] && self.is(prefix) {
                return true;
            }
            rest = later;
        }
        false
    }

    pub fn is_vector(&self) -> bool {
        matches!(self.unit, Unit::Vector)
    }

    pub fn is_transcendental(&self) -> bool {
        self.is_any(&["v_exp_", "v_log_", "v_rcp_", "v_rsq_", "v_sqrt_", "v_sin_", "v_cos_"])
    }

    pub fn loads_into_lds(&self) -> bool {
        matches!(self.unit, Unit::VectorMemory)
            && (self.text.ends_with(" lds") || self.mnemonic.contains("_lds_"))
    }

    pub fn reads(&self, registers: Registers) -> bool {
        self.reads.iter().any(|read| read.overlaps(registers))
    }

    pub fn writes(&self, registers: Registers) -> bool {
        self.writes.iter().any(|written| written.overlaps(registers))
    }

    pub fn touches(&self, registers: Registers) -> bool {
        self.reads(registers) || self.writes(registers)
    }
}
