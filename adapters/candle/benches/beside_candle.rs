//! Our attention beside candle's unfused one, which is the only one that it can train with.

#[path = "../../fixtures/race.rs"]
mod race;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use flash_attn_hip_candle::Attention;

fn main() -> Result<()> {
    race::print_heading("candle");
    // candle has no matrix product for BF16 on the CPU.
    for dtype in [DType::F32, DType::F16] {
        for call @ ([batch, seq, heads, dim], causal) in race::CALLS {
            // Heads first, as the unfused attention wants them.
            let random = || Tensor::randn(0f32, 1.0, (batch, heads, seq, dim), &Device::Cpu);
            let variable = || Var::from_tensor(&random()?.to_dtype(dtype)?);
            let (q, k, v, dout) = (variable()?, variable()?, variable()?, variable()?.detach());
            let mask = Tensor::tril2(seq, DType::F32, &Device::Cpu)?.log()?.to_dtype(dtype)?;

            let unfused = || {
                let mut scores = (q.as_tensor() / (dim as f64).sqrt())?.matmul(&k.t()?)?;
                if causal {
                    scores = scores.broadcast_add(&mask)?;
                }
                // The faster `softmax_last_dim` has no backward pass.
                candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&v)
            };
            let fused = || {
                let [q, k, v] = [&q, &k, &v].map(|x| x.transpose(1, 2));
                Attention::new(&q?, &k?, &v?).causal(causal).forward()?.transpose(1, 2)
            };
            let both_passes = |out: Result<Tensor>| (out? * &dout)?.sum_all()?.backward();
            race::print_row(
                dtype.as_str(),
                call,
                [&|| both_passes(unfused()).unwrap(), &|| both_passes(fused()).unwrap()],
            );
        }
    }
    Ok(())
}
