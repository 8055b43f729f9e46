//! Fetches the next tile into the cache while the products of this one run.
//!
//! A head's rows are often pages apart, which the hardware's prefetchers do not follow, and a burst
//! of prefetches stalls as loads would. A few lines at a time cost a product almost nothing.

use smallvec::SmallVec;

use super::simd::Simd;

pub const LINE_BYTES: usize = 64;

/// Evenly spaced runs of memory. They are only ever prefetched, so they need not stay valid.
#[derive(Clone, Copy, Default)]
pub struct Region {
    address: usize,
    stride: isize,
    runs: usize,
    lines_per_run: usize,
}

impl Region {
    #[inline(always)]
    pub fn strided(address: usize, stride: isize, runs: usize, bytes_per_run: usize) -> Self {
        let lines_per_run = (address % LINE_BYTES + bytes_per_run).div_ceil(LINE_BYTES);
        Self { address, stride, runs, lines_per_run }
    }

    pub fn contiguous(address: usize, bytes: usize) -> Self {
        const RUN: usize = 8 * LINE_BYTES;
        Self::strided(address, RUN as isize, bytes.div_ceil(RUN), RUN)
    }

    #[inline(always)]
    pub fn prefetch_run<S: Simd>(&self, simd: S) {
        for line in 0..self.lines_per_run {
            simd.prefetch(self.line(line));
        }
    }

    /// The address of a line of the first run.
    #[inline(always)]
    fn line(&self, index: usize) -> usize {
        self.address.wrapping_add(index * LINE_BYTES)
    }
}

/// The regions that are still to be fetched.
#[derive(Default)]
pub struct Lookahead {
    current: Region,
    /// The next one last.
    waiting: SmallVec<[Region; 9]>,
}

impl Lookahead {
    /// Replaces whatever is left.
    pub fn aim_at(&mut self, regions: impl IntoIterator<Item = Region>) {
        self.current = Region::default();
        self.waiting.clear();
        self.waiting.extend(regions);
        self.waiting.reverse();
    }

    /// Fetches one run.
    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        self.advance_with(
            #[inline(always)]
            |address| simd.prefetch(address),
        );
    }

    /// The same into the second-level cache.
    #[inline(always)]
    pub fn advance_far<S: Simd>(&mut self, simd: S) {
        self.advance_with(
            #[inline(always)]
            |address| simd.prefetch_far(address),
        );
    }

    #[inline(always)]
    fn advance_with(&mut self, prefetch: impl Fn(usize)) {
        let region = &mut self.current;
        if region.runs > 0 {
            for line in 0..region.lines_per_run {
                prefetch(region.line(line));
            }
            region.address = region.address.wrapping_add_signed(region.stride);
            region.runs -= 1;
        } else if let Some(next) = self.waiting.pop() {
            self.current = next;
        }
    }
}
