//! The forward pass over a latent cache. Its arguments are the fields of `Latent` in `_call.py`.

use flash_attn_hip::{Attention, CacheLayout, Forward};
use pyo3::prelude::*;

use crate::call::{field, softmax_scale};
use crate::errors::{missing, without_panic};
use crate::operand::{FLOAT32, FLOATS, INDICES, Kind, Operand};
use crate::passes::{Array, result};
use crate::queue::Queue;
use crate::settings;

const CACHES: Kind = &["float16", "bfloat16", "float32", "float8_e4m3fn", "uint8"];

#[pyfunction]
pub fn latent<'py>(call: &Array<'py>, results: [Array<'py>; 3], queue: Queue<'py>) -> PyResult<()> {
    without_panic(|| {
        let q = &Operand::new("q", FLOATS, &field!(call.q))?;
        let required = |name, kind, array: &Array<'py>| {
            Operand::beside(q, name, kind, array)?.ok_or_else(|| missing(name))
        };
        let cache = required("k_cache", CACHES, &field!(call.k_cache))?;
        let out = required("out", FLOATS, &results[0])?;
        let lse = required("lse", FLOAT32, &results[1])?;
        let state = required("state", FLOAT32, &results[2])?;
        let parts = [
            (field!(call.cache_seqlens, INDICES, q), CacheLayout::lengths as fn(_, _) -> _),
            (field!(call.block_table, INDICES, q), CacheLayout::block_table),
            (field!(call.indices, INDICES, q), CacheLayout::indices),
        ];
        let mut layout = CacheLayout::new();
        for (indices, add) in &parts {
            if let Some(indices) = indices {
                layout = add(layout, indices.whole().view()?);
            }
        }

        let value_dim = field!(call.value_dim).extract()?;
        let attention = Attention::latent(q.whole().view()?, cache.whole().view()?, value_dim);
        let mut attention =
            settings::apply(attention).cached(layout).causal(field!(call.causal).extract()?);
        if let Some(scale) = field!(call.scale).extract()? {
            attention = attention.scale(softmax_scale(scale)?);
        }
        let pass = Forward::new(result(&out, 4)?).lse(result(&lse, 3)?).state(result(&state, 4)?);
        queue.run(call.py(), q.device, &attention, pass)
    })
}
