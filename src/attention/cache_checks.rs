//! Turns a [`CacheLayout`] into the checked description of a cache.

use std::ops::Range;

use super::cache::{self, CacheLayout};
use super::checker::{Checker, Expected};
use super::latent;
use crate::problem::{
    Append, Band, Cache, GRANULE, Lengths, MAX_SEQUENCE, MAX_SPLITS, Problem, Rotary, Strided,
};
use crate::{DType, DeviceId, Error, Result, TensorView, TensorViewMut, Workload};

/// The keys and values that a problem attends over.
pub(super) struct Keys<'a> {
    pub k: Strided<'a>,
    pub v: Strided<'a>,
    /// In each batch of the tensors, or in each sequence of a cache.
    pub count: usize,
    pub cache: Option<Cache<'a>>,
}

impl CacheLayout<'_> {
    /// `inputs` are the new tokens if there are `caches` to append to, and otherwise the caches.
    pub(super) fn check<'c>(
        &'c self,
        checker: &mut Checker<'c>,
        inputs: [&'c TensorView; 2],
        caches: Option<&'c [TensorViewMut; 2]>,
        cu_seqlens_k: Option<Strided<'c>>,
        band: Band,
    ) -> Result<Keys<'c>> {
        if self.block_table.is_some() && caches.is_some_and(|[k, v]| share_a_pool(&k.0, &v.0)) {
            checker.operands.may_overlap = Some(["k_cache", "v_cache"]);
        }
        let ([k, v], latent) = match checker.is_latent {
            true => latent::check_cache(checker, inputs[0]).map(|(x, latent)| (x, Some(latent)))?,
            false => (check_caches(checker, inputs, caches)?, None),
        };
        let indices = checker.read_if("indices", &self.indices, Expected::Lists)?;
        let table = if indices.is_some() { None } else { self.check_table(checker, &k)? };
        let room = table.map_or(1, |table| table.shape[1]).saturating_mul(k.shape[1]);
        let capacity = match indices {
            Some(lists) => lists.shape[1],
            None if k.shape[0] == 0 => 0,
            None => room.min(MAX_SEQUENCE),
        };

        let lengths = match (&self.lengths, cu_seqlens_k) {
            (Some(cache::Lengths::Same(length)), _) => Lengths::Same(*length),
            (Some(cache::Lengths::Each(lengths)), _) => {
                Lengths::Each(checker.read("lengths", lengths, Expected::Lengths)?)
            }
            (None, Some(starts)) => Lengths::Gaps(starts),
            (None, None) if caches.is_none() => Lengths::Same(capacity),
            (None, None) => {
                let fix = "say how many slots each sequence has filled";
                return Err(Error::invalid("lengths", "there are none to append after", fix));
            }
        };
        if let Some(splits) = self.splits.filter(|splits| !(1..=MAX_SPLITS).contains(splits)) {
            let fix = format!("use 1 to {MAX_SPLITS}, or leave it out");
            return Err(Error::invalid("max_splits", format!("it is {splits}"), fix));
        }
        let cache = Cache {
            table,
            lengths,
            left_padding: checker.read_if("left_padding", &self.left_padding, Expected::Lengths)?,
            append: self.check_append(checker, caches.map(|_| inputs), band)?,
            splits: self.splits,
            latent,
            indices,
        };
        Ok(Keys { k, v, count: capacity, cache: Some(cache) })
    }

    fn check_table<'c>(
        &'c self,
        checker: &mut Checker<'c>,
        k: &Strided,
    ) -> Result<Option<Strided<'c>>> {
        let ([pages, page_size, ..], sequences) = (k.shape, checker.score_shape[0]);
        match (&self.block_table, &self.batch_indices) {
            (Some(_), Some(_)) => {
                let fix = "put each sequence's own row in the table instead";
                Err(Error::invalid("batch_indices", "there is also a block table", fix))
            }
            (Some(_), None) if page_size == 0 || !page_size.is_multiple_of(GRANULE) => {
                let fix = format!("make the page size a multiple of {GRANULE}");
                Err(Error::invalid("k_cache", format!("its pages have {page_size} slots"), fix))
            }
            (Some(table), None) => checker.read("block_table", table, Expected::Table).map(Some),
            (None, Some(indices)) => {
                checker.read("batch_indices", indices, Expected::Lengths).map(Some)
            }
            (None, None) if pages < sequences => {
                let reason = format!("its batch is {pages}, for {sequences} sequences");
                Err(Error::invalid("k_cache", reason, "give each an entry, or pass a block table"))
            }
            (None, None) => Ok(None),
        }
    }

    fn check_append<'c>(
        &'c self,
        checker: &mut Checker<'c>,
        tokens: Option<[&'c TensorView; 2]>,
        band: Band,
    ) -> Result<Option<Append<'c>>> {
        let Some([k, v]) = tokens else {
            let fix = "append new keys and values, or rotate q yourself";
            let refuse = |_| Err(Error::invalid("rotary_cos", "nothing is appended", fix));
            return self.rotary.as_ref().map_or(Ok(None), refuse);
        };
        if checker.is_packed {
            let fix = "append a batch of equally many tokens, and attend packed in another call";
            return Err(Error::invalid("cu_seqlens_q", "packed tokens cannot be appended", fix));
        }
        let queries_advance = band.left.min(band.right) < Band::UNLIMITED;
        let rotary = self.rotary.as_ref().map(|rotary| rotary.check(checker, queries_advance));
        Ok(Some(Append {
            k: checker.read("k", k, Expected::ExactlyLikeK)?,
            v: checker.read("v", v, Expected::ExactlyLikeV)?,
            rotary: rotary.transpose()?,
        }))
    }

    /// Checks what the host can see of the indices: all on the CPU, and else a common length.
    pub(super) fn check_indices(
        &self,
        device: DeviceId,
        problem: &Problem,
        cache: &Cache,
    ) -> Result<()> {
        if device != DeviceId::Cpu {
            let Lengths::Same(length) = cache.lengths else { return Ok(()) };
            return check_length(problem, cache, "the length is", length as i128).map(drop);
        }
        // SAFETY: the checker has found the indices on the CPU, and `element` checks their bounds.
        let entry = |x: &Strided, sequence, n| unsafe { x.element::<i32>([sequence, n, 0, 0]) };
        for s in 0..problem.sequences.count {
            let length = match &cache.lengths {
                Lengths::Same(length) => *length as i128,
                Lengths::Each(lengths) => entry(lengths, s, 0).into(),
                Lengths::Gaps(x) => i128::from(entry(x, s + 1, 0)) - i128::from(entry(x, s, 0)),
            };
            let length =
                check_length(problem, cache, format_args!("sequence {s} has the length"), length)?;
            let padding = cache.left_padding.map_or(0, |padding| entry(&padding, s, 0));
            if !usize::try_from(padding).is_ok_and(|first| first <= length) {
                let fix = format!("keep it from 0 to the sequence's length of {length}");
                return Err(Error::invalid(
                    "left_padding",
                    format!("its entry {s} is {padding}"),
                    fix,
                ));
            }
            // SAFETY: the checker has found the indices on the CPU.
            let slots = unsafe { touched_slots(problem, cache, s) };
            let [pages, page_size, ..] = problem.k.shape;
            let Some(table) = cache.table.filter(|_| !slots.is_empty()) else { continue };
            for index in slots.start / page_size..slots.end.div_ceil(page_size) {
                let page = entry(&table, s, index);
                if !usize::try_from(page).is_ok_and(|page| page < pages) {
                    let (name, place) = match self.block_table {
                        Some(_) => ("block_table", format!("[{s}, {index}]")),
                        None => ("batch_indices", s.to_string()),
                    };
                    let fix = format!("keep it from 0 to {}, within the cache", pages - 1);
                    return Err(Error::invalid(name, format!("its entry {place} is {page}"), fix));
                }
            }
        }
        Ok(())
    }
}

