//! The arguments that both passes share. They are the fields of `Call` in `_call.py`.

use flash_attn_hip::{Alignment, Attention, BlockLists, DeviceId, Dropout, TensorView};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::errors::{invalid, missing};
use crate::operand::{BITS, BYTES, Export, FLOAT32, FLOATS, INDICES, INPUTS, Operand, Part, SEED};
use crate::settings;

/// The field of this name in a `Call` or an `Inference`. With a kind of array, it is read as one of
/// those that must be on the device of `q`.
macro_rules! field {
    ($object:ident.$name:ident) => {
        $object.getattr(pyo3::intern!($object.py(), stringify!($name)))?
    };
    ($object:ident.$name:ident, $kind:expr, $q:expr) => {
        Operand::beside($q, stringify!($name), $kind, &field!($object.$name))?
    };
}
pub(crate) use field;

/// `q`, `k` and `v`, or their gradients: apart, as `q` and `kv`, or as `qkv`.
pub struct Inputs<'py>(Operand<'py>, [Option<Operand<'py>>; 2]);

impl<'py> Inputs<'py> {
    pub fn new([q, k, v]: [Bound<'py, PyAny>; 3], export: Export<'py>) -> PyResult<Self> {
        let q = Operand::exported(if k.is_none() { "qkv" } else { "q" }, INPUTS, &q, export)?;
        let k = Operand::beside(&q, if v.is_none() { "kv" } else { "k" }, INPUTS, &k)?;
        let v = Operand::beside(&q, "v", INPUTS, &v)?;
        Ok(Self(q, [k, v]))
    }

    /// The three apart, each with a batch axis.
    pub fn parts(&self) -> PyResult<[Part<'_>; 3]> {
        let parts = match self {
            Self(qkv, [None, _]) => qkv.whole().unstack()?,
            Self(q, [Some(kv), None]) => kv.whole().unstack().map(|[k, v]| [q.whole(), k, v])?,
            Self(q, [Some(k), Some(v)]) => [q, k, v].map(Operand::whole),
        };
        Ok(parts.map(|part| part.raised_to(4)))
    }
}

pub enum Seed<'py> {
    Value(u64),
    Array(Operand<'py>),
}

impl<'py> Seed<'py> {
    pub fn new(beside: &Operand<'py>, seed: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        if seed.is_instance_of::<PyInt>() {
            return seed.extract().map(Self::Value).map(Some);
        }
        Ok(Operand::beside(beside, "seed", SEED, seed)?.map(Self::Array))
    }

    pub fn dropout(&self, probability: f64) -> PyResult<Dropout<'_>> {
        // Before rounding, which would turn -1e-50 into 0, and 1 + 1e-9 into 1.
        if !(0.0..=1.0).contains(&probability) {
            let reason = format!("its probability is {probability:?}");
            return Err(invalid::<PyValueError>("dropout_p", reason, "use one from 0 to 1"));
        }
        let probability = probability as f32;
        Ok(match self {
            Self::Value(seed) => Dropout::new(probability, *seed),
            Self::Array(seed) => Dropout::with_seed_in(probability, seed.whole().view()?),
        })
    }
}

struct Lists<'py> {
    block_size: usize,
    offsets: Operand<'py>,
    indices: Operand<'py>,
    partial: [Option<Operand<'py>>; 2],
}

impl<'py> Lists<'py> {
    fn new(call: &Bound<'py, PyAny>, q: &Operand<'py>) -> PyResult<Option<Box<Self>>> {
        let Some(offsets) = field!(call.block_offsets, INDICES, q) else { return Ok(None) };
        Ok(Some(Box::new(Self {
            block_size: field!(call.block_size).extract()?,
            offsets,
            indices: field!(call.block_indices, INDICES, q)
                .ok_or_else(|| missing("block_indices"))?,
            partial: [field!(call.mask_indices, INDICES, q), field!(call.bit_masks, BITS, q)],
        })))
    }

    fn view(&self) -> PyResult<BlockLists<'_>> {
        let offsets = self.offsets.whole().raised_to(3).view()?;
        let lists = BlockLists::new(self.block_size, offsets, self.indices.whole().view()?);
        Ok(match both(["mask_indices", "bit_masks"], &self.partial)? {
            Some([indices, masks]) => lists.partial(indices.whole().view()?, masks.whole().view()?),
            None => lists,
        })
    }
}

