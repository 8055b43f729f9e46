//! burn's ROCm and CUDA devices. Only the ignored tests launch kernels of burn's own, so the others
//! also run in the simulator.

#![cfg(any(feature = "cuda", feature = "rocm"))]

mod common;
#[path = "../../fixtures/gpus.rs"]
mod gpus;

use burn::tensor::{Device, Tensor};
use common::{assert_close, attention, cases, wave};
use flash_attn_hip::DeviceId;

fn devices() -> Vec<Device> {
    let open = |id| match id {
        #[cfg(feature = "rocm")]
        DeviceId::Hip(index) => Some(Device::rocm(index as usize)),
        #[cfg(feature = "cuda")]
        DeviceId::Cuda(index) => Some(Device::cuda(index as usize)),
        _ => None,
    };
    let devices: Vec<_> = gpus::chosen().into_iter().filter_map(open).collect();
    assert!(!devices.is_empty(), "this was built without the feature for that GPU");
    devices
}

fn has_a_loss_on_both_results(case: &cases::Case) -> bool {
    case.out_weights.is_some() && case.lse_weights.is_some()
}

#[test]
fn results_and_gradients_agree_with_unfused_attention() {
    for mut case in cases::all() {
        if has_a_loss_on_both_results(&case) {
            case.lse_weights = None;
        }
        devices().iter().for_each(|device| common::assert_agrees(&case, device));
    }
}

#[test]
#[ignore = "burn adds up gradients with kernels of its own, which need a real GPU"]
fn so_do_they_with_a_loss_on_both_results() {
    for case in cases::all().into_iter().filter(has_a_loss_on_both_results) {
        devices().iter().for_each(|device| common::assert_agrees(&case, device));
    }
}

#[test]
fn a_paged_cache_decodes() {
    devices().iter().for_each(common::assert_decodes);
}

#[test]
#[ignore = "burn copies with a kernel of its own, which needs a real GPU"]
fn a_clone_of_a_cache_keeps_its_values() {
    devices().iter().for_each(common::assert_clones_keep_their_values);
}

#[test]
fn calls_on_views_chain_across_threads_though_their_tensors_are_dropped_at_once() {
    let layers = |device: &Device| {
        let heads_first = wave([2, 2, 45, 20]).to_device(device).swap_dims(1, 2);
        let shared = wave([1, 45, 1, 20]).to_device(device).expand([2, 45, 2, 20]);
        let mut x = attention([&heads_first, &shared, &heads_first]).forward().unwrap();
        // Each thread has a stream of its own.
        for _ in 0..3 {
            let layer = move || attention([&x; 3]).causal(true).forward().unwrap();
            x = std::thread::spawn(layer).join().unwrap();
        }
        x
    };
    devices().iter().for_each(|device| assert_close(layers(device), layers(&Device::flex())));
}

#[test]
fn empty_tensors_work() {
    for device in devices() {
        let (x, none) =
            (wave([2, 9, 2, 8]).to_device(&device), Tensor::empty([2, 0, 2, 8], &device));
        let zeros = Tensor::zeros([2, 9, 2, 8], &Device::flex());
        assert_close(attention([&x, &none, &none]).forward().unwrap(), zeros);
        assert_eq!(attention([&none, &x, &x]).forward().unwrap().dims(), [2, 0, 2, 8]);
    }
}

#[test]
fn errors_name_the_argument_the_value_and_the_fix() {
    for device in devices() {
        let host = wave([1, 9, 2, 8]);
        let x = host.clone().to_device(&device);
        let huge = wave([1, 1, 2, 8]).to_device(&device).expand([1 << 20, 1 << 20, 2, 8]);
        for (attention, expected) in [
            (attention([&x, &host, &x]), "`k`: it is on Flex"),
            (attention([&host, &host, &x]), "and `q` is on Flex"),
            (attention([&x, &x, &x]).dropout(1.5, 0), "`dropout`: its probability is 1.5; use"),
            (attention([&huge, &x, &x]), "the framework's GPU failed"),
        ] {
            let error = attention.forward().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
