//! The sums of MFMA, after Xie et al. (arXiv 2511.10909) and AMD's emulator, rocjitsu.

use super::fixed_point::{Term, add, normalise, shift_down, top_exponent, two_to};
use super::{Arithmetic, Product, flush, if_non_finite};

/// What an MI300X gives for every NaN. The other chips' bits are not published.
const NAN: u32 = 0xffc0_0000;

/// fp32 on every CDNA chip: one fused multiply-add after another.
pub(crate) struct FusedMultiplyAdd;

impl Arithmetic<1> for FusedMultiplyAdd {
    #[inline(always)]
    fn step([product]: &[Product; 1], sum: f32) -> f32 {
        product.a.mul_add(product.b, sum)
    }

    fn non_finite(products: &[Product; 1], sum: f32) -> Option<f32> {
        if_non_finite(Self::step(products, sum).into(), NAN)
    }
}

/// 16 bits on gfx908: `STEP` products and the sum are added exactly, and rounded once. Here float64
/// stands for exact, which it is unless the terms lie more than about 2^29 apart.
pub(crate) struct Cdna1<const STEP: usize>;

pub(crate) const CDNA1_F16: Cdna1<4> = Cdna1;
pub(crate) const CDNA1_BF16: Cdna1<2> = Cdna1;

impl<const STEP: usize> Arithmetic<STEP> for Cdna1<STEP> {
    #[inline(always)]
    fn step(products: &[Product; STEP], sum: f32) -> f32 {
        let mut dot = 0.0;
        for product in products {
            dot += product.exact();
        }
        (dot + f64::from(sum)) as f32
    }

    fn non_finite(products: &[Product; STEP], sum: f32) -> Option<f32> {
        if_non_finite(Self::step(products, sum).into(), NAN)
    }
}

/// 16 bits on gfx90a: a tree of fp32 additions over four products, with no subnormals anywhere.
pub(crate) struct Cdna2;

impl Arithmetic<4> for Cdna2 {
    #[inline(always)]
    fn read(element: f32, least_normal: f32) -> f32 {
        if element.abs() < least_normal { 0.0 } else { element }
    }

    #[inline(always)]
    fn step(products: &[Product; 4], sum: f32) -> f32 {
        let product = |k: usize| flush(products[k].a * products[k].b);
        let pair = |k: usize| flush(product(k) + product(k + 1));
        flush(sum + flush(pair(0) + pair(2)))
    }

    fn non_finite(products: &[Product; 4], sum: f32) -> Option<f32> {
        if_non_finite(Self::step(products, sum).into(), NAN)
    }
}

/// 16 bits on gfx942: eight products are truncated and added, and then meet the sum in a second
/// adder, which rounds down.
pub(crate) struct Cdna3;

impl Arithmetic<8> for Cdna3 {
    #[inline(always)]
    fn step(products: &[Product; 8], sum: f32) -> f32 {
        let (dot, top) = truncated_dot(products);
        accumulate(dot, top, Term::of_sum(sum))
    }

    fn non_finite(products: &[Product; 8], sum: f32) -> Option<f32> {
        non_finite(products, sum)
    }
}

/// fp8 on gfx942: as [`Cdna3`], but the even and the odd of 16 products are first added apart.
pub(crate) struct Cdna3Fp8;

impl Arithmetic<16> for Cdna3Fp8 {
    #[inline(always)]
    fn step(products: &[Product; 16], sum: f32) -> f32 {
        let mut halves = [[Product::default(); 8]; 2];
        for (k, &product) in products.iter().enumerate() {
            halves[k % 2][k / 2] = product;
        }
        let (even, even_top) = truncated_dot(&halves[0]);
        let (odd, odd_top) = truncated_dot(&halves[1]);
        let top = even_top.max(odd_top);
        let dot = shift_down(even, top - even_top) + shift_down(odd, top - odd_top);
        // So far below the products, a negative sum is dropped instead of being rounded down.
        let is_dropped = Term::of_sum(sum).exponent < top - 25;
        accumulate(dot, top, Term::of_sum(if is_dropped { 0.0 } else { sum }))
    }

    fn non_finite(products: &[Product; 16], sum: f32) -> Option<f32> {
        non_finite(products, sum)
    }
}

/// CDNA 3's first adder gives a total with 24 bits below the largest exponent, and that exponent.
#[inline(always)]
fn truncated_dot(products: &[Product; 8]) -> (i32, i32) {
    let top = top_exponent(products);
    (add(products, top - 24, Term::truncate), top)
}

/// Its second adder keeps 32 bits of that total and 24 of the sum, below the larger exponent.
#[inline(always)]
fn accumulate(dot: i32, dot_exponent: i32, sum: Term) -> f32 {
    let top = dot_exponent.max(sum.exponent);
    let dot = (f64::from(dot) * two_to(dot_exponent - top + 8)).floor();
    let units = dot + f64::from(sum.floor(top - 24)) * two_to(8);
    normalise(units * two_to(top - 32), 31, f64::floor) as f32
}

/// A product beyond fp32's range is infinite, even if another would cancel it.
fn non_finite(products: &[Product], sum: f32) -> Option<f32> {
    let dot: f64 = products.iter().map(|product| f64::from(product.a * product.b)).sum();
    if_non_finite(dot + f64::from(sum), NAN)
}
