//! The shared cases in burn: fused on any device, and unfused in float64.

#![allow(dead_code, reason = "each test crate uses its own part of this module")]

#[path = "../../../fixtures/cases.rs"]
pub mod cases;
#[path = "../../../fixtures/decoding.rs"]
mod decoding;

use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, FloatDType, Int, IntDType, Tensor, TensorData};
use cases::{Case, HEADS, KV_HEADS, Results};
use flash_attn_hip::ndarray::{Array, Array1, Dim, Dimension};
use flash_attn_hip_burn::Attention;

#[derive(Clone)]
pub struct Inputs {
    /// Heads first, so that ours reads them through strides.
    qkv: [Tensor<4>; 3],
    bias: Option<Tensor<4>>,
    sinks: Option<Tensor<1>>,
}

/// A constant, which is outside the graph until it meets a tensor inside.
fn tensor<const D: usize>(array: &Array<f64, Dim<[usize; D]>>, dtype: DType) -> Tensor<D>
where
    Dim<[usize; D]>: Dimension,
{
    let data = TensorData::new(array.iter().copied().collect(), array.shape().to_vec());
    Tensor::from_data(data, (&Device::flex(), dtype))
}

fn indices(array: &Array1<f64>) -> Tensor<1, Int> {
    tensor(array, DType::F32).int()
}

/// Copies the inputs to `device`, and the results back.
pub fn fused(case: &Case, inputs: Inputs, device: &Device) -> (Tensor<4>, Tensor<3>) {
    let is_cpu = *device == Device::flex();
    let numbers = |x| indices(x).to_device(device);
    // On a GPU these are contiguous: burn would reorder a gradient with a kernel before copying it.
    let [q, k, v] = inputs.qkv.map(|x| x.swap_dims(1, 2).to_device(device));
    let mut attention = Attention::new(q, k, v)
        .causal(case.causal)
        .window(case.window[0], case.window[1])
        .alignment(case.alignment);
    attention = case.scale.into_iter().fold(attention, Attention::scale);
    attention = case.softcap.into_iter().fold(attention, Attention::softcap);
    attention = case.dropout.into_iter().fold(attention, |a, (p, seed)| a.dropout(p, seed));
    attention = inputs.bias.into_iter().fold(attention, |a, x| a.bias(x.to_device(device)));
    if let Some(sinks) = inputs.sinks {
        // It would also widen them with one.
        let sinks = if is_cpu { sinks } else { sinks.cast(FloatDType::F32) };
        attention = attention.sinks(sinks.to_device(device));
    }
    if let Some(visible) = &case.visible {
        // burn's `to_device` cannot take booleans from the CPU to a GPU.
        let flags = tensor(visible, DType::F32).bool().into_data();
        attention = attention.visible(Tensor::from_data(flags, device));
    }
    if let Some(slopes) = &case.slopes {
        attention = attention.alibi(tensor(slopes, DType::F32).to_device(device));
    }
    if let Some([queries, keys]) = &case.starts {
        attention = attention.packed(numbers(queries), numbers(keys));
    }
    if let Some([queries, keys]) = &case.used {
        attention = attention.used_queries(numbers(queries)).used_keys(numbers(keys));
    }
    if let Some(lists) = &case.lists {
        let offsets = tensor(&lists.offsets, DType::F32).int().to_device(device);
        let bit_masks = tensor(&lists.bit_masks, DType::F32).int().cast(IntDType::U8);
        attention = attention
            .block_lists(64, offsets, numbers(&lists.indices))
            .partial_blocks(numbers(&lists.mask_indices), bit_masks.to_device(device));
    }
    let (out, lse) = attention.forward_with_lse().unwrap();
    (out.to_device(&Device::flex()), lse.to_device(&Device::flex()))
}

pub fn unfused(case: &Case, inputs: Inputs) -> (Tensor<4>, Tensor<3>) {
    let [q, k, v] = inputs.qkv;
    let key_heads = indices(&(0..HEADS).map(|head| (head * KV_HEADS / HEADS) as f64).collect());
    let [k, v] = [k, v].map(|x| x.select(1, key_heads.clone()));

    let mut scores = q.matmul(k.transpose()) * case.scale_or_default();
    if let Some(cap) = case.softcap {
        scores = (scores / cap).tanh() * cap;
    }
    scores = inputs.bias.into_iter().fold(scores, Tensor::add);
    scores = scores + tensor(&case.added_to_scores(), DType::F64);
    let [batch, _, queries, keys] = scores.dims();
    if let Some(sinks) = inputs.sinks {
        let sinks = sinks.reshape([1, HEADS, 1, 1]).expand([batch, HEADS, queries, 1]);
        scores = Tensor::cat(vec![scores, sinks], 3);
    }
    let weights = softmax(scores.clone(), 3).narrow(3, 0, keys) * tensor(&case.kept(), DType::F64);
    (weights.matmul(v).swap_dims(1, 2), scores.exp().sum_dim(3).log().squeeze_dim(3))
}

fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    tensor.flatten::<1>(0, D - 1).cast(FloatDType::F64)
}

