//! Caches, on the CPU.

mod common;

use burn::tensor::activation::softmax;
use burn::tensor::{Device, Int, Tensor};
use common::{assert_close, attention, wave};
use flash_attn_hip_burn::Attention;

#[test]
fn a_paged_cache_decodes_with_and_without_autodiff() {
    common::assert_decodes(&Device::flex());
    common::assert_decodes(&Device::flex().autodiff());
}

#[test]
fn a_clone_of_a_cache_keeps_its_values() {
    common::assert_clones_keep_their_values(&Device::flex());
}

#[test]
fn a_cache_without_clones_is_written_in_place() {
    let x = wave([1, 1, 2, 64]);
    let [mut k_cache, mut v_cache] = [(); 2].map(|()| wave([1, 1 << 14, 2, 64]));
    let step =
        || drop(attention([&x; 3]).common_length(7).append(&mut k_cache, &mut v_cache).unwrap());
    let bytes = allocation_counter::measure(step).bytes_total;
    assert!(bytes < k_cache.shape().num_elements() as u64, "{bytes}");
    assert_close(k_cache.narrow(1, 7, 1), x);
}

#[test]
fn an_entry_and_its_padding_pick_the_slots_that_are_read() {
    let (q, cache) = (wave([1, 1, 2, 8]), wave([3, 20, 2, 8]));
    let index = |value: i32| Tensor::from_data([value], &Device::flex());
    let cached = attention([&q, &cache, &cache]).batch_indices(index(2)).left_padding(index(4));
    let used = cache.narrow(0, 2, 1).narrow(1, 4, 11);
    let expected = attention([&q, &used, &used]).forward().unwrap();
    assert_close(cached.common_length(15).forward().unwrap(), expected);
}

#[test]
fn a_latent_cache_gives_the_first_entries_of_its_listed_keys() {
    let (q, cache, device) = (wave([1, 1, 4, 576]), wave([1, 20, 1, 576]), Device::flex());
    let keys =
        cache.clone().select(1, Tensor::<1, Int>::from_data([7, 3], &device)).swap_dims(1, 2);
    let expected = softmax(q.clone().matmul(keys.clone().transpose()) * 0.01, 3)
        .matmul(keys.narrow(3, 0, 512));
    let step = Attention::latent(q, cache, 512).top_k(Tensor::from_data([[7, -1, 3]], &device));
    assert_close(step.scale(0.01).forward().unwrap(), expected);
}

#[test]
fn a_refused_step_leaves_the_caches_as_they_were() {
    let (x, old) = (wave([1, 5, 2, 8]), wave([1, 8, 2, 8]));
    let learned = |x: &Tensor<4>| x.clone().autodiff().require_grad();
    for (step, mut v_cache, expected) in [
        (attention([&x; 3]).common_length(4), old.clone(), "invalid `common_length`"),
        (
            attention([&x, &learned(&x), &x]),
            old.clone(),
            "`k`: it requires a gradient, and a cache",
        ),
        (attention([&x; 3]).common_length(0), learned(&old), "`v_cache`: it requires a gradient"),
    ] {
        let mut k_cache = wave([1, 8, 2, 8]);
        let error = step.append(&mut k_cache, &mut v_cache).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert_eq!([k_cache.to_data(), v_cache.to_data()], [old.to_data(), old.to_data()]);
    }
}
