//! Results and gradients against candle's unfused attention in float64.

#[path = "../../fixtures/cases.rs"]
mod cases;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use cases::{Case, HEADS, KV_HEADS, Results};
use flash_attn_hip::ndarray::{Array, Dimension};
use flash_attn_hip_candle::Attention;

struct Inputs {
    /// Heads first, so that ours reads them through strides.
    qkv: [Var; 3],
    bias: Option<Var>,
    sinks: Option<Var>,
}

fn tensor<D: Dimension>(array: &Array<f64, D>, dtype: DType) -> Tensor {
    let flat = Tensor::from_iter(array.iter().copied(), &Device::Cpu).unwrap();
    flat.reshape(array.shape()).unwrap().to_dtype(dtype).unwrap()
}

fn fused(case: &Case, inputs: &Inputs) -> Result<(Tensor, Tensor)> {
    let [q, k, v] = inputs.qkv.each_ref().map(|x| x.transpose(1, 2));
    let mut attention = Attention::new(&q?, &k?, &v?)
        .causal(case.causal)
        .window(case.window[0], case.window[1])
        .alignment(case.alignment);
    attention = case.scale.into_iter().fold(attention, Attention::scale);
    attention = case.softcap.into_iter().fold(attention, Attention::softcap);
    attention = case.dropout.into_iter().fold(attention, |a, (p, seed)| a.dropout(p, seed));
    attention = inputs.bias.iter().fold(attention, |a, x| a.bias(x));
    attention = inputs.sinks.iter().fold(attention, |a, x| a.sinks(x));
    attention = case.visible.iter().fold(attention, |a, x| a.visible(&tensor(x, DType::U8)));
    attention = case.slopes.iter().fold(attention, |a, x| a.alibi(&tensor(x, DType::F32)));
    if let Some([queries, keys]) = &case.starts {
        attention = attention.packed(&tensor(queries, DType::U32), &tensor(keys, DType::I32));
    }
    if let Some([queries, keys]) = &case.used {
        attention = attention.used_queries(&tensor(queries, DType::U32));
        attention = attention.used_keys(&tensor(keys, DType::U32));
    }
    attention.forward_with_lse()
}

fn unfused(case: &Case, inputs: &Inputs) -> Result<(Tensor, Tensor)> {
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
    Ok((out.transpose(1, 2)?, scores.log_sum_exp(D::Minus1)?))
}

type Attend = fn(&Case, &Inputs) -> Result<(Tensor, Tensor)>;

fn run(case: &Case, dtype: DType, attend: Attend) -> Result<Results> {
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
        ("out", out, case.out_weights.as_ref().map(|x| tensor(x, DType::F64))),
        ("lse", lse, case.lse_weights.as_ref().map(|x| tensor(x, DType::F64))),
    ];
    let (mut results, mut loss) = (Results::new(), Tensor::new(0f64, &Device::Cpu)?);
    for (name, result, weights) in weights {
        let Some(weights) = weights else { continue };
        loss = (loss + (flat(&result)? * flat(&weights)?)?.sum_all()?)?;
        results.insert(name, flat(&result)?.to_vec1()?);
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

#[test]
fn every_option_agrees_with_unfused_attention() -> Result<()> {
    for case in cases::all() {
        let exact = run(&case, DType::F64, unfused)?;
        for (dtype, limit) in [
            (DType::F32, cases::F32_LIMIT),
            (DType::F16, cases::F16_LIMIT),
            (DType::BF16, cases::BF16_LIMIT),
        ] {
            case.assert_agree(&run(&case, dtype, fused)?, &exact, limit);
        }
    }
    Ok(())
}
