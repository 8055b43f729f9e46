//! Intel's Advanced Matrix Extensions: eight registers that each hold a square.
//!
//! `tmm0` to `tmm3` hold the sums, `tmm4` and `tmm5` the left operand, and `tmm6` and `tmm7` the right.
//! Stable Rust has no intrinsics for them, and so never uses these registers itself.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;

use super::Simd;
use super::avx512::Avx512;
use super::squares::{MatrixUnit, SQUARE, Squares};
use crate::cpu::matrix::{View, ViewMut};

#[derive(Clone, Copy)]
pub struct Amx(Avx512<true>);

/// Proves that this thread's registers have the shapes of [`SHAPES`].
pub struct Registers(PhantomData<*const ()>);

/// The operand of `ldtilecfg`.
#[derive(Default, PartialEq)]
#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    bytes_per_row: [u16; 16],
    rows: [u8; 16],
}

const SHAPES: Shapes = {
    let mut shapes = Shapes { palette: [0; 16], bytes_per_row: [0; 16], rows: [0; 16] };
    shapes.palette[0] = 1;
    let mut register = 0;
    while register < 8 {
        shapes.bytes_per_row[register] = (SQUARE * size_of::<f32>()) as u16;
        shapes.rows[register] = SQUARE as u8;
        register += 1;
    }
    shapes
};

impl MatrixUnit for Amx {
    type Simd = Avx512<true>;
    type Squares = Registers;
    const NAME: &str = "amx";

    fn detect() -> Option<Self> {
        const BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
        let simd = Avx512::detect()?;
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: a processor with AVX-512 has this leaf.
        let features = unsafe { __cpuid_count(7, 0) }.edx;
        let is_usable =
            features & BF16_AND_TILE == BF16_AND_TILE && crate::machine::process::may_use_amx();
        is_usable.then_some(Self(simd))
    }

    #[inline(always)]
    fn simd(self) -> Self::Simd {
        self.0
    }

    /// Reading the shapes is much faster than setting them, and other libraries set their own.
    #[inline(always)]
    fn squares(self) -> Registers {
        let mut shapes = Shapes::default();
        // SAFETY: `self` proves the instructions, and both operands have the 64 bytes that they take.
        // The ABI lets any function change the shapes.
        unsafe {
            asm!("sttilecfg [{}]", in(reg) &raw mut shapes, options(nostack, preserves_flags));
            if shapes != SHAPES {
                asm!("ldtilecfg [{}]", in(reg) &SHAPES, options(nostack, preserves_flags, readonly));
            }
        }
        Registers(PhantomData)
    }

    unsafe fn release(self) {
        // SAFETY: `self` proves the instruction, and the caller that no `Registers` rely on the shapes.
        unsafe { asm!("tilerelease", options(nostack, preserves_flags, nomem)) }
    }
}

/// Loads the square at `(row, column)` of a matrix. The square must lie within it.
macro_rules! load {
    ($register:literal, $matrix:ident, $row:expr, $column:expr) => {
        asm!(
            concat!("tileloadd ", $register, ", [{} + {} * 4]"),
            in(reg) $matrix.as_ptr().add($row * $matrix.stride() + $column),
            in(reg) $matrix.stride(),
            options(nostack, preserves_flags, readonly),
        )
    };
}

/// The reverse.
macro_rules! store {
    ($register:literal, $matrix:ident, $row:expr, $column:expr) => {
        asm!(
            concat!("tilestored [{} + {} * 4], ", $register),
            in(reg) $matrix.as_mut_ptr().add($row * $matrix.stride() + $column),
            in(reg) $matrix.stride(),
            options(nostack, preserves_flags),
        )
    };
}

macro_rules! in_registers {
    ($($instruction:literal),*) => {
        asm!($($instruction),*, options(nostack, preserves_flags, nomem))
    };
}

impl Squares for Registers {
    #[inline(always)]
    fn clear(&mut self) {
        // SAFETY: `self` proves that the registers are set up.
        unsafe { in_registers!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3") }
    }

    /// With all loads first, it is a tenth faster while the core's other thread is busy.
    #[inline(always)]
    fn multiply<const M: usize, const N: usize>(&mut self, left: View, right: View) {
        assert!(left.shape() == [M * SQUARE, SQUARE] && right.shape() == [SQUARE, N * SQUARE]);
        // SAFETY: `self` proves that the registers are set up, and the shapes were just checked.
        unsafe {
            load!("tmm4", left, 0, 0);
            load!("tmm6", right, 0, 0);
            if N > 1 {
                load!("tmm7", right, 0, SQUARE);
            }
            if M > 1 {
                load!("tmm5", left, SQUARE, 0);
            }
            in_registers!("tdpbf16ps tmm0, tmm4, tmm6");
            if N > 1 {
                in_registers!("tdpbf16ps tmm1, tmm4, tmm7");
            }
            if M > 1 {
                in_registers!("tdpbf16ps tmm2, tmm5, tmm6");
            }
            if M > 1 && N > 1 {
                in_registers!("tdpbf16ps tmm3, tmm5, tmm7");
            }
        }
    }

    #[inline(always)]
    fn store<const M: usize, const N: usize>(&mut self, mut to: ViewMut) {
        assert!(to.shape() == [M * SQUARE, N * SQUARE]);
        // SAFETY: as above, and the matrix is borrowed mutably.
        unsafe {
            store!("tmm0", to, 0, 0);
            if N > 1 {
                store!("tmm1", to, 0, SQUARE);
            }
            if M > 1 {
                store!("tmm2", to, SQUARE, 0);
            }
            if M > 1 && N > 1 {
                store!("tmm3", to, SQUARE, SQUARE);
            }
        }
    }

    #[inline(always)]
    fn spin(&mut self) {
        // SAFETY: `self` proves that the registers are set up.
        unsafe {
            in_registers!(
                "tdpbf16ps tmm0, tmm4, tmm6",
                "tdpbf16ps tmm1, tmm4, tmm7",
                "tdpbf16ps tmm2, tmm5, tmm6",
                "tdpbf16ps tmm3, tmm5, tmm7"
            );
        }
    }
}