pub struct Call<'py> {
    py: Python<'py>,
    inputs: Inputs<'py>,
    bias: Option<Operand<'py>>,
    sinks: Option<Operand<'py>>,
    mask: Option<Operand<'py>>,
    block_lists: Option<Box<Lists<'py>>>,
    alibi_slopes: Option<Operand<'py>>,
    cu_seqlens: [Option<Operand<'py>>; 2],
    seqused: [Option<Operand<'py>>; 2],
    seed: Option<Seed<'py>>,
    dropout_p: f64,
    scale: Option<f64>,
    softcap: f64,
    causal: bool,
    window: [i64; 2],
    top_left: bool,
}

impl<'py> Call<'py> {
    pub fn new(call: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::exported_by(call, None)
    }

    #[inline]
    pub fn exported_by(call: &Bound<'py, PyAny>, export: Export<'py>) -> PyResult<Self> {
        let inputs = Inputs::new([field!(call.q), field!(call.k), field!(call.v)], export)?;
        let q = &inputs.0;
        Ok(Self {
            py: call.py(),
            bias: field!(call.bias, FLOATS, q),
            sinks: field!(call.sinks, FLOAT32, q),
            mask: field!(call.mask, BYTES, q),
            block_lists: Lists::new(call, q)?,
            alibi_slopes: field!(call.alibi_slopes, FLOAT32, q),
            cu_seqlens: [
                field!(call.cu_seqlens_q, INDICES, q),
                field!(call.cu_seqlens_k, INDICES, q),
            ],
            seqused: [field!(call.seqused_q, INDICES, q), field!(call.seqused_k, INDICES, q)],
            seed: Seed::new(q, &field!(call.seed))?,
            dropout_p: field!(call.dropout_p).extract()?,
            scale: field!(call.scale).extract()?,
            softcap: field!(call.softcap).extract()?,
            causal: field!(call.causal).extract()?,
            window: [field!(call.window_left).extract()?, field!(call.window_right).extract()?],
            top_left: field!(call.top_left).extract()?,
            inputs,
        })
    }

    pub fn py(&self) -> Python<'py> {
        self.py
    }

    pub fn q(&self) -> &Operand<'py> {
        &self.inputs.0
    }

    pub fn is_packed(&self) -> bool {
        self.cu_seqlens[0].is_some()
    }

    /// `None` if any are stacked.
    pub fn inputs_apart(&self) -> Option<[&Operand<'py>; 3]> {
        let Inputs(q, [k, v]) = &self.inputs;
        Some([q, k.as_ref()?, v.as_ref()?])
    }

    pub fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Operand<'py>> {
        let Inputs(q, others) = &mut self.inputs;
        [q].into_iter().chain(others.iter_mut().flatten())
    }

    /// Takes `seqused_k` out of the call.
    pub fn take_used_keys(&mut self) -> Option<Operand<'py>> {
        self.seqused[1].take()
    }

    pub fn device(&self) -> DeviceId {
        self.q().device
    }

    pub fn attention<'a>(&'a self) -> PyResult<Attention<'a>> {
        let Self { dropout_p, scale, softcap, causal, window: [left, right], top_left, .. } = *self;
        if left.min(right) < -1 {
            let fix = "count the keys on each side, or use -1 for no limit";
            return Err(invalid::<PyValueError>(
                "window_size",
                format!("it is ({left}, {right})"),
                fix,
            ));
        }
        let [q, k, v] = self.inputs.parts()?;
        let mut attention = settings::apply(Attention::new(q.view()?, k.view()?, v.view()?))
            .causal(causal)
            .window(left.try_into().ok(), right.try_into().ok())
            .alignment(if top_left { Alignment::TopLeft } else { Alignment::BottomRight });

        type Add<'a> = fn(Attention<'a>, TensorView<'a>) -> Attention<'a>;
        let options: [(_, usize, Add); 6] = [
            (&self.bias, 4, Attention::bias),
            (&self.mask, 4, Attention::mask),
            (&self.sinks, 0, Attention::sinks),
            (&self.alibi_slopes, 0, Attention::alibi),
            (&self.seqused[0], 0, Attention::used_queries),
            (&self.seqused[1], 0, Attention::used_keys),
        ];
        for (operand, rank, add) in options {
            if let Some(operand) = operand {
                attention = add(attention, operand.whole().raised_to(rank).view()?);
            }
        }
        if let Some([queries, keys]) = both(["cu_seqlens_q", "cu_seqlens_k"], &self.cu_seqlens)? {
            attention = attention.packed(queries.whole().view()?, keys.whole().view()?);
        }
        if let Some(lists) = &self.block_lists {
            attention = attention.block_lists(lists.view()?);
        }
        if let Some(scale) = scale {
            attention = attention.scale(softmax_scale(scale)?);
        }
        if softcap != 0.0 {
            attention = attention.softcap(to_f32("softcap", softcap, SOFTCAP_FIX)?);
        }
        if dropout_p != 0.0 {
            let seed = self.seed.as_ref().ok_or_else(|| missing("seed"))?;
            attention = attention.dropout(seed.dropout(dropout_p)?);
        }
        Ok(attention)
    }
}

pub fn softmax_scale(scale: f64) -> PyResult<f32> {
    to_f32("softmax_scale", scale, "use 0, or a magnitude from 1e-30 to 1e30")
}

const SOFTCAP_FIX: &str = "use a cap from 1e-6 to 1e6, or leave it out";

/// Refuses a Python float that fp32 would turn into 0 or infinity. The library checks all others,
/// but would take that 0 for what the user meant.
fn to_f32(name: &str, value: f64, fix: &str) -> PyResult<f32> {
    let rounded = value as f32;
    if (rounded == 0.0 && value != 0.0) || (rounded.is_infinite() && value.is_finite()) {
        return Err(invalid::<PyValueError>(name, format!("it is {value:e}"), fix));
    }
    Ok(rounded)
}

/// Two arguments that mean nothing apart.
pub fn both<'a, T>(names: [&str; 2], pair: &'a [Option<T>; 2]) -> PyResult<Option<[&'a T; 2]>> {
    match pair {
        [Some(first), Some(second)] => Ok(Some([first, second])),
        [None, None] => Ok(None),
        [first, _] => Err(missing(names[usize::from(first.is_some())])),
    }
}
