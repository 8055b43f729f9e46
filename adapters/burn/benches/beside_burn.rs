//! Our attention beside burn's own.

#[path = "../../fixtures/race.rs"]
mod race;

use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, Device, Distribution, Tensor};
use flash_attn_hip_burn::Attention;

fn main() {
    race::print_heading("burn");
    let device = Device::flex().autodiff();
    for dtype in [DType::F32, DType::BF16] {
        for call @ ([batch, seq, heads, dim], is_causal) in race::CALLS {
            // Heads first, as burn wants them.
            let (shape, normal) = ([batch, heads, seq, dim], Distribution::Normal(0.0, 1.0));
            let random = || Tensor::<4>::random(shape, normal, (&device, dtype));
            let (inputs, dout) = ([(); 3].map(|()| random().require_grad()), random());

            let theirs = |[q, k, v]: [Tensor<4>; 3]| {
                let options = AttentionModuleOptions { is_causal, ..Default::default() };
                attention(q, k, v, None, None, options)
            };
            let ours = |inputs: [Tensor<4>; 3]| {
                let [q, k, v] = inputs.map(|x| x.swap_dims(1, 2));
                Attention::new(q, k, v).causal(is_causal).forward().unwrap().swap_dims(1, 2)
            };
            let both_passes = |out: Tensor<4>| (out * dout.clone()).sum().backward();
            race::print_row(
                dtype.name(),
                call,
                [&|| both_passes(theirs(inputs.clone())), &|| both_passes(ours(inputs.clone()))],
            );
        }
    }
}
