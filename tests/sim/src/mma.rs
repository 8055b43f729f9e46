//! NVIDIA's `mma.sync` and `ldmatrix`, with the layouts of the PTX manual.
//!
//! There, a lane's `group` is its number divided by four, and `member` is the remainder.

use bytemuck::cast_slice;

use crate::arithmetic::{Arithmetic, multiply_add};
use crate::format::{Format, widened};
use crate::instructions::Wave;

/// `mma.sync.aligned.m16n8k16.row.col` with fp32 sums.
pub(crate) fn multiply<F: Format<Bits = u16>, const STEP: usize>(
    _: F,
    arithmetic: impl Arithmetic<STEP>,
    wave: Wave,
) {
    // The column and the row of a lane's element of C or D.
    let place = |lane: usize, i: usize| (lane % 4 * 2 + i % 2, lane / 4 + i / 2 * 8);

    let (mut a, mut b, mut c) = ([[0; 16]; 16], [[0; 16]; 8], [[0.0; 16]; 8]);
    for (lane, registers) in wave[..32].iter().enumerate() {
        let (group, member) = (lane / 4, lane % 4);
        for (i, &bits) in cast_slice::<_, u16>(&registers.a[..4]).iter().enumerate() {
            a[member * 2 + i % 2 + i / 4 * 8][group + i / 2 % 2 * 8] = bits;
        }
        for (i, &bits) in cast_slice::<_, u16>(&registers.b[..2]).iter().enumerate() {
            b[group][member * 2 + i % 2 + i / 2 * 8] = bits;
        }
        for (i, &bits) in registers.c[..4].iter().enumerate() {
            let (column, row) = place(lane, i);
            c[column][row] = f32::from_bits(bits);
        }
    }

    let (a, b) = (widened::<F, _, _>(&a), widened::<F, _, _>(&b));
    let d = multiply_add(arithmetic, F::LEAST_NORMAL, &a, &b, &c);
    for (lane, registers) in wave[..32].iter_mut().enumerate() {
        for (i, bits) in registers.c[..4].iter_mut().enumerate() {
            let (column, row) = place(lane, i);
            *bits = d[column][row].to_bits();
        }
    }
}

/// The exchange in `ldmatrix.x4.trans`, given the row that each lane addressed.
pub(crate) fn transpose_matrices(wave: Wave) {
    for lane in 0..wave.len() {
        let (group, member) = (lane / 4, lane % 4);
        let elements: [u16; 8] = std::array::from_fn(|i| {
            let (matrix, row) = (i / 2, member * 2 + i % 2);
            cast_slice::<_, u16>(&wave[8 * matrix + row].a)[group]
        });
        wave[lane].c[..4].copy_from_slice(&bytemuck::cast::<_, [u32; 4]>(elements));
    }
}
