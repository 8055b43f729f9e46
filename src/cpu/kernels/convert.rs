//! Moves rows between the caller's tensors and scratch memory.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use half::{bf16, f16};

use crate::cpu::lookahead::Region;
use crate::cpu::matrix::{View, ViewMut};
use crate::cpu::rows::{Row, Rows, Spare};
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::gpu::table::MAX_LATENT_DIM;
use crate::problem::scaled_fp8::{BYTES, GROUP, REST, SCALES, VALUE_DIM};
use crate::tensor::fp8::Fp8;
use crate::{DType, Element, F8E4M3, F8E4M3Fnuz};

/// How far ahead rows are prefetched, in case no product has had the time to.
const ROWS_AHEAD: usize = 8;

#[inline(always)]
pub fn load<S: Simd>(simd: S, from: &Rows, to: ViewMut) {
    match from.dtype() {
        DType::F16 => load_as::<S, f16, false>(simd, from, to),
        DType::BF16 => load_as::<S, bf16, false>(simd, from, to),
        DType::U8 => load_as::<S, u8, false>(simd, from, to),
        DType::F8E4M3 => load_as::<S, F8E4M3, false>(simd, from, to),
        DType::F8E4M3Fnuz => load_as::<S, F8E4M3Fnuz, false>(simd, from, to),
        _ => load_as::<S, f32, false>(simd, from, to),
    }
}

#[inline(always)]
pub fn load_pairs<S: Simd>(simd: S, from: &Rows, to: ViewMut) {
    match from.dtype() {
        DType::F8E4M3 => load_as::<S, F8E4M3, true>(simd, from, to),
        DType::F8E4M3Fnuz => load_as::<S, F8E4M3Fnuz, true>(simd, from, to),
        _ => load_as::<S, bf16, true>(simd, from, to),
    }
}

#[inline(always)]
pub fn store<S: Simd>(simd: S, from: View, factors: &[f32], to: &Rows) {
    match to.dtype() {
        DType::F16 => store_as::<S, f16>(simd, from, factors, to),
        DType::BF16 => store_as::<S, bf16>(simd, from, factors, to),
        DType::F8E4M3 => store_as::<S, F8E4M3>(simd, from, factors, to),
        DType::F8E4M3Fnuz => store_as::<S, F8E4M3Fnuz>(simd, from, factors, to),
        _ => store_as::<S, f32>(simd, from, factors, to),
    }
}

#[inline(always)]
pub fn widen_token<S: Simd>(simd: S, token: &[u8; BYTES], to: &mut [bf16], later: &[u8; BYTES]) {
    Region::strided(later.as_ptr().addr(), 0, 1, BYTES).prefetch_run(simd);
    let (values, rest) = to.split_at_mut(VALUE_DIM);
    let groups = cast_slice::<_, F8E4M3>(&token[..SCALES]).as_chunks::<GROUP>().0;
    let scales = token[SCALES..REST].as_chunks().0;
    for ((to, from), &scale) in values.as_chunks_mut::<GROUP>().0.iter_mut().zip(groups).zip(scales)
    {
        let scale = simd.splat(f32::from_le_bytes(scale));
        for (to, from) in to.chunks_exact_mut(S::LANES).zip(from.chunks_exact(S::LANES)) {
            bf16::store(simd, to, simd.mul(F8E4M3::load(simd, from), scale));
        }
    }
    cast_slice_mut(rest).copy_from_slice(&token[REST..]);
}

#[inline(always)]
fn load_as<S: Simd, T: Widen, const PAIRED: bool>(simd: S, from: &Rows, mut to: ViewMut) {
    let mut spare: Spare<T> = [T::zeroed(); _];
    let mut ahead = from.iter::<T>().skip(ROWS_AHEAD);
    for (index, row) in from.iter::<T>().enumerate() {
        prefetch(simd, ahead.next());
        let (values, words) = (row.read(&mut spare), to.row_mut(index));
        match (PAIRED, T::DTYPE) {
            (false, _) => widen(simd, values, words),
            (true, DType::BF16) => copy(simd, values, words),
            (true, _) => widen_to_pairs(simd, values, words),
        }
    }
    to.block_mut(from.len()..to.rows(), 0..to.columns()).clear();
}

#[inline(always)]
fn store_as<S: Simd, T: Round>(simd: S, from: View, factors: &[f32], to: &Rows) {
    let mut spare: Spare<T> = [T::zeroed(); _];
    let mut ahead = to.iter::<T>().skip(ROWS_AHEAD);
    for (index, mut row) in to.iter::<T>().enumerate() {
        prefetch(simd, ahead.next());
        row.write(
            &mut spare,
            #[inline(always)]
            |row| round(simd, from.row(index), factors[index], row),
        );
    }
}

#[inline(always)]
fn prefetch<S: Simd, T: Element>(simd: S, row: Option<Row<T>>) {
    if let Some(row) = row {
        row.region().prefetch_run(simd);
    }
}

