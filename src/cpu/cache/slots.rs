//! Where a sequence's tokens lie in a cache.

use std::ops::Range;

use crate::problem::{Cache, Problem, Strided};

/// The slots that a sequence uses, with this call's own tokens last.
pub fn used(cache: &Cache, sequence: usize) -> Range<usize> {
    // SAFETY: see the module `cpu`.
    unsafe { cache.used_slots(sequence) }
}

/// The page and the rows of each run of `slots`, which the sequence must use. With lists, which must
/// have [no gaps](super::top_k), `slots` are places in the sequence's list.
pub fn runs<'a>(
    problem: &Problem<'a>,
    sequence: usize,
    mut slots: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> + use<'a> {
    let (table, page_size) = (problem.cache.and_then(|cache| cache.table), problem.k.shape[1]);
    let lists = problem.cache.and_then(|cache| cache.indices);
    std::iter::from_fn(move || {
        if let Some(lists) = &lists {
            let slot = entry(lists, sequence, slots.next()?) as usize;
            return Some((slot / page_size, slot % page_size..slot % page_size + 1));
        }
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
    scales.map_or(1.0, |scales| unsafe { scales.element([sequence, 0, key_head, 0]) })
}

fn entry(indices: &Strided, sequence: usize, index: usize) -> i32 {
    // SAFETY: see the module `cpu`; the indices are only read.
    unsafe { indices.element([sequence, index, 0, 0]) }
}
