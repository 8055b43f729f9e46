//! Results and gradients against burn's unfused attention in float64.

#[path = "../../fixtures/cases.rs"]
mod cases;

use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, FloatDType, Int, Tensor, TensorData};
use cases::{Case, HEADS, KV_HEADS, Results};
use flash_attn_hip::ndarray::{Array, Array1, Dim, Dimension};
use flash_attn_hip_burn::Attention;

#[derive(Clone)]
struct Inputs {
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

fn fused(case: &Case, inputs: Inputs) -> (Tensor<4>, Tensor<3>) {
    let [q, k, v] = inputs.qkv.map(|x| x.swap_dims(1, 2));
    let mut attention = Attention::new(q, k, v)
        .causal(case.causal)
        .window(case.window[0], case.window[1])
        .alignment(case.alignment);
    attention = case.scale.into_iter().fold(attention, Attention::scale);
    attention = case.softcap.into_iter().fold(attention, Attention::softcap);
    attention = case.dropout.into_iter().fold(attention, |a, (p, seed)| a.dropout(p, seed));
    attention = inputs.bias.into_iter().fold(attention, Attention::bias);
    attention = inputs.sinks.into_iter().fold(attention, Attention::sinks);
    attention = case.visible.iter().fold(attention, |a, x| a.visible(tensor(x, DType::F32).bool()));
    attention = case.slopes.iter().fold(attention, |a, x| a.alibi(tensor(x, DType::F32)));
    if let Some([queries, keys]) = &case.starts {
        attention = attention.packed(indices(queries), indices(keys));
    }
    if let Some([queries, keys]) = &case.used {
        attention = attention.used_queries(indices(queries)).used_keys(indices(keys));
    }
    attention.forward_with_lse().unwrap()
}

fn unfused(case: &Case, inputs: Inputs) -> (Tensor<4>, Tensor<3>) {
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

type Attend = fn(&Case, Inputs) -> (Tensor<4>, Tensor<3>);

fn run(case: &Case, device: &Device, dtype: DType, attend: Attend) -> Results {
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

#[test]
fn every_option_agrees_with_unfused_attention() {
    let device = Device::flex().autodiff();
    for case in cases::all() {
        let exact = run(&case, &device, DType::F64, unfused);
        for (device, dtype, limit) in [
            (&device, DType::F32, cases::F32_LIMIT),
            (&device.clone().gradient_checkpointing(), DType::F32, cases::F32_LIMIT),
            (&device, DType::F16, cases::F16_LIMIT),
            (&device, DType::BF16, cases::BF16_LIMIT),
        ] {
            case.assert_agree(&run(&case, device, dtype, fused), &exact, limit);
        }
    }
}
