//! The shared cases in candle: fused on any device, and unfused in float64.

#![allow(dead_code, reason = "each test crate uses its own part of this module")]

#[path = "../../../fixtures/cases.rs"]
pub mod cases;
#[path = "../../../fixtures/decoding.rs"]
mod decoding;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use cases::{Case, HEADS, KV_HEADS, Results};
use flash_attn_hip::ndarray::{Array, Array1, Dimension};
use flash_attn_hip_candle::Attention;

pub struct Inputs {
    /// Heads first, so that ours reads them through strides.
    qkv: [Var; 3],
    bias: Option<Var>,
    sinks: Option<Var>,
}

pub fn tensor<D: Dimension>(array: &Array<f64, D>, dtype: DType) -> Tensor {
    let flat = Tensor::from_iter(array.iter().copied(), &Device::Cpu).unwrap();
    flat.reshape(array.shape()).unwrap().to_dtype(dtype).unwrap()
}

/// Copies the inputs to `device`, and the results back.
pub fn fused(case: &Case, inputs: &Inputs, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
    let there = |x: &Tensor| x.to_device(device).unwrap();
    let numbers = |x: &Array1<f64>, dtype| there(&tensor(x, dtype));
    let [q, k, v] = inputs.qkv.each_ref().map(|x| there(x).transpose(1, 2));
    let mut attention = Attention::new(&q?, &k?, &v?)
        .causal(case.causal)
        .window(case.window[0], case.window[1])
        .alignment(case.alignment);
    attention = case.scale.into_iter().fold(attention, Attention::scale);
    attention = case.softcap.into_iter().fold(attention, Attention::softcap);
    attention = case.dropout.into_iter().fold(attention, |a, (p, seed)| a.dropout(p, seed));
    attention = inputs.bias.iter().fold(attention, |a, x| a.bias(&there(x)));
    if let Some(sinks) = &inputs.sinks {
        // A GPU would widen them with a kernel of candle's.
        let dtype = if device.is_cpu() { sinks.dtype() } else { DType::F32 };
        attention = attention.sinks(&there(&sinks.to_dtype(dtype)?));
    }
    attention =
        case.visible.iter().fold(attention, |a, x| a.visible(&there(&tensor(x, DType::U8))));
    attention = case.slopes.iter().fold(attention, |a, x| a.alibi(&numbers(x, DType::F32)));
    if let Some([queries, keys]) = &case.starts {
        attention = attention.packed(&numbers(queries, DType::U32), &numbers(keys, DType::I32));
    }
    if let Some([queries, keys]) = &case.used {
        attention = attention.used_queries(&numbers(queries, DType::U32));
        attention = attention.used_keys(&numbers(keys, DType::U32));
    }
    if let Some(lists) = &case.lists {
        let offsets = there(&tensor(&lists.offsets, DType::U32));
        let bit_masks = there(&tensor(&lists.bit_masks, DType::U8));
        attention = attention
            .block_lists(64, &offsets, &numbers(&lists.indices, DType::U32))
            .partial_blocks(&numbers(&lists.mask_indices, DType::I32), &bit_masks);
    }
    if case.lse_weights.is_none() {
        return Ok((attention.forward()?.to_device(&Device::Cpu)?, None));
    }
    let (out, lse) = attention.forward_with_lse()?;
    Ok((out.to_device(&Device::Cpu)?, Some(lse.to_device(&Device::Cpu)?)))
}

