//! The part of a [`Problem`](super::Problem) whose keys and values are in a cache.
//!
//! The problem's `k` and `v` are then `(pages, page_size, kv_heads, dim)`, in its dtype or fp8, and
//! its `keys` is the number of *slots* that a sequence has. A cache without pages counts as one
//! page for each sequence. The task is the forward pass, with no bias, mask or dropout.

use std::ops::Range;

use super::latent::Latent;
use super::strided::Strided;

/// With a block table, the page size is a multiple of this many slots.
pub(crate) const GRANULE: usize = 16;
/// The most parts that a sequence's keys are cut into.
pub(crate) const MAX_SPLITS: usize = 256;

/// Sequence `s` has the slots from `left_padding[s]` up to its length, and then the appended ones.
/// Indices on the CPU have been checked; those on a GPU may hold anything.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cache<'a> {
    /// i32, `(sequences, entries, 1, 1)`: the pages of each sequence. Without it, `s` has page `s`.
    pub table: Option<Strided<'a>>,
    pub lengths: Lengths<'a>,
    /// i32, `(sequences, 1, 1, 1)`.
    pub left_padding: Option<Strided<'a>>,
    pub append: Option<Append<'a>>,
    /// From 1 to [`MAX_SPLITS`], if the caller chooses.
    pub splits: Option<usize>,
    /// With this, nothing is appended and there are no descales.
    pub latent: Option<Latent>,
    /// i32, `(sequences, keys, 1, 1)`: the slots of each sequence, counted over all pages. One that
    /// is outside the cache is none, on every device. The lengths then count entries of these lists.
    /// The cache is latent, and there is no table, left padding, causal mask, window or ALiBi.
    pub indices: Option<Strided<'a>>,
}

impl Cache<'_> {
    pub fn appended(&self) -> usize {
        self.append.map_or(0, |append| append.k.shape[1])
    }

    /// The slots that a sequence uses, with this call's own tokens last.
    ///
    /// # Safety
    ///
    /// The indices must be in host memory.
    pub unsafe fn used_slots(&self, sequence: usize) -> Range<usize> {
        // SAFETY: the caller's promise, and indices are only read.
        let entry = |x: &Strided, index| unsafe { x.element::<i32>([index, 0, 0, 0]) };
        let length = match &self.lengths {
            Lengths::Same(length) => *length,
            Lengths::Each(lengths) => entry(lengths, sequence) as usize,
            Lengths::Gaps(x) => entry(x, sequence + 1).abs_diff(entry(x, sequence)) as usize,
        };
        let padding = self.left_padding.map_or(0, |padding| entry(&padding, sequence));
        padding as usize..length + self.appended()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Lengths<'a> {
    Same(usize),
    /// i32, `(sequences, 1, 1, 1)`.
    Each(Strided<'a>),
    /// i32, `(sequences + 1, 1, 1, 1)`, whose differences are the lengths.
    Gaps(Strided<'a>),
}

/// Tokens to write into the cache first. The sequences are not packed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Append<'a> {
    /// `(batch, tokens, kv_heads, dim)`, in the problem's dtype.
    pub k: Strided<'a>,
    pub v: Strided<'a>,
    pub rotary: Option<Rotary<'a>>,
}

/// Turns each new key by its slot, and the queries by the slots from the first new one on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rotary<'a> {
    /// `(1, positions, 1, pairs)`, both in the problem's dtype or both in fp32.
    pub cos: Strided<'a>,
    pub sin: Strided<'a>,
    /// Whether a pair is two neighbours, and not one element from each half.
    pub is_interleaved: bool,
    /// Otherwise all queries turn by the first new slot.
    pub queries_advance: bool,
}

impl Rotary<'_> {
    /// The positions that a call needs, from a sequence's length on.
    pub fn reach(&self, queries: usize, appended: usize) -> usize {
        appended.max(if self.queries_advance { queries } else { queries.min(1) })
    }
}
