//! All that differs between instruction sets: a vector type and a few one-line operations on it.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(all(test, target_arch = "x86_64"))]
pub mod model;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
pub mod squares;

use bytemuck::Pod;
use half::f16;

use crate::tensor::fp8::Fp8;

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// An instruction set. Holding a value proves that the processor has it.
///
/// # Safety
///
/// [`Vector`](Self::Vector) must have the layout of `[f32; LANES]`, alignment aside.
pub unsafe trait Simd: Copy + Send + Sync + 'static {
    type Vector: Pod;
    const NAME: &str;
    /// A power of two, from 2 to [`MAX_LANES`].
    const LANES: usize;
    /// The width of a product's register tile: 2 with sixteen registers, 4 with thirty-two.
    const TILE_VECTORS: usize;

    fn detect() -> Option<Self>;

    /// Runs `kernel` in a function that is compiled for this instruction set. That reaches only
    /// inlined code, so `kernel` and all that it calls must be `#[inline(always)]`.
    fn enter(self, kernel: impl FnOnce());

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a · b + c`, fused where the hardware can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The larger value. It is NaN if `b` is; if only `a` is, it may be either.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `yes` where `a < b`, and `no` elsewhere, as where either is NaN.
    fn if_less(
        self,
        a: Self::Vector,
        b: Self::Vector,
        yes: Self::Vector,
        no: Self::Vector,
    ) -> Self::Vector;
    /// Shifts each lane's bits left by 23, which moves its lowest bits into the exponent.
    fn shift_into_exponent(self, a: Self::Vector) -> Self::Vector;
    /// `a[0], b[0], a[1], b[1], ...`, over two vectors.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    /// Widens the first `LANES` values of `from`.
    fn load_f16(self, from: &[f16]) -> Self::Vector;
    /// Rounds to nearest even, into the first `LANES` values of `to`.
    fn store_f16(self, to: &mut [f16], vector: Self::Vector);

    /// Hints that the cache line at `address`, which need not be valid, will be used soon.
    #[inline(always)]
    fn prefetch(self, _address: usize) {}

    /// The same into the second-level cache, which can have more lines on their way than the first.
    #[inline(always)]
    fn prefetch_far(self, _address: usize) {}

    /// The first `LANES` values of `from`.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Vector {
        // SAFETY: the slice has the layout of a vector.
        unsafe { from[..Self::LANES].as_ptr().cast::<Self::Vector>().read_unaligned() }
    }

    /// Overwrites the first `LANES` values of `to`.
    #[inline(always)]
    fn store(self, to: &mut [f32], vector: Self::Vector) {
        // SAFETY: the slice has the layout of a vector.
        unsafe { to[..Self::LANES].as_mut_ptr().cast::<Self::Vector>().write_unaligned(vector) }
    }
}

/// An instruction set that multiplies *pairs*: two bf16 values in the 32 bits of one lane.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub trait PairSimd: Simd {
    /// `c` plus the dot product of the pairs in `a` and `b`, lane by lane.
    fn dot_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Rounds the values of `first` and then `second` to nearest even, and pairs neighbours.
    fn round_to_pairs(self, first: Self::Vector, second: Self::Vector) -> Self::Vector;
    /// The same, but pairs each lane of `first` with that lane of `second`.
    #[inline(always)]
    fn round_lanes_to_pairs(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        let [low, high] = self.interleave(first, second);
        self.round_to_pairs(low, high)
    }
    /// As [`load`](Simd::load), with zeros in the lanes for which `from` is too short.
    fn load_or_zeros(self, from: &[f32]) -> Self::Vector;
    /// The first values of the pairs, and the second ones.
    fn widen_pairs(self, pairs: Self::Vector) -> [Self::Vector; 2];
    /// Widens the first `2 · LANES` values of `from` to bf16, which holds them exactly.
    fn load_fp8_pairs<T: Fp8>(self, from: &[u8]) -> Self::Vector;
    /// As [`interleave`](Simd::interleave), for the halves of the lanes.
    fn interleave_halves(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
}
