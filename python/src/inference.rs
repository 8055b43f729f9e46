//! The forward pass over a cache or on fp8. Its arguments are the fields of `Inference` in `_call.py`.

use flash_attn_hip::{Append, Attention, CacheLayout, Forward, Rotary};
use numpy::PyUntypedArray;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::call::{Call, both, field};
use crate::errors::{invalid, without_panic};
use crate::foreign;
use crate::operand::{FLOAT32, FLOATS, INDICES, INPUTS, Operand};
use crate::passes::{required, result};
use crate::queue::Queue;

/// `caches` are the two to append to, or none.
#[pyfunction]
pub fn infer<'py>(
    call: &Bound<'py, PyAny>,
    extras: &Bound<'py, PyAny>,
    caches: &Bound<'py, PyTuple>,
    results: (Bound<'py, PyAny>, Bound<'py, PyAny>),
    queue: Queue<'py>,
) -> PyResult<()> {
    without_panic(|| {
        let mut call = Call::new(call)?;
        let extras = Extras::new(&mut call, extras, caches)?;
        let out = required(&call, "out", FLOATS, &results.0)?;
        let lse = required(&call, "lse", FLOAT32, &results.1)?;
        let forward = Forward::new(result(&out, 4)?).lse(result(&lse, 3)?);
        extras.run(&call, forward, &queue)
    })
}

/// A cache that new tokens may be written into.
fn writable<'py>(
    call: &Call<'py>,
    name: &'static str,
    array: &Bound<'py, PyAny>,
) -> PyResult<Operand<'py>> {
    let cache = required(call, name, INPUTS, array)?;
    // PyTorch's tensors and NumPy's arrays have nothing more to tell.
    let is_pytorchs = array.is_exact_instance_of::<PyCapsule>() || call.q().has_export();
    let is_foreign = !(is_pytorchs || array.is_instance_of::<PyUntypedArray>());
    let reason = if cache.is_read_only {
        "it is read-only, or its library exports a copy"
    } else if is_foreign && foreign::is_immutable(array)? {
        "its library does not let it change"
    } else {
        return Ok(cache);
    };
    let fix = "pass an array that can be written; or put the new tokens into the cache yourself, \
               count them in `cache_seqlens`, and leave out `k` and `v`";
    Err(invalid::<PyValueError>(name, reason, fix))
}

pub struct Extras<'py> {
    /// To append to.
    caches: Option<[Operand<'py>; 2]>,
    lengths: Option<Operand<'py>>,
    batch_indices: Option<Operand<'py>>,
    left_padding: Option<Operand<'py>>,
    block_table: Option<Operand<'py>>,
    rotary: [Option<Operand<'py>>; 2],
    descales: [Option<Operand<'py>>; 3],
    is_cached: bool,
    length: Option<usize>,
    is_interleaved: bool,
    splits: usize,
}

impl<'py> Extras<'py> {
    pub fn new(
        call: &mut Call<'py>,
        extras: &Bound<'py, PyAny>,
        caches: &Bound<'py, PyTuple>,
    ) -> PyResult<Self> {
        let is_cached = field!(extras.is_cached).extract()?;
        let used_keys = if is_cached { call.take_used_keys() } else { None };
        let q = call.q();
        let cache = |name, index| writable(call, name, &caches.get_item(index)?);
        Ok(Self {
            caches: match caches.is_empty() {
                true => None,
                false => Some([cache("k_cache", 0)?, cache("v_cache", 1)?]),
            },
            lengths: field!(extras.cache_seqlens, INDICES, q).or(used_keys),
            batch_indices: field!(extras.cache_batch_idx, INDICES, q),
            left_padding: field!(extras.cache_leftpad, INDICES, q),
            block_table: field!(extras.block_table, INDICES, q),
            rotary: [field!(extras.rotary_cos, FLOATS, q), field!(extras.rotary_sin, FLOATS, q)],
            descales: [
                field!(extras.q_descale, FLOAT32, q),
                field!(extras.k_descale, FLOAT32, q),
                field!(extras.v_descale, FLOAT32, q),
            ],
            is_cached,
            length: field!(extras.length).extract()?,
            is_interleaved: field!(extras.rotary_interleaved).extract()?,
            splits: field!(extras.num_splits).extract()?,
        })
    }

    pub fn run(&self, call: &Call, forward: Forward, queue: &Queue) -> PyResult<()> {
        let (py, attention) = (call.py(), self.add_to(call.attention()?)?);
        let Some(caches) = &self.caches else {
            return queue.run(py, call.device(), &attention, forward);
        };
        // SAFETY: both are writable, and the library refuses one that overlaps another argument.
        let [k_view, v_view] = caches.each_ref().map(|x| unsafe { x.whole().view_mut() });
        queue.run(py, call.device(), &attention, Append::new(k_view?, v_view?, forward))
    }

    fn add_to<'a>(&'a self, mut attention: Attention<'a>) -> PyResult<Attention<'a>> {
        let adders = [Attention::q_descale, Attention::k_descale, Attention::v_descale];
        for (descale, add) in self.descales.iter().zip(adders) {
            if let Some(descale) = descale {
                attention = add(attention, descale.whole().view()?);
            }
        }
        Ok(if self.is_cached { attention.cached(self.layout()?) } else { attention })
    }

    fn layout(&self) -> PyResult<CacheLayout<'_>> {
        let Self { length, is_interleaved, splits, .. } = *self;
        let mut layout =
            length.map_or_else(CacheLayout::new, |length| CacheLayout::new().common_length(length));
        for (indices, add) in [
            (&self.lengths, CacheLayout::lengths as fn(_, _) -> _),
            (&self.batch_indices, CacheLayout::batch_indices),
            (&self.left_padding, CacheLayout::left_padding),
            (&self.block_table, CacheLayout::block_table),
        ] {
            if let Some(indices) = indices {
                layout = add(layout, indices.whole().view()?);
            }
        }
        if let Some([cos, sin]) = both(["rotary_cos", "rotary_sin"], &self.rotary)? {
            let rotary = if is_interleaved { Rotary::interleaved } else { Rotary::halves };
            layout = layout.rotary(rotary(cos.whole().view()?, sin.whole().view()?));
        }
        Ok(if splits > 0 { layout.max_splits(splits) } else { layout })
    }
}
