//! One head's rows and keys, and which of them the band lets meet.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::cache::slots;
use super::lookahead::Region;
use super::matrix::ViewMut;
use super::rows::Selection;
use super::sequences::Sequence;
use crate::problem::philox;
use crate::problem::{Problem, Strided};

/// A key head of one sequence, and query heads that read it. Rows, positions and keys count from
/// the start of the sequence.
#[derive(Clone, Default)]
pub struct Head {
    pub sequence: Sequence,
    query_heads: Range<usize>,
    pub key_head: usize,
    /// The key on which position 0 lies.
    pub diagonal: isize,
    /// The keys that position 0 would see if keys had no ends.
    band: Range<isize>,
}

impl Head {
    pub fn new(problem: &Problem, sequence: usize, query_heads: Range<usize>) -> Self {
        let (sequence, band) = (Sequence::new(problem, sequence), problem.band);
        let diagonal = band.diagonal(sequence.queries.len(), sequence.keys.len());
        Self {
            sequence,
            key_head: query_heads.start / problem.group(),
            query_heads,
            diagonal,
            band: diagonal - band.left as isize..diagonal + band.right as isize + 1,
        }
    }

    /// With all the query heads that read `key_head`.
    pub fn of_group(problem: &Problem, sequence: usize, key_head: usize) -> Self {
        let group = problem.group();
        Self::new(problem, sequence, key_head * group..(key_head + 1) * group)
    }

    /// The same with only some of its query heads.
    pub fn with_query_heads(&self, query_heads: Range<usize>) -> Self {
        Self { query_heads, ..self.clone() }
    }

    pub fn query_heads(&self) -> Range<usize> {
        self.query_heads.clone()
    }

    pub fn rows(&self) -> usize {
        self.sequence.queries.len() * self.query_heads.len()
    }

    pub fn keys(&self) -> usize {
        self.sequence.keys.len()
    }

    /// What a stored 1 stands for, in this head of a tensor with these scales.
    pub fn descale(&self, scales: &Option<Strided>) -> f32 {
        slots::descale(scales, self.sequence.index, self.key_head)
    }

    /// The entries of a row's block list, if the problem has lists. Its query heads must share them.
    pub fn entries(&self, problem: &Problem, row: usize) -> Option<Range<usize>> {
        let lists = problem.block_lists.as_ref()?;
        let head = self.query_heads.start / (problem.heads / lists.heads());
        // SAFETY: see the module `cpu`.
        Some(unsafe { lists.entries(self.sequence.index, head, row / self.query_heads.len()) })
    }

    /// The keys that any of `rows` sees, and a few before them: they start where dropout can.
    pub fn keys_seen(&self, rows: &Range<usize>) -> Range<usize> {
        let keys = self.keys_seen_exactly(rows);
        if keys.is_empty() { 0..0 } else { keys.start / philox::KEYS * philox::KEYS..keys.end }
    }

    pub fn keys_seen_exactly(&self, rows: &Range<usize>) -> Range<usize> {
        let [first, last] = self.outer_positions(rows);
        clip(first + self.band.start..last + self.band.end, self.keys())
    }

    /// No row sees an earlier one.
    pub fn first_key_seen(&self, problem: &Problem) -> usize {
        problem.band.first_key_seen(self.sequence.queries.len(), self.keys())
    }

    /// Whether every row sees all of `keys`, which must exist.
    pub fn all_see(&self, keys: &Range<usize>) -> bool {
        let last = self.sequence.queries.len() as isize - 1;
        last + self.band.start <= keys.start as isize && keys.end as isize <= self.band.end
    }

    /// The rows that see any of `keys`, which must exist.
    pub fn rows_seeing(&self, keys: &Range<usize>) -> Range<usize> {
        let positions =
            keys.start as isize + 1 - self.band.end..keys.end as isize - self.band.start;
        let positions = clip(positions, self.sequence.queries.len());
        positions.start * self.query_heads.len()..positions.end * self.query_heads.len()
    }