/// The slots of a sequence that a call may read or write. Those before the first that a query sees
/// are not among them, so their pages may have been freed.
///
/// # Safety
///
/// The indices must be in host memory.
unsafe fn touched_slots(problem: &Problem, cache: &Cache, sequence: usize) -> Range<usize> {
    // SAFETY: the caller's promise is the same.
    let (queries, slots) = unsafe {
        (problem.sequences.queries.used_rows(sequence, problem.queries), cache.used_slots(sequence))
    };
    let first_seen = slots.start + problem.band.first_key_seen(queries.len(), slots.len());
    first_seen.min(slots.end - cache.appended())..slots.end
}

/// Whether both caches are views of one pool of pages, and start a whole number of pages apart.
///
/// The block table then keeps keys and values apart. If it fails to, they meet only within one
/// head, as two sequences do that append to the same slot.
fn share_a_pool(k: &TensorView, v: &TensorView) -> bool {
    let ([_, inner_shape @ ..], [page_stride, inner_strides @ ..]) = (k.shape(), k.strides())
    else {
        return false;
    };
    let extents = inner_shape.iter().zip(inner_strides);
    let page_span = extents.map(|(size, stride)| size.saturating_sub(1) * stride.unsigned_abs());
    let page_stride = page_stride.unsigned_abs();
    let distance = k.data.addr().abs_diff(v.data.addr());
    (k.dtype, k.shape(), k.strides()) == (v.dtype, v.shape(), v.strides())
        && !k.shape().contains(&0)
        && page_span.sum::<usize>() < page_stride
        && distance > 0
        && distance.is_multiple_of(page_stride.saturating_mul(k.dtype.size()))
}

