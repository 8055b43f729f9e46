//! The arguments that both passes share. `Call` in `_call.py` has the same order.

use flash_attn_hip::{Alignment, Attention, DeviceId, Dropout, TensorView};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};

use crate::errors::{invalid, missing};
use crate::operand::{BYTES, FLOAT32, FLOATS, INDICES, INPUTS, Operand, Part, SEED};

/// The arguments whose dtype and device a result can take.
pub const NAMES: [&str; 9] = ["q", "k", "v", "qkv", "kv", "k_cache", "v_cache", "bias", "like"];

/// `q`, `k` and `v`, or their gradients: apart, as `q` and `kv`, or as `qkv`.
pub struct Inputs<'py>(Operand<'py>, [Option<Operand<'py>>; 2]);

impl<'py> Inputs<'py> {
    pub fn new([q, k, v]: [Bound<'py, PyAny>; 3]) -> PyResult<Self> {
        let q = Operand::new(if k.is_none() { "qkv" } else { "q" }, INPUTS, &q)?;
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

pub struct Call<'py> {
    inputs: Inputs<'py>,
    bias: Option<Operand<'py>>,
    sinks: Option<Operand<'py>>,
    mask: Option<Operand<'py>>,
    alibi_slopes: Option<Operand<'py>>,
    cu_seqlens: [Option<Operand<'py>>; 2],
    seqused: [Option<Operand<'py>>; 2],
    seed: Option<Seed<'py>>,
    settings: Settings,
}

/// `dropout_p`, `scale`, `softcap`, `causal`, the window's two sides, and `top_left`.
pub type Settings = (f64, Option<f64>, f64, bool, i64, i64, bool);

impl<'py> Call<'py> {
    pub fn new(arrays: &Bound<'py, PyTuple>, settings: Settings) -> PyResult<Self> {
        let inputs = Inputs::new([arrays.get_item(0)?, arrays.get_item(1)?, arrays.get_item(2)?])?;
        let operand = |index, name, kind| {
            Operand::beside(&inputs.0, name, kind, &*arrays.get_borrowed_item(index)?)
        };
        Ok(Self {
            bias: operand(3, "bias", FLOATS)?,
            sinks: operand(4, "sinks", FLOAT32)?,
            mask: operand(5, "mask", BYTES)?,
            alibi_slopes: operand(6, "alibi_slopes", FLOAT32)?,
            cu_seqlens: [
                operand(7, "cu_seqlens_q", INDICES)?,
                operand(8, "cu_seqlens_k", INDICES)?,
            ],
            seqused: [operand(9, "seqused_q", INDICES)?, operand(10, "seqused_k", INDICES)?],
            seed: Seed::new(&inputs.0, &arrays.get_item(11)?)?,
            inputs,
            settings,
        })
    }

    pub fn q(&self) -> &Operand<'py> {
        &self.inputs.0
    }

    /// Takes `seqused_k` out of the call.
    pub fn take_used_keys(&mut self) -> Option<Operand<'py>> {
        self.seqused[1].take()
    }

    pub fn device(&self) -> DeviceId {
        self.q().device
    }

    pub fn attention<'a>(&'a self) -> PyResult<Attention<'a>> {
        let (dropout_p, scale, softcap, causal, left, right, top_left) = self.settings;
        if left.min(right) < -1 {
            let fix = "count the keys on each side, or use -1 for no limit";
            return Err(invalid::<PyValueError>(
                "window_size",
                format!("it is ({left}, {right})"),
                fix,
            ));
        }
        let [q, k, v] = self.inputs.parts()?;
        let mut attention = Attention::new(q.view()?, k.view()?, v.view()?)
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
        if let Some(scale) = scale {
            attention = attention.scale(to_f32("softmax_scale", scale, SCALE_FIX)?);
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

const SCALE_FIX: &str = "use 0, or a magnitude from 1e-30 to 1e30";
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
