//! AVX-512, its bf16 instructions and AMX in scalar code, after the pseudocode in Intel's manual, so
//! that any machine can test their tile shapes, packing and rounding.

use std::array::from_fn;

use half::{bf16, f16};

use super::squares::{MatrixUnit, SQUARE, Squares};
use super::{PairSimd, Simd};
use crate::cpu::matrix::{View, ViewMut};
use crate::tensor::fp8::Fp8;

#[derive(Clone, Copy)]
pub struct Avx512Model;

type Vector = [f32; 16];

// SAFETY: the vector is an array of `LANES` values.
unsafe impl Simd for Avx512Model {
    type Vector = Vector;
    const NAME: &str = "avx512-bf16 model";
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    fn enter(self, kernel: impl FnOnce()) {
        kernel();
    }

    fn splat(self, value: f32) -> Vector {
        [value; 16]
    }

    fn add(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] + b[i])
    }

    fn sub(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] - b[i])
    }

    fn div(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] / b[i])
    }

    fn mul(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] * b[i])
    }

    #[inline(never)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        from_fn(|i| a[i].mul_add(b[i], c[i]))
    }

    fn max(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    fn if_less(self, a: Vector, b: Vector, yes: Vector, no: Vector) -> Vector {
        from_fn(|i| if a[i] < b[i] { yes[i] } else { no[i] })
    }

    fn shift_into_exponent(self, a: Vector) -> Vector {
        a.map(|lane| f32::from_bits(lane.to_bits() << 23))
    }

    fn interleave(self, a: Vector, b: Vector) -> [Vector; 2] {
        [0, 8].map(|start| from_fn(|i| [a, b][i % 2][start + i / 2]))
    }

    fn load_f16(self, from: &[f16]) -> Vector {
        from_fn(|i| from[i].to_f32())
    }

    fn store_f16(self, to: &mut [f16], vector: Vector) {
        to[..16].copy_from_slice(&vector.map(f16::from_f32));
    }
}

impl PairSimd for Avx512Model {
    fn load_fp8_pairs<T: Fp8>(self, from: &[u8]) -> Vector {
        let widen = |code: u8| {
            let [low, high] = T::BF16_BYTES.map(|bytes| bytes[usize::from(code & 0x7f)]);
            if T::NEGATIVE_ZERO_IS_NAN && code == 0x80 {
                [0xff; 2]
            } else {
                [low, high | code & 0x80]
            }
        };
        bytemuck::cast::<[[u8; 2]; 32], _>(from_fn(|i| widen(from[i])))
    }

    fn interleave_halves(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        let [a, b]: [[u16; 32]; 2] = bytemuck::cast([a, b]);
        bytemuck::cast::<[[u16; 2]; 32], _>(std::array::from_fn(|i| [a[i], b[i]]))
    }

    /// `vdpbf16ps`: two fused steps, the upper halves first, with subnormals flushed throughout.
    #[inline(never)]
    fn dot_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        from_fn(|i| {
            let [a, b] = [a[i], b[i]].map(|pair| halves(pair).map(flush));
            flush(a[0].mul_add(b[0], flush(a[1].mul_add(b[1], flush(c[i])))))
        })
    }

    fn load_or_zeros(self, from: &[f32]) -> Vector {
        from_fn(|i| from.get(i).copied().unwrap_or(0.0))
    }

    fn widen_pairs(self, pairs: Vector) -> [Vector; 2] {
        [0, 1].map(|half| pairs.map(|pair| halves(pair)[half]))
    }

    /// `vcvtne2ps2bf16`, which also takes subnormals for zero.
    fn round_to_pairs(self, first: Vector, second: Vector) -> Vector {
        let values = [first, second];
        let rounded = |i: usize| u32::from(bf16::from_f32(flush(values[i / 16][i % 16])).to_bits());
        from_fn(|i| f32::from_bits(rounded(2 * i) | rounded(2 * i + 1) << 16))
    }
}

#[derive(Clone, Copy)]
pub struct AmxModel;

impl MatrixUnit for AmxModel {
    type Simd = Avx512Model;
    type Squares = [[f32; 2 * SQUARE]; 2 * SQUARE];
    const NAME: &str = "amx model";

    fn detect() -> Option<Self> {
        Some(Self)
    }

    fn simd(self) -> Avx512Model {
        Avx512Model
    }

    fn squares(self) -> Self::Squares {
        [[f32::NAN; _]; _]
    }

    unsafe fn release(self) {}
}

impl Squares for <AmxModel as MatrixUnit>::Squares {
    fn clear(&mut self) {
        self.as_flattened_mut().fill(0.0);
    }

    /// `tdpbf16ps`: the first and the second values of the pairs are summed apart, from zero. The
    /// product of two bf16 values is exact in fp32, short of the ends of its range.
    fn multiply<const M: usize, const N: usize>(&mut self, left: View, right: View) {
        assert!(left.shape() == [M * SQUARE, SQUARE] && right.shape() == [SQUARE, N * SQUARE]);
        for column in (0..N * SQUARE).step_by(SQUARE) {
            let right: [[Vector; 2]; SQUARE] = from_fn(|k| {
                Avx512Model.widen_pairs(right.load(Avx512Model, k, column)).map(|x| x.map(flush))
            });
            for (row, sums) in self[..M * SQUARE].iter_mut().enumerate() {
                let mut parts = [[0.0; SQUARE]; 2];
                for (&pair, right) in left.row(row).iter().zip(&right) {
                    for (half, a) in halves(pair).map(flush).into_iter().enumerate() {
                        parts[half] = from_fn(|j| flush(parts[half][j] + a * right[half][j]));
                    }
                }
                for (j, sum) in sums[column..][..SQUARE].iter_mut().enumerate() {
                    *sum = flush(*sum + flush(parts[0][j] + parts[1][j]));
                }
            }
        }
    }

    fn store<const M: usize, const N: usize>(&mut self, mut to: ViewMut) {
        assert!(to.shape() == [M * SQUARE, N * SQUARE]);
        (0..M * SQUARE).for_each(|row| to.row_mut(row).copy_from_slice(&self[row][..N * SQUARE]));
    }

    fn spin(&mut self) {
        unreachable!("a model is never timed")
    }
}

fn halves(pair: f32) -> [f32; 2] {
    [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits)
}

fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}
