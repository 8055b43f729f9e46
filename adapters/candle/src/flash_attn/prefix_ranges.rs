//! `mm_prefix_ranges`: runs of tokens, such as an image's, that see each other despite the window.
//!
//! A cache takes no mask. So the rows in a range are computed a second time, with a mask, from a
//! copy of the pages that they see.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::Attention;

/// A paged call. `q` is `(1, total, heads, dim)`.
pub struct Paged<'a> {
    pub qkv: [&'a Tensor; 3],
    pub starts: [&'a Tensor; 2],
    pub table: &'a Tensor,
    pub window: [Option<usize>; 2],
}

/// Positions count from a sequence's first key.
struct Sequence {
    /// The row of `q` that is at the position `queries.start`.
    first_row: usize,
    queries: Range<usize>,
    pages: Vec<i64>,
    ranges: Vec<Range<usize>>,
}

impl Paged<'_> {
    /// Replaces those rows of `out`, the result without ranges. `with_logits` adds the scale and the
    /// softcap to a call.
    pub fn mend(
        &self,
        out: &Tensor,
        ranges: &Tensor,
        with_logits: impl Fn(Attention) -> Attention,
    ) -> Result<()> {
        for sequence in self.sequences(ranges)? {
            for range in &sequence.ranges {
                let rows = range.start.max(sequence.queries.start)..range.end;
                let seen: Vec<_> = rows.clone().map(|x| sequence.seen(x, self.window)).collect();
                let Some(keys) = seen.iter().cloned().reduce(hull) else { continue };

                let flags =
                    seen.iter().flat_map(|x| keys.clone().map(|key| u8::from(x.contains(&key))));
                let mask = Tensor::from_vec(
                    flags.collect(),
                    (1, 1, rows.len(), keys.len()),
                    out.device(),
                )?;
                let [q, k, v] = self.qkv.map(Tensor::detach);
                let first_row = sequence.first_row + (rows.start - sequence.queries.start);
                let (k, v) = (sequence.gather(&k, &keys)?, sequence.gather(&v, &keys)?);
                let attention = Attention::new(&q.narrow(1, first_row, rows.len())?, &k, &v);
                out.slice_set(&with_logits(attention.visible(&mask)).forward()?, 1, first_row)?;
            }
        }
        Ok(())
    }

    /// On a GPU, reading the indices waits for the stream.
    fn sequences(&self, ranges: &Tensor) -> Result<Vec<Sequence>> {
        let on_host = |x: &Tensor| x.to_device(&Device::Cpu)?.to_dtype(DType::I64);
        let [queries, keys] = self.starts.map(|starts| on_host(starts)?.to_vec1::<i64>());
        let (queries, keys, table) = (queries?, keys?, on_host(self.table)?.to_vec2::<i64>()?);
        if ranges.dtype() != DType::I32 || !matches!(*ranges.dims(), [n, _, 2] if n == table.len())
        {
            let reason = format!("it is {:?} with the shape {:?}", ranges.dtype(), ranges.dims());
            let fix = format!("make it I32 with the shape ({}, ranges, 2)", table.len());
            bail!("invalid `mm_prefix_ranges`: {reason}; {fix}");
        }
        let ranges = on_host(ranges)?.to_vec3::<i64>()?;
        let parts = queries.windows(2).zip(keys.windows(2)).zip(table).zip(ranges);
        let sequences = parts.map(|(((queries, keys), pages), ranges)| {
            let length = (keys[1] - keys[0]).max(0);
            let position = |x: i64| x.clamp(0, length) as usize;
            // The last query is at the last key. Those before the first key are in no range.
            let first = position(length - (queries[1] - queries[0]));
            Sequence {
                first_row: (queries[1] - (length - first as i64)).max(0) as usize,
                queries: first..length as usize,
                pages,
                ranges: ranges.iter().map(|pair| position(pair[0])..position(pair[1])).collect(),
            }
        });
        Ok(sequences.collect())
    }
}

impl Sequence {
    /// One run of keys, since the window and each of the query's ranges hold its own position.
    fn seen(&self, query: usize, window: [Option<usize>; 2]) -> Range<usize> {
        let [left, right] = window.map(|keys| keys.unwrap_or(usize::MAX));
        let end = (query + 1).saturating_add(right).min(self.queries.end);
        let own = self.ranges.iter().filter(|range| range.contains(&query));
        own.cloned().fold(query.saturating_sub(left)..end, hull)
    }

    /// As `(1, keys, kv_heads, dim)`.
    fn gather(&self, cache: &Tensor, keys: &Range<usize>) -> Result<Tensor> {
        let (count, size, ..) = cache.dims4()?;
        let page = |entry: usize| match self.pages.get(entry) {
            Some(&page) if (0..count as i64).contains(&page) => cache.narrow(0, page as usize, 1),
            page => bail!(
                "invalid `block_table`: entry {entry} of a sequence is {page:?}; name one of {count} pages"
            ),
        };
        let pages: Vec<_> =
            (keys.start / size..keys.end.div_ceil(size)).map(page).collect::<Result<_>>()?;
        Tensor::cat(&pages, 1)?.narrow(1, keys.start % size, keys.len())
    }
}

fn hull(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}
