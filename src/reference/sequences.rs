//! Which rows of the tensors belong to which sequence.

use std::ops::Range;

use super::{Reference, expect_shape};
use crate::device::host_memory;
use crate::{Error, Result};

/// The rows that each sequence uses.
#[derive(Clone, Debug)]
pub(super) struct Sequences {
    pub queries: Vec<Range<usize>>,
    pub keys: Vec<Range<usize>>,
    pub are_packed: bool,
    are_shortened: bool,
}

impl Sequences {
    pub fn whole(batch: usize, queries: usize, keys: usize) -> Result<Self> {
        let all = |rows| {
            let mut ranges = host_memory::room_for(batch)?;
            ranges.resize(batch, 0..rows);
            Ok(ranges)
        };
        let (queries, keys) = (all(queries)?, all(keys)?);
        Ok(Self { queries, keys, are_packed: false, are_shortened: false })
    }

    pub fn count(&self) -> usize {
        self.queries.len()
    }

    /// The most queries, and the most keys, of any sequence.
    pub fn longest(&self) -> [usize; 2] {
        [&self.queries, &self.keys].map(|side| side.iter().map(Range::len).max().unwrap_or(0))
    }
}

impl Reference<'_> {
    /// Splits the batch of 1 into sequences, at these rows.
    pub fn packed(mut self, cu_seqlens_q: &[i32], cu_seqlens_k: &[i32]) -> Result<Self> {
        if self.sequences.are_shortened {
            let fix = "call `packed` before `used_queries` and `used_keys`";
            return Err(Error::invalid("cu_seqlens_q", "it follows the used lengths", fix));
        }
        let (_, queries, heads, dim) = self.q.dim();
        expect_shape("q", self.q.shape(), &[1, queries, heads, dim])?;
        expect_shape("cu_seqlens_k", &[cu_seqlens_k.len()], &[cu_seqlens_q.len()])?;
        self.sequences = Sequences {
            queries: split("cu_seqlens_q", cu_seqlens_q, queries)?,
            keys: split("cu_seqlens_k", cu_seqlens_k, self.k.dim().1)?,
            are_packed: true,
            are_shortened: false,
        };
        self.checked()
    }

    /// Ends each sequence after this many queries.
    pub fn used_queries(mut self, lengths: &[i32]) -> Result<Self> {
        shorten("used_queries", &mut self.sequences.queries, lengths)?;
        self.sequences.are_shortened = true;
        Ok(self)
    }

    /// Ends each sequence after this many keys.
    pub fn used_keys(mut self, lengths: &[i32]) -> Result<Self> {
        shorten("used_keys", &mut self.sequences.keys, lengths)?;
        self.sequences.are_shortened = true;
        Ok(self)
    }
}

fn split(name: &'static str, starts: &[i32], rows: usize) -> Result<Vec<Range<usize>>> {
    let mut ranges = Vec::new();
    for (index, pair) in starts.windows(2).enumerate() {
        let start = entry(name, index, pair[0], 0, rows)?;
        ranges.push(start..entry(name, index + 1, pair[1], start, rows)?);
    }
    Ok(ranges)
}

fn shorten(name: &'static str, ranges: &mut [Range<usize>], lengths: &[i32]) -> Result<()> {
    expect_shape(name, &[lengths.len()], &[ranges.len()])?;
    for (index, (range, &length)) in ranges.iter_mut().zip(lengths).enumerate() {
        range.end = range.start + entry(name, index, length, 0, range.len())?;
    }
    Ok(())
}

fn entry(name: &'static str, index: usize, value: i32, least: usize, most: usize) -> Result<usize> {
    usize::try_from(value).ok().filter(|value| (least..=most).contains(value)).ok_or_else(|| {
        let reason = format!("its entry {index} is {value}");
        Error::invalid(name, reason, format!("keep it from {least} to {most}"))
    })
}
