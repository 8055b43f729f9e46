//! Sequences of different lengths: packed into one, or padded.

use super::Attention;
use super::checker::{Checker, Expected};
use crate::problem::{self, BlockLists, Logits, MAX_SEQUENCE, Side, Strided};
use crate::{DeviceId, Error, Result, TensorView};

#[derive(Clone, Debug, Default)]
pub(super) struct Sequences<'a> {
    queries: SideViews<'a>,
    keys: SideViews<'a>,
}

#[derive(Clone, Debug, Default)]
struct SideViews<'a> {
    starts: Option<TensorView<'a>>,
    used: Option<TensorView<'a>>,
}

/// What the messages call the things of one side.
struct Names {
    starts: &'static str,
    used: &'static str,
    rows: &'static str,
}

const QUERIES: Names = Names { starts: "cu_seqlens_q", used: "used_queries", rows: "queries" };
const KEYS: Names = Names { starts: "cu_seqlens_k", used: "used_keys", rows: "keys" };

impl<'a> Attention<'a> {
    /// Says that the batch of 1 holds several sequences, end to end. Sequence `s` has the queries
    /// from `cu_seqlens_q[s]` up to `cu_seqlens_q[s + 1]`, and its keys likewise. Both tensors are
    /// i32, `(sequences + 1,)`, on the device. Sequences may be empty.
    ///
    /// Masks, biases and dropout count positions from the start of each sequence. Rows outside all
    /// sequences have no effect, and their results are zero.
    ///
    /// On the CPU it is an error if the indices fall, leave their tensor, or make a sequence longer
    /// than the bias or the mask. On a GPU only the kernels read them: they clamp them, so the
    /// results are then unspecified but no other memory is touched.
    pub fn packed(
        mut self,
        cu_seqlens_q: impl Into<TensorView<'a>>,
        cu_seqlens_k: impl Into<TensorView<'a>>,
    ) -> Self {
        self.options.sequences.queries.starts = Some(cu_seqlens_q.into());
        self.options.sequences.keys.starts = Some(cu_seqlens_k.into());
        self
    }

    /// Uses only the first `lengths[s]` queries of sequence `s`, as if it ended there. The rest are
    /// not read, and their results are zero. `lengths` is i32, `(sequences,)`, on the device, and
    /// is checked like the indices of [`packed`](Self::packed).
    pub fn used_queries(mut self, lengths: impl Into<TensorView<'a>>) -> Self {
        self.options.sequences.queries.used = Some(lengths.into());
        self
    }

    /// As [`used_queries`](Self::used_queries), for the keys and values.
    pub fn used_keys(mut self, lengths: impl Into<TensorView<'a>>) -> Self {
        self.options.sequences.keys.used = Some(lengths.into());
        self
    }
}

impl Sequences<'_> {
    pub fn has_used_queries(&self) -> bool {
        self.queries.used.is_some()
    }

    /// How many sequences there are, if they are packed.
    pub fn count_packed(&self, batch: usize) -> Result<Option<usize>> {
        let Some(starts) = &self.queries.starts else { return Ok(None) };
        if batch != 1 {
            let reason = format!("its batch is {batch}, but the sequences are packed");
            return Err(Error::invalid("q", reason, "give it the shape (1, total, heads, dim)"));
        }
        match *starts.shape() {
            [entries @ 1..=MAX_SEQUENCE] => Ok(Some(entries - 1)),
            ref shape => Err(Error::invalid(
                QUERIES.starts,
                format!("its shape is {shape:?}"),
                format!("give it the shape (sequences + 1,), with at most {MAX_SEQUENCE} entries"),
            )),
        }
    }

    pub fn check<'c>(
        &'c self,
        checker: &mut Checker<'c>,
        logits: &Logits,
        lists: Option<&BlockLists>,
        is_cached: bool,
    ) -> Result<problem::Sequences<'c>> {
        let [count, _, queries, keys] = checker.score_shape;
        let longest = |axis: usize, rows: usize| {
            let sizes = [logits.bias, logits.mask].into_iter().flatten().map(|x| x.shape[axis]);
            sizes.filter(|&size| size != 1).fold(rows, usize::min)
        };
        let listed = lists.map_or(queries, |lists| lists.queries().min(queries));
        Ok(problem::Sequences {
            count,
            queries: self.queries.check(checker, &QUERIES, queries, longest(1, listed))?,
            keys: if is_cached {
                Side { starts: None, used: None, longest: MAX_SEQUENCE }
            } else {
                self.keys.check(checker, &KEYS, keys, longest(3, keys))?
            },
        })
    }

    /// In a cache, `cu_seqlens_k` gives lengths rather than places.
    pub fn check_for_cache<'c>(&'c self, checker: &mut Checker<'c>) -> Result<Option<Strided<'c>>> {
        if self.keys.used.is_some() {
            let fix = "pass them to `CacheLayout::lengths`";
            return Err(Error::invalid(KEYS.used, "the keys are in a cache", fix));
        }
        checker.read_if(KEYS.starts, &self.keys.starts, Expected::Starts)
    }
}

impl SideViews<'_> {
    fn check<'c>(
        &'c self,
        checker: &mut Checker<'c>,
        names: &Names,
        rows: usize,
        longest: usize,
    ) -> Result<Side<'c>> {
        let starts = checker.read_if(names.starts, &self.starts, Expected::Starts)?;
        let used = checker.read_if(names.used, &self.used, Expected::Lengths)?;
        let side = Side { starts, used, longest };
        if checker.operands.stream.device().id() == DeviceId::Cpu
            && (starts.is_some() || used.is_some())
        {
            // SAFETY: the checker has just found both tensors on the CPU, with these shapes.
            unsafe { check_indices(&side, names, checker.score_shape[0], rows)? };
        }
        Ok(side)
    }
}

/// # Safety
///
/// The tensors of `side` must be readable host memory, and describe `count` sequences.
unsafe fn check_indices(side: &Side, names: &Names, count: usize, rows: usize) -> Result<()> {
    let within = |name, tensor: &Strided, index: usize, least: usize, most: usize, fix: &str| {
        // SAFETY: the caller's promise, and `element` checks the bounds.
        let value: i32 = unsafe { tensor.element([index, 0, 0, 0]) };
        usize::try_from(value).ok().filter(|value| (least..=most).contains(value)).ok_or_else(
            || {
                let fix = format!("keep it from {least} to {most}: {fix}");
                Error::invalid(name, format!("its entry {index} is {value}"), fix)
            },
        )
    };
    let start = |starts, index, least| {
        within(names.starts, starts, index, least, rows, "entries never fall or leave the tensor")
    };
    let mut begin = side.starts.as_ref().map_or(Ok(0), |starts| start(starts, 0, 0))?;
    for sequence in 0..count {
        let mut length = rows;
        if let Some(starts) = &side.starts {
            let end = start(starts, sequence + 1, begin)?;
            length = end - std::mem::replace(&mut begin, end);
        }
        if let Some(used) = &side.used {
            length = within(names.used, used, sequence, 0, length, "that is all the sequence has")?;
        }
        if length > side.longest {
            let (rows, longest) = (names.rows, side.longest);
            let reason = format!(
                "sequence {sequence} has {length} {rows}, and the bias, mask or block lists {longest}"
            );
            return Err(Error::invalid(names.starts, reason, "size them for the longest sequence"));
        }
    }
    Ok(())
}
