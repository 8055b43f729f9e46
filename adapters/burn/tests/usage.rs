//! Memory, the graph, and what is refused.

mod common;

use burn::tensor::{DType, Device, FloatDType, Tensor};
use common::{attention, wave};

#[test]
fn nothing_as_large_as_a_tensor_is_allocated_but_the_output() {
    let stacked = wave([256, 6, 32, 64]).autodiff().require_grad();
    let inputs = [0, 2, 4].map(|head| stacked.clone().narrow(1, head, 2).swap_dims(1, 2));
    let forward = || drop(attention(inputs.each_ref()).forward().unwrap());
    let bytes = allocation_counter::measure(forward).bytes_total;
    let tensors = bytes as f64 / (4 * inputs[0].shape().num_elements()) as f64;
    assert!((1.0..2.0).contains(&tensors), "{tensors}");
}

#[test]
fn one_tensor_may_be_all_three_inputs_beside_tensors_without_autodiff() {
    let constant = wave([1, 9, 2, 8]);
    let x = constant.clone().autodiff().require_grad();
    let gradient = |inputs| x.grad(&attention(inputs).forward().unwrap().square().sum().backward());
    let parts =
        [[&x, &constant, &constant], [&constant, &x, &constant], [&constant, &constant, &x]];
    let sum = parts.into_iter().filter_map(gradient).reduce(Tensor::add).unwrap();
    assert!(gradient([&x; 3]).unwrap().all_close(sum, Some(0.0), Some(1e-5)));
    assert!(!attention([&constant; 3]).forward().unwrap().is_autodiff());
}

#[test]
fn flipped_broadcast_and_empty_tensors_work() {
    let x = wave([2, 9, 2, 8]);
    let strided = [x.clone().flip([1, 3]), wave([1, 9, 1, 8]).expand([2, 9, 2, 8]), x.clone()];
    let dense = strided.each_ref().map(|x| Tensor::from_data(x.to_data(), &Device::flex()));
    let [got, expected] = [strided, dense].map(|x| attention(x.each_ref()).forward().unwrap());
    assert_eq!(got.into_data(), expected.into_data());

    let none = Tensor::zeros([2, 0, 2, 8], &Device::flex());
    assert_eq!(
        attention([&x, &none, &none]).forward().unwrap().to_data(),
        x.zeros_like().to_data()
    );
    assert_eq!(attention([&none, &x, &x]).forward().unwrap().dims(), [2, 0, 2, 8]);
}

#[test]
fn errors_name_the_argument_the_value_and_the_fix() {
    let (x, device) = (wave([1, 9, 2, 8]), Device::flex());
    let plain = || attention([&x; 3]);
    let lengths = |dtype| Tensor::from_data([10], (&device, dtype));
    let slopes = Tensor::<1>::ones([2], &device).autodiff().require_grad();
    let refusals = [
        (attention([&x, &x.clone().cast(FloatDType::F64), &x]), "`k`: it is F64; make it F16,"),
        (attention([&x, &wave([1, 9, 3, 8]), &x]), "`k`: its 3 heads do not divide the 2 heads"),
        (plain().used_keys(lengths(DType::I64)), "`used_keys`: it is I64; make it I32 or U32"),
        (plain().used_keys(lengths(DType::U32)), "`used_keys`: its entry 0 is 10;"),
        (plain().alibi(slopes), "`alibi_slopes`: they get no gradient"),
        (plain().dropout(1.5, 0), "`dropout`: its probability is 1.5; use"),
    ];
    for (attention, expected) in refusals {
        let error = attention.forward().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

/// So is a GPU without its feature.
#[test]
fn another_backend_is_refused() {
    let (x, device) = (wave([1, 9, 2, 8]), Device::capture());
    let captured = device.capture_scope(|scope| {
        let elsewhere = x.clone().to_device(&device);
        let error = attention([&x, &x, &elsewhere]).forward().unwrap_err().to_string();
        assert!(error.starts_with("invalid `v`: it is on Capture"), "{error}");
        assert!(error.contains("move it to `Device::flex()`"), "{error}");
        scope.complete([], [])
    });
    captured.unwrap();
}

/// The gradient of this bias would take more memory than can be addressed.
#[test]
fn a_backward_pass_without_memory_gives_nan() {
    let x = wave([1, 9, 2, 8]).autodiff().require_grad();
    let bias = wave([1, 1, 1, 1]).expand([1, 1, 1 << 28, 1 << 28]).autodiff().require_grad();
    let starts = Tensor::from_data([0, 9], (&Device::flex(), DType::I32));
    let out = attention([&x; 3]).packed(starts.clone(), starts).bias(bias).forward().unwrap();
    assert!(x.grad(&out.sum().backward()).unwrap().is_nan().all().into_scalar::<bool>());
}
