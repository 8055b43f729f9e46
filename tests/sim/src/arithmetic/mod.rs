//! How matrix instructions round, as others have measured it on the chips.
//!
//! No matrix unit adds as a CPU does. It takes a few products at a time, lines them up with the
//! running sum in a fixed-point adder, and drops the bits that do not fit. How many products make
//! such a *step*, how wide the adder is and which way the dropped bits go differ between chips.
//! `docs/testing.md` names the measurements.
//!
//! Each chip's step is written for one element of the result. It is inlined and free of branches,
//! so that the compiler runs it on a vector of elements at once.

mod cdna;
mod fixed_point;
mod nvidia;
mod rdna;
#[cfg(test)]
mod tests;

pub(crate) use cdna::{CDNA1_BF16, CDNA1_F16, Cdna2, Cdna3, Cdna3Fp8, FusedMultiplyAdd};
use fixed_point::{Factor, Term};
pub(crate) use nvidia::{AMPERE, HOPPER};
pub(crate) use rdna::{RDNA4, RDNA4_FP8, Rdna3};

/// The way in which a chip adds `STEP` products to an fp32 sum.
pub(crate) trait Arithmetic<const STEP: usize> {
    /// What the instruction takes an element of A, B or C for, given the smallest normal number of
    /// its format.
    #[inline(always)]
    fn read(element: f32, _least_normal: f32) -> f32 {
        element
    }

    /// The sum after one step. It means nothing if [`non_finite`](Self::non_finite) has an answer.
    fn step(products: &[Product; STEP], sum: f32) -> f32;

    /// The result of a step that meets an infinity or a NaN. A NaN's bits matter to kernels that
    /// round to bf16 by adding to them.
    fn non_finite(products: &[Product; STEP], sum: f32) -> Option<f32>;
}

/// An element of A times one of B.
#[derive(Clone, Copy, Default)]
pub(crate) struct Product {
    a: f32,
    b: f32,
    term: Term,
}

impl Product {
    fn exact(&self) -> f64 {
        f64::from(self.a) * f64::from(self.b)
    }
}

/// A·B + C, where all three are stored by columns. A and B were widened from a format whose
/// smallest normal number is `least_normal`.
pub(crate) fn multiply_add<
    A: Arithmetic<STEP>,
    const STEP: usize,
    const ROWS: usize,
    const COLUMNS: usize,
    const DEPTH: usize,
>(
    _: A,
    least_normal: f32,
    a: &[[f32; ROWS]; DEPTH],
    b: &[[f32; DEPTH]; COLUMNS],
    c: &[[f32; ROWS]; COLUMNS],
) -> [[f32; ROWS]; COLUMNS] {
    with_wide_vectors(
        #[inline(always)]
        || {
            let a = Factors::new(a, least_normal, A::read);
            let b = Factors::new(b, least_normal, A::read);
            let mut sums = *c;
            for sum in sums.as_flattened_mut() {
                *sum = A::read(*sum, f32::MIN_POSITIVE);
            }
            for step in 0..DEPTH / STEP {
                for (j, column) in sums.iter_mut().enumerate() {
                    for (i, sum) in column.iter_mut().enumerate() {
                        *sum = A::step(&products(&a, &b, i, j, step), *sum);
                    }
                }
            }
            let operands = [a.values.as_flattened(), b.values.as_flattened(), c.as_flattened()];
            if !stays_finite(largest(operands[0]), largest(operands[1]), largest(operands[2])) {
                mend_non_finite::<A, _, _, _, _>(&a, &b, c, &mut sums);
            }
            sums
        },
    )
}

/// Whether no sum of up to 64 products can meet an infinity or a NaN, given the largest operands.
#[inline(always)]
fn stays_finite(a: f32, b: f32, c: f32) -> bool {
    a * b < 1e35 && c < 1e38
}

/// The largest magnitude, where a NaN is larger than any.
#[inline(always)]
fn largest(elements: &[f32]) -> f32 {
    f32::from_bits(elements.iter().fold(0, |top, element| element.abs().to_bits().max(top)))
}

