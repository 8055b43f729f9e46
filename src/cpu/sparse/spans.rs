//! The order in which a head's spans start: the longest first, so that no thread ends much later
//! than the others.

use std::cmp::Reverse;
use std::ops::Range;

use crate::Result;
use crate::cpu::head::Head;
use crate::cpu::sizes::{BLOCK, cut};
use crate::cpu::tiling::Tiling;
use crate::device::host_memory;

pub struct Spans {
    /// The most rows in one.
    rows: usize,
    /// With block lists, those of all heads, in order.
    listed: Option<Vec<Listed>>,
}

/// The fields are in the order that sorts them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Listed {
    /// The sequence and the key head.
    head: [usize; 2],
    entries: Reverse<usize>,
    first_row: Reverse<usize>,
    /// The first and the end.
    query_heads: [usize; 2],
}

impl Spans {
    pub fn new(tiling @ Tiling { problem, .. }: &Tiling, blocks: usize) -> Result<Self> {
        let rows = blocks * BLOCK;
        let Some(lists) = &problem.block_lists else { return Ok(Self { rows, listed: None }) };
        // The rows of a block must share one list.
        let together = problem.group().min(problem.heads / lists.heads());
        let parts = || {
            (0..tiling.heads).map(|index| tiling.head(index)).flat_map(move |head| {
                cut(head.query_heads(), together).map(move |heads| head.with_query_heads(heads))
            })
        };
        let mut listed = host_memory::room_for(parts().map(|x| x.rows().div_ceil(rows)).sum())?;
        for head in parts() {
            let entries = |row| head.entries(problem, row).map_or(0, |entries| entries.len());
            listed.extend(cut(0..head.rows(), rows).map(|span| Listed {
                head: [head.sequence.index, head.key_head],
                first_row: Reverse(span.start),
                entries: Reverse(span.step_by(BLOCK).map(entries).sum()),
                query_heads: [head.query_heads().start, head.query_heads().end],
            }));
        }
        listed.sort_unstable();
        Ok(Self { rows, listed: Some(listed) })
    }

    /// The rows of each span, with the part of `head` that they count in. Without lists the last
    /// span comes first, since under a causal mask it is the longest.
    pub fn of(&self, head: Head) -> impl ExactSizeIterator<Item = (Head, Range<usize>)> {
        let listed = self.listed.as_ref().map(|all| {
            let own = [head.sequence.index, head.key_head];
            &all[all.partition_point(|x| x.head < own)..all.partition_point(|x| x.head <= own)]
        });
        let count = listed.map_or(head.rows().div_ceil(self.rows), <[_]>::len);
        (0..count).map(move |index| {
            let (part, first) = match listed.map(|listed| &listed[index]) {
                Some(&Listed { first_row: Reverse(first), query_heads: [start, end], .. }) => {
                    (head.with_query_heads(start..end), first)
                }
                None => (head.clone(), (count - 1 - index) * self.rows),
            };
            let end = part.rows().min(first + self.rows);
            (part, first..end)
        })
    }
}