    /// Where `rows` are, in tensors with an entry per query.
    pub fn select_rows(&self, rows: &Range<usize>) -> Selection {
        let before = self.sequence.queries.start * self.query_heads.len();
        let rows = before + rows.start..before + rows.end;
        Selection { batch: self.sequence.batch, heads: self.query_heads.clone(), rows }
    }

    /// Where `keys` are, in tensors with an entry per key.
    pub fn select_keys(&self, keys: &Range<usize>) -> Selection {
        let Sequence { batch, keys: Range { start, .. }, .. } = self.sequence;
        let rows = start + keys.start..start + keys.end;
        Selection { batch, heads: self.key_head..self.key_head + 1, rows }
    }

    /// As [`select_keys`](Self::select_keys), with a selection for each page of a cache.
    pub fn select_runs(&self, problem: &Problem, keys: &Range<usize>) -> SmallVec<[Selection; 8]> {
        let whole = self.select_keys(keys);
        if problem.cache.is_none() {
            return smallvec![whole];
        }
        let runs = slots::runs(problem, self.sequence.index, whole.rows);
        runs.map(|(batch, rows)| Selection { batch, heads: whole.heads.clone(), rows }).collect()
    }

    /// Where `rows` are, in tensors with an entry per score.
    pub fn select_scores(&self, rows: &Range<usize>) -> Selection {
        let (batch, heads) = (self.sequence.index, self.query_heads.clone());
        Selection { batch, heads, rows: rows.clone() }
    }

    /// Where these keys and their values are.
    pub fn regions<'p>(
        &self,
        problem: &'p Problem<'p>,
        keys: &Range<usize>,
    ) -> impl Iterator<Item = Region> + use<'p> {
        let runs = self.select_runs(problem, keys);
        runs.into_iter().flat_map(|run| [&problem.k, &problem.v].map(|x| run.region(x))).flatten()
    }

    /// The positions of the first and the last of `rows`.
    fn outer_positions(&self, rows: &Range<usize>) -> [isize; 2] {
        [rows.start, rows.end - 1].map(|row| (row / self.query_heads.len()) as isize)
    }
}

/// A block's rows, and the keys that they see.
#[derive(Default)]
pub struct Reach {
    pub head: Head,
    pub rows: Range<usize>,
    /// As [`Head::keys_seen`].
    pub keys: Range<usize>,
    seen_by_all: Range<usize>,
}

impl Reach {
    pub fn new(head: &Head, rows: Range<usize>) -> Self {
        let [first, last] = head.outer_positions(&rows);
        let seen_by_all = clip(last + head.band.start..first + head.band.end, head.keys());
        Self { head: head.clone(), keys: head.keys_seen(&rows), rows, seen_by_all }
    }

    /// Sets to -inf the scores of padding keys and of those outside the band. `scores` has a row
    /// for each of `keys`, and a column for each of the block's rows.
    pub fn mask(&self, scores: &mut ViewMut, keys: &Range<usize>) {
        let Self { head, rows, seen_by_all, .. } = self;
        let early = keys.start..keys.end.min(seen_by_all.start);
        for key in early.chain(keys.start.max(seen_by_all.end)..keys.end) {
            let scores = scores.row_mut(key - keys.start);
            let seeing = if key < head.keys() { head.rows_seeing(&(key..key + 1)) } else { 0..0 };
            if seeing.start > rows.start {
                scores[..seeing.start.min(rows.end) - rows.start].fill(f32::NEG_INFINITY);
            }
            if seeing.end < rows.end {
                scores[seeing.end.saturating_sub(rows.start)..].fill(f32::NEG_INFINITY);
            }
        }
    }
}

fn clip(range: Range<isize>, len: usize) -> Range<usize> {
    let clip = |index: isize| index.clamp(0, len as isize) as usize;
    clip(range.start)..clip(range.end)
}
