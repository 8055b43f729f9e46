//! Where a sequence's tokens lie in a cache.

use std::ops::Range;

use crate::cpu::head::Head;
use crate::cpu::rows::element;
use crate::problem::{Cache, Lengths, Problem, Strided};

/// The slots that a sequence uses, with this call's own tokens last.
pub fn used(cache: &Cache, sequence: usize) -> Range<usize> {
    let length = match &cache.lengths {
        Lengths::Same(length) => *length,
        Lengths::Each(lengths) => entry(lengths, sequence, 0) as usize,
        Lengths::Gaps(x) => entry(x, sequence + 1, 0).abs_diff(entry(x, sequence, 0)) as usize,
    };
    let padding = cache.left_padding.map_or(0, |padding| entry(&padding, sequence, 0));
    padding as usize..length + cache.appended()
}

/// Those of them that a call may read or write: none before the first that a query sees.
pub fn touched(problem: &Problem, cache: &Cache, sequence: usize) -> Range<usize> {
    let head = Head::new(problem, sequence, 0..1);
    let Range { start, end } = head.sequence.keys;
    (start + head.first_key_seen()).min(end - cache.appended())..end
}

/// The page and the rows of each run of `slots`, which the sequence must use.
pub fn runs(
    problem: &Problem,
    sequence: usize,
    mut slots: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
    let (table, page_size) = (problem.cache.and_then(|cache| cache.table), problem.k.shape[1]);
    std::iter::from_fn(move || {
        let first = slots.clone().next()?;
        let (index, row) = (first / page_size, first % page_size);
        let rows = row..page_size.min(row + slots.len());
        slots.start += rows.len();
        Some((table.map_or(sequence, |table| entry(&table, sequence, index) as usize), rows))
    })
}

/// What a stored 1 stands for.
pub fn descale(scales: &Option<Strided>, sequence: usize, key_head: usize) -> f32 {
    // SAFETY: see the module `cpu`; the scales are only read.
    scales.map_or(1.0, |scales| unsafe { element(&scales, [sequence, 0, key_head, 0]) })
}

fn entry(indices: &Strided, sequence: usize, index: usize) -> i32 {
    // SAFETY: see the module `cpu`; the indices are only read.
    unsafe { element(indices, [sequence, index, 0, 0]) }
}
