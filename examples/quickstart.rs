//! Both passes on the best device: `cargo run --release --example quickstart`.

use flash_attn_hip::ndarray::Array4;
use flash_attn_hip::{Attention, Device, Result, Stream, Tensor, bf16};

fn main() -> Result<(), String> {
    attend().map_err(|error| error.to_string())
}

fn attend() -> Result<()> {
    let device = Device::best()?;
    let stream = Stream::new(&device)?;

    // Axes are (batch, seq, heads, dim). Four query heads share each key head.
    let tensor = |heads, frequency: f32| {
        let wave = |(_, t, h, d)| bf16::from_f32((frequency * (t * (d + 1) + h) as f32).sin());
        Tensor::from_array(&stream, &Array4::from_shape_fn((1, 64, heads, 64), wave))
    };
    let (q, k, v, dout) = (tensor(8, 0.1)?, tensor(2, 0.2)?, tensor(2, 0.3)?, tensor(8, 0.4)?);

    let attention = Attention::new(&q, &k, &v).causal(true);
    let output = attention.forward(&stream)?;
    let gradients = attention.backward(&stream, &output, &dout)?;

    let norm = |tensor: &Tensor| -> Result<f32> {
        Ok(tensor.to_array::<bf16>(&stream)?.mapv(bf16::to_f32).pow2().sum().sqrt())
    };
    let (out, dq) = (norm(&output.out)?, norm(&gradients.dq)?);
    println!("on {}: |out| = {out:.0}, |dq| = {dq:.0}", device.id());
    Ok(())
}