/// Copies the bits of `from`, and zeros after them. Rows are too short to pay for a `memcpy`.
#[inline(always)]
fn copy<S: Simd, T: Element>(simd: S, from: &[T], to: &mut [f32]) {
    let (from, vector_bytes) = (cast_slice::<T, u8>(from), S::LANES * size_of::<f32>());
    let (whole, rest) = to.split_at_mut(from.len() / vector_bytes * S::LANES);
    for (to, from) in whole.chunks_exact_mut(S::LANES).zip(from.chunks_exact(vector_bytes)) {
        simd.store(to, pod_read_unaligned(from));
    }
    if !rest.is_empty() {
        let from = &from[size_of_val(whole)..];
        rest.fill(0.0);
        cast_slice_mut(rest)[..from.len()].copy_from_slice(from);
    }
}

/// Widens `from`, and writes zeros after it.
#[inline(always)]
fn widen<S: Simd, T: Widen>(simd: S, from: &[T], to: &mut [f32]) {
    let (whole, rest) = to.split_at_mut(from.len() / S::LANES * S::LANES);
    for (to, from) in whole.chunks_exact_mut(S::LANES).zip(from.chunks_exact(S::LANES)) {
        simd.store(to, T::load(simd, from));
    }
    for (index, to) in rest.iter_mut().enumerate() {
        *to = from.get(whole.len() + index).map_or(0.0, |&value| value.widen());
    }
}

/// For elements that bf16 holds exactly.
#[inline(always)]
fn widen_to_pairs<S: Simd, T: Widen>(simd: S, from: &[T], to: &mut [f32]) {
    let (mut floats, halves) = ([0.0; MAX_LATENT_DIM], cast_slice_mut::<_, u16>(to));
    widen(simd, from, &mut floats[..halves.len()]);
    halves.iter_mut().zip(&floats).for_each(|(half, float)| *half = (float.to_bits() >> 16) as u16);
}

/// Fills `to` from `from`, which is padded to whole vectors.
#[inline(always)]
fn round<S: Simd, T: Round>(simd: S, from: &[f32], factor: f32, to: &mut [T]) {
    let (whole, rest) = to.split_at_mut(to.len() / S::LANES * S::LANES);
    for (to, from) in whole.chunks_exact_mut(S::LANES).zip(from.chunks_exact(S::LANES)) {
        T::store(simd, to, simd.mul(simd.load(from), simd.splat(factor)));
    }
    if !rest.is_empty() {
        let mut last = [T::zeroed(); MAX_LANES];
        T::store(simd, &mut last, simd.mul(simd.load(&from[whole.len()..]), simd.splat(factor)));
        rest.copy_from_slice(&last[..rest.len()]);
    }
}

/// An element type that can be read.
pub trait Widen: Element {
    fn widen(self) -> f32;

    /// The compiler vectorises this where `widen` is integer arithmetic.
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        let mut lanes = [0.0; MAX_LANES];
        for (lane, value) in lanes.iter_mut().zip(&from[..S::LANES]) {
            *lane = value.widen();
        }
        simd.load(&lanes)
    }
}

impl Widen for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[f32]) -> S::Vector {
        simd.load(from)
    }
}

impl Widen for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[f16]) -> S::Vector {
        simd.load_f16(from)
    }
}

impl Widen for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

/// A mask, as the bias that has its effect.
impl Widen for u8 {
    #[inline(always)]
    fn widen(self) -> f32 {
        if self == 0 { f32::NEG_INFINITY } else { 0.0 }
    }
}

/// An element type that can be written.
trait Round: Element {
    /// Rounds to nearest even.
    fn store<S: Simd>(simd: S, to: &mut [Self], vector: S::Vector);
}

impl Round for f32 {
    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [f32], vector: S::Vector) {
        simd.store(to, vector);
    }
}

impl Round for f16 {
    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [f16], vector: S::Vector) {
        simd.store_f16(to, vector);
    }
}

/// In integer arithmetic, which the compiler vectorises. The instruction that rounds to bf16 would
/// flush subnormal results.
impl Round for bf16 {
    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [bf16], vector: S::Vector) {
        let mut lanes = [0.0; MAX_LANES];
        simd.store(&mut lanes, vector);
        for (value, lane) in to[..S::LANES].iter_mut().zip(lanes) {
            let bits = if lane.is_nan() { f32::NAN } else { lane }.to_bits();
            *value = bf16::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16);
        }
    }
}

macro_rules! fp8 {
    ($($element:ty),*) => {$(
        impl Widen for $element {
            #[inline(always)]
            fn widen(self) -> f32 {
                self.to_f32()
            }

            #[inline(always)]
            fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
                let mut halves = [f16::ZERO; MAX_LANES];
                for (half, value) in halves.iter_mut().zip(&from[..S::LANES]) {
                    *half = value.to_small_f16();
                }
                simd.mul(simd.load_f16(&halves), simd.splat(Self::SMALL_F16_UNIT))
            }
        }

        impl Round for $element {
            #[inline(always)]
            fn store<S: Simd>(simd: S, to: &mut [Self], vector: S::Vector) {
                let mut lanes = [0.0; MAX_LANES];
                simd.store(&mut lanes, vector);
                to[..S::LANES].iter_mut().zip(lanes).for_each(|(x, lane)| *x = Self::from_f32(lane));
            }
        }
    )*};
}
fp8!(F8E4M3, F8E4M3Fnuz);