fn unfused(case: &Case, inputs: &Inputs) -> Result<(Tensor, Option<Tensor>)> {
    let [q, k, v] = &inputs.qkv;
    let key_heads = (0..HEADS).map(|head| (head * KV_HEADS / HEADS) as u32);
    let key_heads = Tensor::from_iter(key_heads, &Device::Cpu)?;
    let (k, v) = (k.index_select(&key_heads, 1)?, v.index_select(&key_heads, 1)?);

    let mut scores = (q.matmul(&k.t()?)? * case.scale_or_default())?;
    if let Some(cap) = case.softcap.map(f64::from) {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    if let Some(bias) = &inputs.bias {
        scores = scores.broadcast_add(bias)?;
    }
    scores = (scores + tensor(&case.added_to_scores(), DType::F64))?;
    let (batch, _, queries, keys) = scores.dims4()?;
    if let Some(sinks) = &inputs.sinks {
        let sinks = sinks.reshape((1, HEADS, 1, 1))?.broadcast_as((batch, HEADS, queries, 1))?;
        scores = Tensor::cat(&[scores, sinks], D::Minus1)?;
    }
    let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.narrow(D::Minus1, 0, keys)?;
    let out = (weights * tensor(&case.kept(), DType::F64))?.matmul(&v)?;
    Ok((out.transpose(1, 2)?, Some(scores.log_sum_exp(D::Minus1)?)))
}

fn run(
    case: &Case,
    dtype: DType,
    wants_gradients: bool,
    attend: impl Fn(&Case, &Inputs) -> Result<(Tensor, Option<Tensor>)>,
) -> Result<Results> {
    let variable = |x: Tensor| Var::from_tensor(&x).unwrap();
    let inputs = Inputs {
        qkv: [&case.q, &case.k, &case.v]
            .map(|x| variable(tensor(x, dtype).transpose(1, 2).unwrap())),
        bias: case.bias.as_ref().map(|x| variable(tensor(x, dtype))),
        sinks: case.sinks.as_ref().map(|x| variable(tensor(x, dtype))),
    };
    let (out, lse) = attend(case, &inputs)?;
    let flat = |x: &Tensor| x.flatten_all()?.to_dtype(DType::F64);
    let weights = [
        ("out", Some(out), case.out_weights.as_ref().map(|x| tensor(x, DType::F64))),
        ("lse", lse, case.lse_weights.as_ref().map(|x| tensor(x, DType::F64))),
    ];
    let (mut results, mut loss) = (Results::new(), Tensor::new(0f64, &Device::Cpu)?);
    for (name, result, weights) in weights {
        let (Some(result), Some(weights)) = (result, weights) else { continue };
        loss = (loss + (flat(&result)? * flat(&weights)?)?.sum_all()?)?;
        results.insert(name, flat(&result)?.to_vec1()?);
    }
    if !wants_gradients {
        return Ok(results);
    }
    let gradients = loss.backward()?;
    let Inputs { qkv: [q, k, v], bias, sinks } = inputs;
    let variables = [Some(q), Some(k), Some(v), bias, sinks];
    for (name, variable) in ["dq", "dk", "dv", "dbias", "dsinks"].into_iter().zip(variables) {
        let Some(variable) = variable else { continue };
        let gradient = gradients.get(&variable).cloned().unwrap_or(variable.zeros_like()?);
        results.insert(name, flat(&gradient)?.to_vec1()?);
    }
    Ok(results)
}

pub fn assert_every_case_agrees(device: &Device, wants_gradients: bool) -> Result<()> {
    for case in cases::all() {
        let exact = run(&case, DType::F64, wants_gradients, unfused)?;
        for (dtype, limit) in [
            (DType::F32, cases::F32_LIMIT),
            (DType::F16, cases::F16_LIMIT),
            (DType::BF16, cases::BF16_LIMIT),
        ] {
            let got = run(&case, dtype, wants_gradients, |case, x| fused(case, x, device))?;
            case.assert_agree(&got, &exact, limit);
        }
    }
    Ok(())
}

pub fn assert_decodes(device: &Device) -> Result<()> {
    for is_interleaved in [false, true] {
        let model = decoding::Decoding::new(is_interleaved);
        let there = |x: Tensor| x.to_device(device).unwrap();
        let [cos, sin] = [&model.cos, &model.sin].map(|x| there(tensor(x, DType::F32)));
        let table = there(tensor(&model.table, DType::U32));
        let cache = || Tensor::zeros(&decoding::CACHE_SHAPE, DType::F32, device);
        let (k_cache, v_cache) = (cache()?, cache()?);
        let rotary = if is_interleaved { Attention::rotary_interleaved } else { Attention::rotary };
        for step in model.steps() {
            let [q, k, v] = step.qkv.each_ref().map(|x| there(tensor(x, DType::F32)));
            let attention = Attention::new(&q, &k, &v).causal(true).block_table(&table);
            let attention = match is_interleaved {
                true => attention.cache_lengths(&Tensor::new(&[step.length as u32; 2], device)?),
                false => attention.common_length(step.length),
            };
            let out = rotary(attention, &cos, &sin).append(&k_cache, &v_cache)?;
            let out = out.to_device(&Device::Cpu)?.to_dtype(DType::F64)?;
            step.assert_gives(&out.flatten_all()?.to_vec1()?);
        }
    }
    Ok(())
}

pub fn wave(shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|index: usize| (index as f32).sin());
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_device(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
pub fn assert_close(got: &Tensor, expected: &Tensor, limit: f32) {
    assert_eq!(got.dims(), expected.dims());
    let errors = values(got).into_iter().zip(values(expected)).map(|(a, b)| (a - b).abs());
    let errors: Vec<_> = errors.filter(|error| error.is_nan() || *error > limit).collect();
    assert!(errors.is_empty(), "{} elements are off, the first by {}", errors.len(), errors[0]);
}
