//! The part of a [`Problem`](super::Problem) whose keys and values are in a cache.
//!
//! The problem's `k` and `v` are then `(pages, page_size, kv_heads, dim)`, in its dtype or fp8, and
//! its `keys` is the number of *slots* that a sequence has. A cache without pages counts as one
//! page for each sequence. The task is the forward pass, with no bias, mask or dropout.

use super::Strided;

/// A table of several pages has pages of whole sheets, of this many slots.
pub(crate) const GRANULE: usize = 16;
/// The most parts that a sequence's keys are cut into.
pub(crate) const MAX_SPLITS: usize = 256;

/// Sequence `s` has the slots from `left_padding[s]` up to its length, and then the appended ones.
/// Indices on the CPU have been checked; those on a GPU may hold anything.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cache {
    /// i32, `(sequences, entries, 1, 1)`: the pages of each sequence. Without it, `s` has page `s`.
    pub table: Option<Strided>,
    pub lengths: Lengths,
    /// i32, `(sequences, 1, 1, 1)`.
    pub left_padding: Option<Strided>,
    pub append: Option<Append>,
    /// From 1 to [`MAX_SPLITS`], if the caller chooses.
    pub splits: Option<usize>,
}

impl Cache {
    pub fn appended(&self) -> usize {
        self.append.map_or(0, |append| append.k.shape[1])
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Lengths {
    Same(usize),
    /// i32, `(sequences, 1, 1, 1)`.
    Each(Strided),
    /// i32, `(sequences + 1, 1, 1, 1)`, whose differences are the lengths.
    Gaps(Strided),
}

/// Tokens to write into the cache first. The sequences are not packed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Append {
    /// `(batch, tokens, kv_heads, dim)`, in the problem's dtype.
    pub k: Strided,
    pub v: Strided,
    pub rotary: Option<Rotary>,
}

/// Turns each new key by its slot, and the queries by the slots from the first new one on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rotary {
    /// `(1, positions, 1, pairs)`, both in the problem's dtype or both in fp32.
    pub cos: Strided,
    pub sin: Strided,
    /// Whether a pair is two neighbours, and not one element from each half.
    pub is_interleaved: bool,
    /// Otherwise all queries turn by the first new slot.
    pub queries_advance: bool,
}

impl Rotary {
    /// The positions that a call needs, from a sequence's length on.
    pub fn reach(&self, queries: usize, appended: usize) -> usize {
        appended.max(if self.queries_advance { queries } else { queries.min(1) })
    }
}
