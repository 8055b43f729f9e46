//! AMD's matrix instructions, D = A·B + C, with the layouts of its matrix instruction calculator.
//!
//! In all of them, a lane's row of A and its column of B, C and D is its number modulo the size.

use bytemuck::{Zeroable, cast_slice};

use crate::arithmetic::{Arithmetic, multiply_add};
use crate::fault::{Result, fault};
use crate::format::{Format, widened};
use crate::instructions::Wave;

/// The layout of an instruction whose result is `SIZE` square, with `DEPTH` products in each sum.
pub(crate) trait Shape<const SIZE: usize, const DEPTH: usize> {
    const LANES: usize;
    /// The elements of A, and of B, in each lane.
    const INPUTS: usize;
    /// The index along the sum of a lane's element of A or B.
    fn k(lane: usize, element: usize) -> usize;
    /// The row of a lane's element of C or D.
    fn i(lane: usize, element: usize) -> usize;
}

pub(crate) struct Mfma32x32x4;
impl Shape<32, 4> for Mfma32x32x4 {
    const LANES: usize = 64;
    const INPUTS: usize = 2;
    fn k(lane: usize, element: usize) -> usize {
        2 * (lane / 32) + element
    }
    fn i(lane: usize, element: usize) -> usize {
        Mfma32x32x8::i(lane, element)
    }
}

pub(crate) struct Mfma32x32x8;
impl Shape<32, 8> for Mfma32x32x8 {
    const LANES: usize = 64;
    const INPUTS: usize = 4;
    fn k(lane: usize, element: usize) -> usize {
        4 * (lane / 32) + element
    }
    fn i(lane: usize, element: usize) -> usize {
        8 * (element / 4) + 4 * (lane / 32) + element % 4
    }
}

pub(crate) struct Mfma32x32x16;
impl Shape<32, 16> for Mfma32x32x16 {
    const LANES: usize = 64;
    const INPUTS: usize = 8;
    fn k(lane: usize, element: usize) -> usize {
        8 * (lane / 32) + element
    }
    fn i(lane: usize, element: usize) -> usize {
        Mfma32x32x8::i(lane, element)
    }
}

pub(crate) struct Mfma32x32x64;
impl Shape<32, 64> for Mfma32x32x64 {
    const LANES: usize = 64;
    const INPUTS: usize = 32;
    fn k(lane: usize, element: usize) -> usize {
        32 * (element / 16) + 16 * (lane / 32) + element % 16
    }
    fn i(lane: usize, element: usize) -> usize {
        Mfma32x32x8::i(lane, element)
    }
}

pub(crate) struct Wmma16x16x16;
impl Shape<16, 16> for Wmma16x16x16 {
    const LANES: usize = 32;
    const INPUTS: usize = 16;
    fn k(_: usize, element: usize) -> usize {
        element
    }
    fn i(lane: usize, element: usize) -> usize {
        2 * element + lane / 16
    }
}

pub(crate) struct WmmaGfx12;
impl Shape<16, 16> for WmmaGfx12 {
    const LANES: usize = 32;
    const INPUTS: usize = 8;
    fn k(lane: usize, element: usize) -> usize {
        8 * (element / 4) + 4 * (lane / 16) + element % 4
    }
    fn i(lane: usize, element: usize) -> usize {
        8 * (lane / 16) + element
    }
}

pub(crate) struct WmmaGfx12Fp8;
impl Shape<16, 16> for WmmaGfx12Fp8 {
    const LANES: usize = 32;
    const INPUTS: usize = 8;
    fn k(lane: usize, element: usize) -> usize {
        8 * (lane / 16) + element
    }
    fn i(lane: usize, element: usize) -> usize {
        WmmaGfx12::i(lane, element)
    }
}

pub(crate) struct Mfma16x16x4;
impl Shape<16, 4> for Mfma16x16x4 {
    const LANES: usize = 64;
    const INPUTS: usize = 1;
    fn k(lane: usize, _: usize) -> usize {
        lane / 16
    }
    fn i(lane: usize, element: usize) -> usize {
        4 * (lane / 16) + element
    }
}

pub(crate) fn multiply<S, F, const SIZE: usize, const DEPTH: usize, const STEP: usize>(
    _: S,
    _: F,
    arithmetic: impl Arithmetic<STEP>,
    wave: Wave,
) -> Result<()>
where
    S: Shape<SIZE, DEPTH>,
    F: Format,
{
    if wave.len() != S::LANES {
        return Err(fault!(
            DivergentWave,
            "{} lanes run an instruction of {}",
            wave.len(),
            S::LANES
        ));
    }
    let distinct = SIZE * DEPTH / S::INPUTS;
    for lane in distinct..S::LANES {
        let (copy, original) = (&wave[lane], &wave[lane - distinct]);
        if copy.a != original.a || copy.b != original.b {
            return Err(fault!(DivergentWave, "lane {lane} must repeat lane {}", lane - distinct));
        }
    }

    // The rows are put in the order in which the lanes hold their results. A lane's elements of C
    // and D are then one piece of a column.
    let results = SIZE * SIZE / S::LANES;
    let row_at = |place: usize| S::i(place / results * SIZE, place % results);
    let piece = |lane: usize| lane / SIZE * results..(lane / SIZE + 1) * results;

    let mut a = [[F::Bits::zeroed(); SIZE]; DEPTH];
    let mut b = [[F::Bits::zeroed(); DEPTH]; SIZE];
    for first_lane in (0..distinct).step_by(SIZE) {
        for place in 0..SIZE {
            let of_a: &[F::Bits] = cast_slice(&wave[first_lane + row_at(place)].a);
            let of_b: &[F::Bits] = cast_slice(&wave[first_lane + place].b);
            for element in 0..S::INPUTS {
                let k = S::k(first_lane, element);
                (a[k][place], b[place][k]) = (of_a[element], of_b[element]);
            }
        }
    }
    let mut c = [[0.0; SIZE]; SIZE];
    for (lane, registers) in wave.iter().enumerate() {
        c[lane % SIZE][piece(lane)].copy_from_slice(cast_slice(&registers.c[..results]));
    }

    let (a, b) = (widened::<F, _, _>(&a), widened::<F, _, _>(&b));
    let d = multiply_add(arithmetic, F::LEAST_NORMAL, &a, &b, &c);
    for (lane, registers) in wave.iter_mut().enumerate() {
        registers.c[..results].copy_from_slice(cast_slice(&d[lane % SIZE][piece(lane)]));
    }
    Ok(())
}