/// Goes once more over the sums that may not have stayed finite, one at a time.
#[cold]
fn mend_non_finite<
    A: Arithmetic<STEP>,
    const STEP: usize,
    const ROWS: usize,
    const COLUMNS: usize,
    const DEPTH: usize,
>(
    a: &Factors<ROWS, DEPTH>,
    b: &Factors<DEPTH, COLUMNS>,
    c: &[[f32; ROWS]; COLUMNS],
    sums: &mut [[f32; ROWS]; COLUMNS],
) {
    let of_columns = b.values.map(|column| largest(&column));
    for i in 0..ROWS {
        let of_row = largest(&a.values.map(|column| column[i]));
        for j in (0..COLUMNS).filter(|&j| !stays_finite(of_row, of_columns[j], c[j][i].abs())) {
            let first = A::read(c[j][i], f32::MIN_POSITIVE);
            sums[j][i] = (0..DEPTH / STEP).fold(first, |sum, step| {
                let products = products(a, b, i, j, step);
                A::non_finite(&products, sum).unwrap_or_else(|| A::step(&products, sum))
            });
        }
    }
}

/// `total` if it is infinite, and these bits if it is NaN.
fn if_non_finite(total: f64, nan: u32) -> Option<f32> {
    (!total.is_finite()).then(|| if total.is_nan() { f32::from_bits(nan) } else { total as f32 })
}

/// A or B, by columns. Each field of a [`Factor`] has an array of its own, for vectors to load.
struct Factors<const ROWS: usize, const COLUMNS: usize> {
    values: [[f32; ROWS]; COLUMNS],
    significands: [[i32; ROWS]; COLUMNS],
    exponents: [[i32; ROWS]; COLUMNS],
}

impl<const ROWS: usize, const COLUMNS: usize> Factors<ROWS, COLUMNS> {
    #[inline(always)]
    fn new(
        elements: &[[f32; ROWS]; COLUMNS],
        least_normal: f32,
        read: impl Fn(f32, f32) -> f32,
    ) -> Self {
        let (mut values, mut significands, mut exponents) = (*elements, [[0; _]; _], [[0; _]; _]);
        for (index, value) in values.as_flattened_mut().iter_mut().enumerate() {
            *value = read(*value, least_normal);
            let factor = Factor::new(*value, least_normal);
            significands.as_flattened_mut()[index] = factor.significand;
            exponents.as_flattened_mut()[index] = factor.exponent;
        }
        Self { values, significands, exponents }
    }

    #[inline(always)]
    fn get(&self, row: usize, column: usize) -> (f32, Factor) {
        let (significand, exponent) = (self.significands[column][row], self.exponents[column][row]);
        (self.values[column][row], Factor { significand, exponent })
    }
}

/// The products that a step adds to row `i` and column `j` of the result.
#[inline(always)]
fn products<const STEP: usize, const ROWS: usize, const COLUMNS: usize, const DEPTH: usize>(
    a: &Factors<ROWS, DEPTH>,
    b: &Factors<DEPTH, COLUMNS>,
    i: usize,
    j: usize,
    step: usize,
) -> [Product; STEP] {
    let mut products = [Product::default(); STEP];
    for (index, product) in products.iter_mut().enumerate() {
        let k = step * STEP + index;
        let ((a, of_a), (b, of_b)) = (a.get(i, k), b.get(k, j));
        *product = Product { a, b, term: of_a.times(of_b) };
    }
    products
}

/// Runs `work`, which must be inlined, as compiled for vectors that can shift each lane by a count
/// of its own. Those of the first x86-64 CPUs cannot.
#[inline(always)]
fn with_wide_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512dq") && is_x86_feature_detected!("avx512vl") {
        #[target_feature(enable = "avx512dq,avx512vl")]
        fn avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the CPU has those features.
        return unsafe { avx512(work) };
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the CPU has those features.
        return unsafe { avx2(work) };
    }
    work()
}

/// Takes an fp32 subnormal for a zero of its sign.
#[inline(always)]
fn flush(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0f32.copysign(x) } else { x }
}
