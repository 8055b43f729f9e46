//! Where the decode kernels find a tile's keys or values, and what they prefetch meanwhile.

use crate::DType;
use crate::cpu::lookahead::LINE_BYTES;
use crate::cpu::simd::Simd;

/// The keys in a tile, and in a step of it.
pub const DECODE_TILE: usize = 64;
pub const STEP_KEYS: usize = 8;

/// The address of each row in a step.
pub type Step = [*const u8; STEP_KEYS];

/// Neighbouring heads, in bytes from the address of a row.
#[derive(Clone, Copy)]
pub struct Heads {
    pub count: usize,
    pub offset: isize,
    pub stride: isize,
}

impl Heads {
    /// The rows of a step in one of them.
    #[inline(always)]
    pub(super) fn rows<T>(self, step: &Step, head: usize) -> [*const T; STEP_KEYS] {
        let mut rows = [std::ptr::null(); STEP_KEYS];
        for (row, address) in rows.iter_mut().zip(step) {
            *row = address.wrapping_offset(self.offset + head as isize * self.stride).cast();
        }
        rows
    }
}

/// What to prefetch: one step for each that is multiplied.
pub struct Ahead<'a> {
    /// The rest of a tile, and then the next.
    pub steps: [&'a [Step]; 2],
    /// Of the first head.
    pub offset: isize,
    /// Whether each [share](Self::share) is one run of memory.
    pub has_runs: bool,
}

impl Ahead<'_> {
    #[inline(always)]
    pub(super) fn step(&self, index: usize) -> Option<&Step> {
        let [rest, next] = self.steps;
        rest.get(index).or_else(|| next.get(index - rest.len()))
    }

    /// Part number `share` of a step, of as many parts as there are heads. If it is not one run of
    /// memory, this prefetches it at once instead.
    ///
    /// A core reads memory fastest in sequence. So the parts go token by token, although the
    /// products go head by head.
    #[inline(always)]
    pub(super) fn share(
        &self,
        simd: impl Simd,
        step: &Step,
        share: usize,
        heads: Heads,
        row_bytes: usize,
    ) -> Run {
        let address = |row: usize, head: usize| {
            step[row].addr().wrapping_add_signed(self.offset + head as isize * heads.stride)
        };
        let (first, count) = ((share * STEP_KEYS) as u32, heads.count as u32);
        let (mut row, mut head) = ((first / count) as usize, (first % count) as usize);
        let run = Run(address(row, head));
        if !self.has_runs {
            for _ in 0..STEP_KEYS {
                Run(address(row, head)).advance(simd, row_bytes);
                (row, head) = if head + 1 == heads.count { (row + 1, 0) } else { (row, head + 1) };
            }
        }
        run
    }
}

/// Memory that a product prefetches at the pace at which it reads. A long burst of prefetches would
/// stall the core, and then leave the memory idle during the arithmetic.
#[derive(Clone, Copy)]
pub(super) struct Run(pub usize);

impl Run {
    #[inline(always)]
    pub fn advance(&mut self, simd: impl Simd, bytes: usize) {
        for line in 0..bytes.div_ceil(LINE_BYTES) {
            simd.prefetch_far(self.0.wrapping_add(line * LINE_BYTES));
        }
        self.0 = self.0.wrapping_add(bytes);
    }
}

/// A tile's keys or values in some heads, in their own dtype.
pub struct CachedRows<'a> {
    pub(super) dtype: DType,
    pub(super) steps: &'a [Step],
    pub(super) ahead: Ahead<'a>,
    pub(super) width: usize,
    pub(super) heads: Heads,
}

impl<'a> CachedRows<'a> {
    /// # Safety
    ///
    /// Each row of `steps`, in each of `heads`, must be `width` aligned elements of `dtype`, which
    /// stay readable while this lives.
    pub unsafe fn new(
        dtype: DType,
        steps: &'a [Step],
        ahead: Ahead<'a>,
        width: usize,
        heads: Heads,
    ) -> Self {
        assert!(steps.len() * STEP_KEYS <= DECODE_TILE);
        Self { dtype, steps, ahead, width, heads }
    }
}