fn check_caches<'c>(
    checker: &mut Checker<'c>,
    inputs: [&'c TensorView; 2],
    caches: Option<&'c [TensorViewMut; 2]>,
) -> Result<[Strided<'c>; 2]> {
    let [k, v] = caches.map_or(inputs, |[k, v]| [&k.0, &v.0]);
    let ([.., kv_heads, head_dim], [.., value_dim]) = (checker.key_shape, checker.out_shape);
    let workload = Workload::new(checker.dtype, head_dim).value_dim(value_dim);
    checker.operands.stream.device().supports(workload.cached(k.dtype))?;
    let [pages, page_size] = [0, 1].map(|axis| k.shape().get(axis).copied().unwrap_or(0));
    let [like_k, like_v] = [head_dim, value_dim]
        .map(|dim| Expected::Cache([pages, page_size, kv_heads, dim], k.dtype));
    Ok(match caches {
        Some([k, v]) => {
            [checker.write("k_cache", k, like_k)?, checker.write("v_cache", v, like_v)?]
        }
        None => [checker.read("k_cache", k, like_k)?, checker.read("v_cache", v, like_v)?],
    })
}

fn check_length(
    problem: &Problem,
    cache: &Cache,
    subject: impl std::fmt::Display,
    length: i128,
) -> Result<usize> {
    let (appended, capacity) = (cache.appended(), problem.keys);
    if length < 0 || length + appended as i128 > capacity as i128 {
        let name = match cache.lengths {
            Lengths::Same(_) => "common_length",
            Lengths::Each(_) => "lengths",
            Lengths::Gaps(_) => "cu_seqlens_k",
        };
        let more = if appended > 0 {
            format!(", and {appended} more are appended")
        } else {
            String::new()
        };
        let fix = match cache.indices {
            Some(_) => format!("stay within the {capacity} entries of each list"),
            None => format!("stay within the cache's {capacity} slots for each sequence"),
        };
        return Err(Error::invalid(name, format!("{subject} {length}{more}"), fix));
    }
    let length = length as usize;
    if let Some(rotary) = cache.append.and_then(|append| append.rotary) {
        let (needed, positions) =
            (length + rotary.reach(problem.queries, appended), rotary.cos.shape[1]);
        if needed > positions {
            let reason = format!("it has {positions} positions, and {subject} {length}");
            return Err(Error::invalid("rotary_cos", reason, format!("give it {needed} or more")));
        }
    }
    Ok(length)
}

impl cache::Rotary<'_> {
    fn check<'c>(&'c self, checker: &mut Checker<'c>, queries_advance: bool) -> Result<Rotary<'c>> {
        let (cos, head_dim) = (&self.cos, checker.query_shape[3]);
        let (positions, pairs) = match *cos.shape() {
            [positions, pairs] if (1..=head_dim / 2).contains(&pairs) => (positions, pairs),
            ref shape => {
                let fix = format!(
                    "give it the shape (positions, pairs), with 1 to {} pairs",
                    head_dim / 2
                );
                return Err(Error::invalid("rotary_cos", format!("its shape is {shape:?}"), fix));
            }
        };
        let dtype = if cos.dtype == DType::F32 { DType::F32 } else { checker.dtype };
        let expected = Expected::Angles([positions, pairs], dtype);
        Ok(Rotary {
            cos: checker.read("rotary_cos", cos, expected)?,
            sin: checker.read("rotary_sin", &self.sin, expected)?,
            is_interleaved: self.is_interleaved,
            queries_advance,
        })
    }
}
