//! What the words of a product's operands hold.

use bytemuck::{cast_slice, pod_read_unaligned};

use super::convert::Widen;
use crate::DType;
use crate::cpu::simd::{PairSimd, Simd};
use crate::{F8E4M3, F8E4M3Fnuz};

pub trait Format<S: Simd>: Send + Sync + 'static {
    /// Whether a word is two bf16 values, neighbours along the sum, instead of one fp32.
    const PAIRED: bool;

    fn mul_add(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector;

    /// One vector of words, from exactly the elements that it holds. In pairs they are bf16 or fp8.
    fn operand<T: Widen>(simd: S, elements: &[T]) -> S::Vector;

    /// Words that each hold a lane of `first` and the same lane of `second`, if they can.
    fn pair_lanes(simd: S, first: S::Vector, second: S::Vector) -> Option<S::Vector>;

    /// Words that hold the lanes of `first` and then of `second`, if they can.
    fn pair_neighbours(simd: S, first: S::Vector, second: S::Vector) -> Option<S::Vector>;

    /// Words that each hold the same element of `first` and of `second`, which are vectors of bf16.
    /// Without pairs it changes nothing.
    fn pair_elements(simd: S, first: S::Vector, second: S::Vector) -> [S::Vector; 2];
}

pub enum Floats {}

impl<S: Simd> Format<S> for Floats {
    const PAIRED: bool = false;

    #[inline(always)]
    fn mul_add(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        simd.mul_add(a, b, sum)
    }

    #[inline(always)]
    fn operand<T: Widen>(simd: S, elements: &[T]) -> S::Vector {
        T::load(simd, elements)
    }

    #[inline(always)]
    fn pair_lanes(_: S, _: S::Vector, _: S::Vector) -> Option<S::Vector> {
        None
    }

    #[inline(always)]
    fn pair_neighbours(_: S, _: S::Vector, _: S::Vector) -> Option<S::Vector> {
        None
    }

    #[inline(always)]
    fn pair_elements(_: S, first: S::Vector, second: S::Vector) -> [S::Vector; 2] {
        [first, second]
    }
}

#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub enum Pairs {}

impl<S: PairSimd> Format<S> for Pairs {
    const PAIRED: bool = true;

    #[inline(always)]
    fn mul_add(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        simd.dot_add(a, b, sum)
    }

    #[inline(always)]
    fn operand<T: Widen>(simd: S, elements: &[T]) -> S::Vector {
        let bytes = cast_slice(elements);
        match T::DTYPE {
            DType::F8E4M3 => simd.load_fp8_pairs::<F8E4M3>(bytes),
            DType::F8E4M3Fnuz => simd.load_fp8_pairs::<F8E4M3Fnuz>(bytes),
            _ => pod_read_unaligned(bytes),
        }
    }

    #[inline(always)]
    fn pair_lanes(simd: S, first: S::Vector, second: S::Vector) -> Option<S::Vector> {
        Some(simd.round_lanes_to_pairs(first, second))
    }

    #[inline(always)]
    fn pair_neighbours(simd: S, first: S::Vector, second: S::Vector) -> Option<S::Vector> {
        Some(simd.round_to_pairs(first, second))
    }

    #[inline(always)]
    fn pair_elements(simd: S, first: S::Vector, second: S::Vector) -> [S::Vector; 2] {
        simd.interleave_halves(first, second)
    }
}
