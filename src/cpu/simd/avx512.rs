//! AVX-512, with or without its bf16 dot product: thirty-two registers of 16 lanes.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use half::f16;

use super::{PairSimd, Simd};
use crate::tensor::fp8::Fp8;

#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool>(());

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
fn with_avx512(kernel: impl FnOnce()) {
    kernel();
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16,avx512vbmi")]
fn with_avx512_bf16(kernel: impl FnOnce()) {
    kernel();
}

pub fn is_amd() -> bool {
    // Asking traps in a virtual machine.
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has this leaf.
        let vendor = unsafe { __cpuid(0) };
        vendor.ebx.to_le_bytes() == *b"Auth"
    });
    *IS_AMD
}

// SAFETY: `__m512` is sixteen `f32`.
unsafe impl<const BF16: bool> Simd for Avx512<BF16> {
    type Vector = __m512;
    const NAME: &str = if BF16 { "avx512-bf16" } else { "avx512" };
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;

    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && (!BF16
                || is_x86_feature_detected!("avx512bf16")
                    && is_x86_feature_detected!("avx512vbmi"));
        present.then_some(Self(()))
    }

    #[inline(always)]
    fn enter(self, kernel: impl FnOnce()) {
        // SAFETY: `self` proves the instruction set.
        unsafe { if BF16 { with_avx512_bf16(kernel) } else { with_avx512(kernel) } }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn sub(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_sub_ps(a, b) }
    }

    #[inline(always)]
    fn div(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_div_ps(a, b) }
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn max(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_max_ps(a, b) }
    }

    #[inline(always)]
    fn if_less(self, a: __m512, b: __m512, yes: __m512, no: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), no, yes) }
    }

    #[inline(always)]
    fn shift_into_exponent(self, a: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a))) }
    }

    #[inline(always)]
    fn interleave(self, a: __m512, b: __m512) -> [__m512; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }
    }

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> __m512 {
        // SAFETY: `self` proves the instruction set, and the slice has a value for each lane.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from[..16].as_ptr().cast())) }
    }

    #[inline(always)]
    fn store_f16(self, to: &mut [f16], vector: __m512) {
        // SAFETY: `self` proves the instruction set, and the slice has a value for each lane.
        unsafe {
            let rounded = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector);
            _mm256_storeu_si256(to[..16].as_mut_ptr().cast(), rounded);
        }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
    }

    #[inline(always)]
    fn prefetch_far(self, address: usize) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }
}

impl PairSimd for Avx512<true> {
    #[inline(always)]
    fn dot_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set, and any bits are valid in either type.
        unsafe {
            _mm512_dpbf16_ps(c, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
        }
    }

    #[inline(always)]
    fn round_to_pairs(self, first: __m512, second: __m512) -> __m512 {
        // SAFETY: as above. The instruction's last operand fills the low half.
        unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second, first)) }
    }

    #[inline(always)]
    fn round_lanes_to_pairs(self, first: __m512, second: __m512) -> __m512 {
        let order = std::array::from_fn::<u16, 32, _>(|i| (i / 2 + i % 2 * 16) as u16);
        let rounded = bytemuck::cast(self.round_to_pairs(first, second));
        // SAFETY: `self` proves the instruction set.
        bytemuck::cast(unsafe { _mm512_permutexvar_epi16(bytemuck::cast(order), rounded) })
    }

    #[inline(always)]
    fn load_or_zeros(self, from: &[f32]) -> __m512 {
        if from.is_empty() {
            // Its address may be in no page, which costs even a masked load hundreds of cycles.
            return self.splat(0.0);
        }
        let lanes = u16::MAX >> 16_usize.saturating_sub(from.len());
        // SAFETY: `self` proves the instruction set, and only the lanes in the slice are read.
        unsafe { _mm512_maskz_loadu_ps(lanes, from.as_ptr()) }
    }

    #[inline(always)]
    fn widen_pairs(self, pairs: __m512) -> [__m512; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let pairs = _mm512_castps_si512(pairs);
            let high = _mm512_and_si512(pairs, _mm512_set1_epi32(-1 << 16));
            [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs)), _mm512_castsi512_ps(high)]
        }
    }

    /// By table, since `vdpbf16ps` would flush the subnormal numbers that moving bits would leave.
    #[inline(always)]
    fn load_fp8_pairs<T: Fp8>(self, from: &[u8]) -> __m512 {
        const A_OR_B_AND_C: i32 = 0xf8;
        const LOW_BYTES: u64 = 0x5555_5555_5555_5555;
        let [low, high]: [[__m512i; 2]; 2] = bytemuck::cast(T::BF16_BYTES);
        // SAFETY: `self` proves the instruction set, and the slice has a value for each half lane.
        unsafe {
            let codes = _mm512_castsi256_si512(_mm256_loadu_si256(from[..32].as_ptr().cast()));
            let each_twice = bytemuck::cast(std::array::from_fn::<u8, 64, _>(|i| i as u8 / 2));
            let codes = _mm512_permutexvar_epi8(each_twice, codes);
            // A lookup ignores the sign of its index, and keeps the index where its mask is 0.
            let pairs = _mm512_mask2_permutex2var_epi8(low[0], codes, LOW_BYTES, low[1]);
            let pairs = _mm512_mask2_permutex2var_epi8(high[0], pairs, !LOW_BYTES, high[1]);
            let signs = _mm512_set1_epi16(i16::MIN);
            let mut pairs = _mm512_ternarylogic_epi32::<A_OR_B_AND_C>(pairs, codes, signs);
            if T::NEGATIVE_ZERO_IS_NAN {
                let are_nan = _mm512_cmpeq_epi16_mask(pairs, signs);
                pairs = _mm512_mask_mov_epi16(pairs, are_nan, _mm512_set1_epi16(-1));
            }
            _mm512_castsi512_ps(pairs)
        }
    }

    #[inline(always)]
    fn interleave_halves(self, a: __m512, b: __m512) -> [__m512; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let (a, b) = (_mm512_castps_si512(a), _mm512_castps_si512(b));
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            // Lane n takes half n of `a`, and half n of `b`, which is number 32 + n.
            let both = _mm512_or_si512(lanes, _mm512_slli_epi32::<16>(lanes));
            let low = _mm512_add_epi32(both, _mm512_set1_epi32(32 << 16));
            let high = _mm512_add_epi16(low, _mm512_set1_epi16(16));
            [
                _mm512_castsi512_ps(_mm512_permutex2var_epi16(a, low, b)),
                _mm512_castsi512_ps(_mm512_permutex2var_epi16(a, high, b)),
            ]
        }
    }
}
