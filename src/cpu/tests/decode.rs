//! Decoding, which has kernels of its own, and the forward pass on a cache of fp8.

use super::{assert_holds, assert_same_bits, call, calls, placed, run_each};
use crate::DType;
use crate::conformance::{Cache, FLOAT_DTYPES, Kind, Placement, Shape};

#[test]
fn every_count_of_rows_around_the_edges_of_vectors() {
    for (queries, heads, dim) in
        [(1, 1, 128), (2, 1, 72), (1, 3, 57), (1, 4, 256), (3, 3, 80), (40, 1, 40)]
    {
        let shape = Shape::new(queries, 77, dim).heads(2 * heads, 2).causal();
        for dtype in FLOAT_DTYPES {
            let call = call(dtype, shape, |_, x| x.softcap = (heads == 3).then_some(2.0));
            for fp8 in [None, Some(DType::F8E4M3)] {
                let cached =
                    call.clone().through(Cache { fp8, splits: Some(2), ..Cache::default() });
                assert_holds(Kind::Random, &cached.unwrap().with_fp32_results());
            }
        }
    }
}

#[test]
fn neither_threads_nor_strides_change_a_bit() {
    for call in calls(Shape::new(1, 2200, 64).heads(16, 4)) {
        let cache = Cache { splits: Some(2), ..Cache::default() };
        let [dense, scattered] =
            [call.clone(), placed(&call, Placement::Scattered)].map(|x| x.through(cache).unwrap());
        assert_same_bits(&dense, &scattered, 3);
    }
}

#[test]
fn every_placement_keeps_the_contract_without_a_cache() {
    for (queries, heads, kv_heads) in [(1, 8, 8), (4, 6, 2), (1, 24, 24)] {
        for call in calls(Shape::new(queries, 700, 64).heads(heads, kv_heads).causal()) {
            for placement in Placement::ALL {
                assert_holds(Kind::Random, &placed(&call, placement).forward_only());
            }
        }
    }
}

/// The two sets of kernels add in other orders, so fp32 results tell which has run.
#[test]
fn only_few_queries_that_save_no_state_are_decoded() {
    for (queries, keys, is_decoded) in
        [(8, 40, true), (9, 40, false), (32, 256, true), (33, 256, false)]
    {
        let call = call(DType::F32, Shape::new(queries, keys, 64), |_, _| {});
        let [saving, not_saving] = [call.clone(), call.forward_only()].map(|x| run_each(&x));
        for (saving, not_saving) in saving.iter().zip(&not_saving) {
            assert_eq!(saving.out != not_saving.out, is_decoded, "{queries} x {keys}");
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn every_fp8_code_widens_to_its_value_in_pairs() {
    use crate::cpu::simd::{PairSimd, avx512::Avx512, model::Avx512Model};
    use crate::tensor::fp8::Fp8;
    use crate::{F8E4M3, F8E4M3Fnuz, bf16};

    fn check<S: PairSimd, T: Fp8 + bytemuck::Pod + Into<f32>>(simd: S) {
        for codes in Vec::from_iter(0..=u8::MAX).chunks(2 * S::LANES) {
            let pairs = [simd.load_fp8_pairs::<T>(codes)];
            for (&code, got) in codes.iter().zip(bytemuck::cast_slice::<_, bf16>(&pairs)) {
                let (got, exact) = (got.to_f32(), bytemuck::cast::<u8, T>(code).into());
                assert!(got == exact || got.is_nan() && exact.is_nan(), "{code:#x}: {got}");
            }
        }
    }
    fn check_both<S: PairSimd>() {
        S::detect().into_iter().for_each(check::<S, F8E4M3>);
        S::detect().into_iter().for_each(check::<S, F8E4M3Fnuz>);
    }
    check_both::<Avx512Model>();
    check_both::<Avx512<true>>();
}
