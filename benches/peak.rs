//! The most floating-point operations a second that AVX-512 gives on all threads at once, which no
//! kernel can exceed. Other processors have nothing to measure here.

fn main() {
    let mut criterion = criterion::Criterion::default().configure_from_args();
    #[cfg(target_arch = "x86_64")]
    avx512::measure(&mut criterion);
    criterion.final_summary();
}

#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::*;
    use std::hint::black_box;

    use criterion::{Criterion, Throughput};

    /// Enough independent sums to hide the latency of two pipes.
    const SUMS: usize = 16;
    const STEPS: usize = 1 << 22;
    const LANES: usize = 16;

    pub fn measure(criterion: &mut Criterion) {
        let mut group = criterion.benchmark_group("peak");
        let mut on_all_threads = |name, operations_per_lane: usize, kernel: fn()| {
            let lanes = rayon::current_num_threads() * STEPS * SUMS * LANES;
            group.throughput(Throughput::Elements((lanes * operations_per_lane) as u64));
            group.bench_function(name, |bencher| bencher.iter(|| rayon::broadcast(|_| kernel())));
        };
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has the instruction set.
            on_all_threads("fp32", 2, || unsafe { multiply_adds() });
        }
        if is_x86_feature_detected!("avx512bf16") {
            // SAFETY: the processor has the instruction set.
            on_all_threads("bf16", 4, || unsafe { dot_products() });
        }
        group.finish();
    }

    #[target_feature(enable = "avx512f")]
    fn multiply_adds() {
        let factor = black_box(_mm512_set1_ps(0.5));
        repeat(|sum| _mm512_fmadd_ps(factor, factor, sum));
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    fn dot_products() {
        let half = black_box(_mm512_set1_ps(0.5));
        let pairs = _mm512_cvtne2ps_pbh(half, half);
        repeat(|sum| _mm512_dpbf16_ps(sum, pairs, pairs));
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn repeat(step: impl Fn(__m512) -> __m512) {
        let mut sums = black_box([_mm512_setzero_ps(); SUMS]);
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = step(*sum);
            }
        }
        black_box(sums);
    }
}
