//! Finds the keys that a mask, or a bias of -inf, hides from all of a block's rows.

use std::ops::Range;

use half::{bf16, f16};

use crate::cpu::rows::{Rows, Selection, per_score};
use crate::problem::{Logits, Problem, Strided};
use crate::{DType, Element};

/// Keys are hidden or not in *granules* of so many.
pub const GRANULE: usize = 32;

/// What some rows see of a stretch of keys. Reading each row's stretch in one go lets the processor
/// prefetch it, which a tile's few bytes would not.
#[derive(Default)]
pub struct Survey {
    keys: Range<usize>,
    /// A bit for each granule of which some row sees some key.
    shown: u64,
    /// A bit for each granule of which the mask hides some key from some row.
    masked: u64,
}

impl Survey {
    /// The most keys in one. It is whole tiles of any size.
    pub const KEYS: usize = 48 * GRANULE;

    pub fn is_needed(problem: &Problem) -> bool {
        problem.logits.mask.is_some() || problem.logits.bias.is_some()
    }

    /// `rows` are as in tensors with an entry per score. Unless it `finds_unmasked` keys, all count as
    /// masked, and it can stop sooner.
    ///
    /// # Safety
    ///
    /// The problem's tensors must be valid host memory.
    pub unsafe fn new(
        problem: &Problem,
        rows: &Selection,
        keys: Range<usize>,
        finds_unmasked: bool,
    ) -> Self {
        assert!(keys.len() <= Self::KEYS);
        let Logits { bias, mask, .. } = &problem.logits;
        let all = granules(0..keys.len());
        let scan = |tensor: &Strided| {
            let tensor = per_score(problem, tensor, &keys);
            let selection = rows.distinct_in(&tensor);
            // SAFETY: the caller's promise, and the tensor is only read.
            let rows = &unsafe { Rows::new(&tensor, &selection) };
            // A bias is added whatever it holds, so its granules count as masked from the start.
            match tensor.dtype {
                DType::U8 => scan(rows, if finds_unmasked { 0 } else { all }, |x: u8| x == 0),
                DType::F16 => scan(rows, all, |x: f16| x.to_bits() == f16::NEG_INFINITY.to_bits()),
                DType::BF16 => {
                    scan(rows, all, |x: bf16| x.to_bits() == bf16::NEG_INFINITY.to_bits())
                }
                _ => scan(rows, all, |x: f32| x == f32::NEG_INFINITY),
            }
        };
        let [shown, masked] = mask.as_ref().map_or([all, 0], scan);
        let shown = if shown == 0 { 0 } else { shown & bias.as_ref().map_or(all, |x| scan(x)[0]) };
        Self { keys, shown, masked }
    }

    pub fn covers(&self, keys: &Range<usize>) -> bool {
        self.keys.start <= keys.start && keys.end <= self.keys.end
    }

    /// `keys` without the hidden granules at its ends, unless all are hidden.
    pub fn trim(&self, keys: &Range<usize>) -> Option<Range<usize>> {
        trim(keys, self.keys.start, self.shown & self.granules_of(keys))
    }

    /// Whether the mask hides any of `keys` from any row.
    pub fn is_masked(&self, keys: &Range<usize>) -> bool {
        self.masked & self.granules_of(keys) != 0
    }

    fn granules_of(&self, keys: &Range<usize>) -> u64 {
        granules(keys.start - self.keys.start..keys.end - self.keys.start)
    }
}

/// The part of `keys` from the first granule in `shown` to the last. Its bit 0 starts at `origin`.
pub fn trim(keys: &Range<usize>, origin: usize, shown: u64) -> Option<Range<usize>> {
    let [first, last] = [shown.trailing_zeros(), shown.checked_ilog2()?].map(|bit| bit as usize);
    let keys =
        keys.start.max(origin + first * GRANULE)..keys.end.min(origin + (last + 1) * GRANULE);
    (!keys.is_empty()).then_some(keys)
}

/// A bit for each granule that has any of `keys`.
fn granules(keys: Range<usize>) -> u64 {
    (1 << keys.end.div_ceil(GRANULE)) - (1 << (keys.start / GRANULE))
}

/// The granules in which some element does not hide its key, and those in which some element does.
/// It stops once no row can change either, which a bias without -inf does after one.
fn scan<T: Element>(rows: &Rows, mut masked: u64, hides: impl Fn(T) -> bool) -> [u64; 2] {
    let (all, mut shown) = (granules(0..rows.dim()), 0);
    for row in rows.iter::<T>() {
        row.for_each_chunk::<GRANULE>(|index, values| {
            // Without an early exit, the compiler vectorises this.
            let hidden = values.iter().fold(0, |count, &x| count + u8::from(hides(x)));
            shown |= u64::from(usize::from(hidden) < values.len()) << index;
            masked |= u64::from(hidden > 0) << index;
        });
        if shown & masked == all {
            break;
        }
    }
    [shown, masked]
}
