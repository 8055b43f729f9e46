//! candle's CUDA device. Only the ignored test launches kernels of candle's own, so the others also
//! run in the simulator.

mod common;
#[path = "../../fixtures/gpus.rs"]
mod gpus;

use candle_core::{DType, Device, Result, Tensor};
use common::{assert_close, values, wave};
use flash_attn_hip::DeviceId;
use flash_attn_hip_candle::Attention;

/// On the per-thread stream, which is candle's default, and on a stream of its own.
fn devices() -> [Device; 2] {
    let index = |id| if let DeviceId::Cuda(index) = id { Some(index as usize) } else { None };
    let index = gpus::chosen().into_iter().find_map(index).expect("candle has only CUDA");
    [Device::new_cuda(index).unwrap(), Device::new_cuda_with_stream(index).unwrap()]
}

#[test]
fn every_option_agrees_with_unfused_attention() -> Result<()> {
    common::assert_every_case_agrees(&devices()[0], false)
}

#[test]
#[ignore = "candle adds up gradients with kernels of its own, which need a real GPU"]
fn so_do_the_gradients() -> Result<()> {
    devices().iter().try_for_each(|device| common::assert_every_case_agrees(device, true))
}

#[test]
fn a_paged_cache_decodes() -> Result<()> {
    devices().iter().try_for_each(common::assert_decodes)
}

#[test]
fn calls_on_views_chain_though_their_tensors_are_dropped_at_once() -> Result<()> {
    let layers = |device: &Device| {
        let stacked = wave(&[2, 7, 50, 20]).to_device(device)?;
        let part = |head| stacked.narrow(1, head, 2)?.narrow(2, 1, 45)?.transpose(1, 2);
        let mut x = Attention::new(&part(1)?, &part(3)?, &part(5)?).forward()?;
        for _ in 0..3 {
            x = Attention::new(&x, &x, &x).causal(true).forward()?;
        }
        Result::Ok(x)
    };
    for device in devices() {
        assert_close(&layers(&device)?, &layers(&Device::Cpu)?, 1e-5);
    }
    Ok(())
}

#[test]
fn empty_tensors_work() -> Result<()> {
    for device in devices() {
        let x = wave(&[1, 9, 2, 8]).to_device(&device)?;
        let none = x.narrow(1, 9, 0)?;
        assert_eq!(values(&Attention::new(&x, &none, &none).forward()?), [0.0; 9 * 2 * 8]);
        assert_eq!(Attention::new(&none, &x, &x).forward()?.dims(), [1, 0, 2, 8]);
    }
    Ok(())
}

#[test]
fn errors_name_the_argument_the_value_and_the_fix() -> Result<()> {
    let [device, other] = devices();
    let host = wave(&[1, 9, 2, 8]);
    let (x, on_other_stream) = (host.to_device(&device)?, host.to_device(&other)?);
    let wide = Tensor::zeros((1, 9, 2, 8), DType::F64, &device)?;
    let huge = x.narrow(1, 0, 1)?.broadcast_as((1 << 20, 1 << 20, 2, 8))?;
    for (attention, expected) in [
        (Attention::new(&x, &host, &x), "`k`: it is on Cpu, and `q` is on Cuda"),
        (Attention::new(&x, &x, &on_other_stream), "move them to one device"),
        (Attention::new(&x, &wide, &x), "`k`: it is F64; make it F16, BF16 or F32"),
        (Attention::new(&huge, &x, &x), "the framework's GPU failed"),
    ] {
        let error = attention.forward().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}
