//! The sums of WMMA with fp32 results, after the measurements behind AMD's emulator, rocjitsu.
//!
//! The adder keeps 24 bits below the exponent of the largest product or 26 below that of the sum,
//! whichever are fewer, and its total is rounded to nearest even.

use super::fixed_point::{LEAST_EXPONENT, Term, add, shift_down, top_exponent, two_to};
use super::{Arithmetic, Product, flush, if_non_finite};

/// RDNA 3: two products a step. Subnormals count as zero in bf16 and in the sum, but not in fp16.
pub(crate) struct Rdna3;

impl Arithmetic<2> for Rdna3 {
    #[inline(always)]
    fn read(element: f32, _: f32) -> f32 {
        flush(element)
    }

    #[inline(always)]
    fn step(products: &[Product; 2], sum: f32) -> f32 {
        // The adder works on the sum's magnitude. It negates a product of the other sign by
        // inverting its bits, and never adds the 1 that two's complement needs. So such a product
        // counts one unit too much, even if it is zero.
        let (term, top) = (Term::of_sum(sum), top_exponent(products));
        let grid = adder_grid(top, if sum == 0.0 { top } else { term.exponent });
        let mut units = term.magnitude(grid);
        for product in products {
            let opposes = (product.a.to_bits() ^ product.b.to_bits() ^ sum.to_bits()) as i32 >> 31;
            units += product.term.magnitude(grid) ^ opposes;
        }

        // The total is rounded to 24 bits first, and only then held against fp32's range.
        let rounded = (units as f32).to_bits() ^ (sum.to_bits() & (-0f32).to_bits());
        let exponent_field = (rounded >> 23 & 0xff) as i32 + grid;
        if (units == 0) | (exponent_field <= 0) {
            0.0
        } else if exponent_field >= 0xff {
            f32::INFINITY.copysign(f32::from_bits(rounded))
        } else {
            f32::from_bits(rounded.wrapping_add_signed(grid << 23))
        }
    }

    fn non_finite(products: &[Product; 2], sum: f32) -> Option<f32> {
        non_finite(products, sum)
    }
}

/// RDNA 4 adds each half of a step's products apart, and then both halves to the sum. Every term is
/// rounded down on the way, so a long sum drifts toward minus infinity.
pub(crate) struct Rdna4<const STEP: usize>;

pub(crate) const RDNA4: Rdna4<4> = Rdna4;
pub(crate) const RDNA4_FP8: Rdna4<8> = Rdna4;

impl<const STEP: usize> Arithmetic<STEP> for Rdna4<STEP> {
    #[inline(always)]
    fn step(products: &[Product; STEP], sum: f32) -> f32 {
        let term = Term::of_sum(sum);
        let grid = adder_grid(top_exponent(products), term.exponent);
        // A sum that lies wholly below the grid is dropped, unless that grid is subnormal too.
        let is_dropped = (term.magnitude(grid) == 0) & (grid > LEAST_EXPONENT);
        let mut units = if is_dropped { 0 } else { term.floor(grid) };
        for half in [&products[..STEP / 2], &products[STEP / 2..]] {
            let own_grid = top_exponent(half) - 24;
            units += shift_down(add(half, own_grid, Term::floor), grid - own_grid);
        }
        // The addition turns -0 into +0.
        (f64::from(units) * two_to(grid)) as f32 + 0.0
    }

    fn non_finite(products: &[Product; STEP], sum: f32) -> Option<f32> {
        non_finite(products, sum)
    }
}

#[inline(always)]
fn adder_grid(product_exponent: i32, sum_exponent: i32) -> i32 {
    (product_exponent - 24).max(sum_exponent - 26)
}

/// A NaN among the factors goes before one that the products make, and that before the sum's.
fn non_finite(products: &[Product], sum: f32) -> Option<f32> {
    const QUIET: u32 = 0x0040_0000;
    let dot: f64 = products.iter().map(Product::exact).sum();
    let nan = if products.iter().any(|product| product.a.is_nan() || product.b.is_nan()) {
        0xffc0_0a3d
    } else if sum.is_nan() && !dot.is_nan() {
        sum.to_bits() | QUIET
    } else {
        0xffc0_0000
    };
    if_non_finite(dot + f64::from(sum), nan)
}
