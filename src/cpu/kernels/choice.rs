//! Which kernels this processor can run, and which of them are the fastest.

use std::sync::LazyLock;

use super::Kernels;
use super::compiled::Compiled;
use super::format::{Floats, Format};
use crate::DType;
use crate::cpu::simd::{self, Simd};

type Detected = LazyLock<Vec<Option<&'static dyn Kernels>>>;

/// Kept apart, so that calls in other dtypes do not ask the system for a matrix unit.
static WITH_MATRIX_UNITS: Detected = LazyLock::new(|| {
    vec![
        #[cfg(target_arch = "x86_64")]
        detect_unit::<simd::amx::Amx>(),
    ]
});

static WITH_VECTORS: Detected = LazyLock::new(|| {
    vec![
        #[cfg(target_arch = "x86_64")]
        detect::<simd::avx512::Avx512<true>, super::format::Pairs>(),
        #[cfg(target_arch = "x86_64")]
        detect::<simd::avx512::Avx512<false>, Floats>(),
        #[cfg(target_arch = "x86_64")]
        detect::<simd::avx2::Avx2, Floats>(),
        #[cfg(target_arch = "aarch64")]
        detect::<simd::neon::Neon, Floats>(),
        detect::<simd::portable::Portable, Floats>(),
        #[cfg(all(test, target_arch = "x86_64"))]
        detect::<simd::model::Avx512Model, super::format::Pairs>(),
        #[cfg(all(test, target_arch = "x86_64"))]
        detect_unit::<simd::model::AmxModel>(),
    ]
});

/// The kernels that this processor can run on inputs of `dtype`, widest first.
pub fn available(dtype: DType) -> impl Iterator<Item = &'static dyn Kernels> {
    let with_units = if dtype == DType::BF16 { &WITH_MATRIX_UNITS[..] } else { &[] };
    with_units.iter().chain(&*WITH_VECTORS).flatten().copied().filter(move |x| x.takes(dtype))
}

pub fn fastest(dtype: DType) -> &'static dyn Kernels {
    let pays = |kernels: &&dyn Kernels| {
        kernels.values_per_word() == 1 || kernels.matrix_unit().is_some() || has_fast_dot_product()
    };
    available(dtype).find(pays).expect("the portable kernels run anywhere")
}

/// What to use in place of `kernels` for a few rows, which cannot fill a matrix unit.
pub fn for_decoding(kernels: &'static dyn Kernels) -> &'static dyn Kernels {
    if kernels.matrix_unit().is_some() { fastest(DType::F32) } else { kernels }
}

/// AMD's processors issue `vdpbf16ps` as often as a multiply-add, for twice the operations. Intel's
/// take four times as long over it, so widening is faster there.
fn has_fast_dot_product() -> bool {
    #[cfg(target_arch = "x86_64")]
    return simd::avx512::is_amd();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn detect<S: Simd, F: Format<S>>() -> Option<&'static dyn Kernels> {
    Some(Box::leak(Box::new(Compiled::<S, F>::new(S::detect()?, None))))
}

#[cfg(target_arch = "x86_64")]
fn detect_unit<U: simd::squares::MatrixUnit>() -> Option<&'static dyn Kernels> {
    let unit = Box::leak(Box::new(U::detect()?));
    Some(Box::leak(Box::new(Compiled::<_, super::format::Pairs>::new(unit.simd(), Some(unit)))))
}