/// The variables and the loss are on `device`.
pub fn run(
    case: &Case,
    device: &Device,
    dtype: DType,
    attend: impl Fn(&Case, Inputs) -> (Tensor<4>, Tensor<3>),
) -> Results {
    fn variable<const D: usize>(tensor: Tensor<D>, device: &Device) -> Tensor<D> {
        Tensor::from_data(tensor.to_data(), (device, tensor.dtype())).require_grad()
    }
    let inputs = Inputs {
        qkv: [&case.q, &case.k, &case.v]
            .map(|x| variable(tensor(x, dtype).swap_dims(1, 2), device)),
        bias: case.bias.as_ref().map(|x| variable(tensor(x, dtype), device)),
        sinks: case.sinks.as_ref().map(|x| variable(tensor(x, dtype), device)),
    };
    let (out, lse) = attend(case, inputs.clone());
    let weights = [
        ("out", flat(out), case.out_weights.as_ref().map(|x| flat(tensor(x, DType::F64)))),
        ("lse", flat(lse), case.lse_weights.as_ref().map(|x| flat(tensor(x, DType::F64)))),
    ];
    let (mut results, mut terms) = (Vec::new(), Vec::new());
    for (name, result, weights) in weights {
        let Some(weights) = weights else { continue };
        terms.push((result.clone() * weights).sum());
        results.push((name, result));
    }
    let gradients = Tensor::cat(terms, 0).sum().backward();
    let gradient = |x: Tensor<4>| flat(x.grad(&gradients).unwrap_or(x.zeros_like()));
    results.extend(["dq", "dk", "dv"].into_iter().zip(inputs.qkv.map(gradient)));
    results.extend(inputs.bias.map(|bias| ("dbias", gradient(bias))));
    results.extend(inputs.sinks.map(|sinks| ("dsinks", flat(sinks.grad(&gradients).unwrap()))));
    results.into_iter().map(|(name, x)| (name, x.into_data().iter().collect())).collect()
}

pub fn assert_agrees(case: &Case, device: &Device) {
    let cpu = Device::flex().autodiff();
    let exact = run(case, &cpu, DType::F64, unfused);
    for (cpu, dtype, limit) in [
        (&cpu, DType::F32, cases::F32_LIMIT),
        (&cpu.clone().gradient_checkpointing(), DType::F32, cases::F32_LIMIT),
        (&cpu, DType::F16, cases::F16_LIMIT),
        (&cpu, DType::BF16, cases::BF16_LIMIT),
    ] {
        case.assert_agree(&run(case, cpu, dtype, |case, x| fused(case, x, device)), &exact, limit);
    }
}

pub fn assert_decodes(device: &Device) {
    for is_interleaved in [false, true] {
        let model = decoding::Decoding::new(is_interleaved);
        let [cos, sin] = [&model.cos, &model.sin].map(|x| tensor(x, DType::F32).to_device(device));
        let table = tensor(&model.table, DType::F32).int().to_device(device);
        let cache = || Tensor::empty(decoding::CACHE_SHAPE, device);
        let (mut k_cache, mut v_cache) = (cache(), cache());
        let rotary = if is_interleaved { Attention::rotary_interleaved } else { Attention::rotary };
        for step in model.steps() {
            let [q, k, v] = step.qkv.each_ref().map(|x| tensor(x, DType::F32).to_device(device));
            let attention = Attention::new(q, k, v).causal(true).block_table(table.clone());
            let attention = match is_interleaved {
                true => attention.cache_lengths(Tensor::from_data([step.length as i32; 2], device)),
                false => attention.common_length(step.length),
            };
            let attention = rotary(attention, cos.clone(), sin.clone());
            let out = attention.append(&mut k_cache, &mut v_cache).unwrap();
            step.assert_gives(&out.into_data().iter().collect::<Vec<_>>());
        }
    }
}

pub fn wave(shape: [usize; 4]) -> Tensor<4> {
    let count = shape.iter().product::<usize>() as i64;
    Tensor::<1, Int>::arange(0..count, &Device::flex()).float().sin().reshape(shape)
}

pub fn attention([q, k, v]: [&Tensor<4>; 3]) -> Attention {
    Attention::new(q.clone(), k.clone(), v.clone())
}

#[track_caller]
pub fn assert_close(got: Tensor<4>, expected: Tensor<4>) {
    assert_eq!(got.dims(), expected.dims());
    assert!(got.to_device(&Device::flex()).all_close(expected, Some(0.0), Some(1e-5)));
}

pub fn assert_clones_keep_their_values(device: &Device) {
    let (x, old) = (wave([1, 5, 2, 8]), wave([1, 5, 2, 8]).cos());
    let clone = old.clone().to_device(device);
    let (mut k_cache, mut v_cache) = (clone.clone(), clone.clone());
    let step = attention([&x.clone().to_device(device); 3]).common_length(0);
    step.append(&mut k_cache, &mut v_cache).unwrap();
    for (got, expected) in [(clone, old), (k_cache, x.clone()), (v_cache, x)] {
        assert_close(got, expected);
    }
}
