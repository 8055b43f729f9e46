//! Caches, on the CPU.

mod common;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::rotary_emb::{rope, rope_i};
use common::{assert_close, values, wave};
use flash_attn_hip_candle::Attention;

fn caches(shape: [usize; 4], dtype: DType) -> [Tensor; 2] {
    [(); 2].map(|()| Tensor::zeros(&shape, dtype, &Device::Cpu).unwrap())
}

fn indices(values: &[i32]) -> Tensor {
    Tensor::new(values, &Device::Cpu).unwrap()
}

#[test]
fn a_paged_cache_decodes() -> Result<()> {
    common::assert_decodes(&Device::Cpu)
}

#[test]
fn keys_are_rotated_as_by_candles_own_functions() -> Result<()> {
    let (x, angles) = (wave(&[1, 5, 2, 8]), (wave(&[5, 4]) * 3.0)?);
    let (cos, sin) = (angles.cos()?, angles.sin()?);
    let heads_first = x.transpose(1, 2)?.contiguous()?;
    let step = || Attention::new(&x, &x, &x).common_length(0);
    for (step, expected) in [
        (step().rotary(&cos, &sin), rope(&heads_first, &cos, &sin)?),
        (step().rotary_interleaved(&cos, &sin), rope_i(&heads_first, &cos, &sin)?),
    ] {
        let [k_cache, v_cache] = caches([1, 5, 2, 8], DType::F32);
        step.append(&k_cache, &v_cache)?;
        assert_close(&k_cache, &expected.transpose(1, 2)?, 1e-6);
    }
    Ok(())
}

#[test]
fn an_entry_and_its_padding_pick_the_slots_that_are_read() -> Result<()> {
    let (q, cache) = (wave(&[1, 1, 2, 8]), wave(&[3, 20, 2, 8]));
    let cached = Attention::new(&q, &cache, &cache).batch_indices(&indices(&[2]));
    let cached = cached.common_length(15).left_padding(&indices(&[4])).forward()?;
    let used = cache.narrow(0, 2, 1)?.narrow(1, 4, 11)?;
    assert_close(&cached, &Attention::new(&q, &used, &used).forward()?, 1e-6);
    Ok(())
}

#[test]
fn a_cache_in_fp8_holds_what_candle_reads_from_it() -> Result<()> {
    let x = wave(&[1, 5, 2, 8]);
    let [k_cache, v_cache] = caches([1, 5, 2, 8], DType::F8E4M3);
    let descales = [0.25f32, 0.5].map(|x| Tensor::new(&[x], &Device::Cpu).unwrap());
    let step =
        Attention::new(&x, &x, &x).common_length(0).cache_descales(&descales[0], &descales[1]);
    let out = step.append(&k_cache, &v_cache)?;
    let (k, v) = ((k_cache.to_dtype(DType::F32)? * 0.25)?, (v_cache.to_dtype(DType::F32)? * 0.5)?);
    [&k, &v].into_iter().for_each(|stored| assert_close(stored, &x, 1.0 / 32.0));
    assert_close(&out, &Attention::new(&x, &k, &v).forward()?, 1e-6);
    Ok(())
}

#[test]
fn a_latent_cache_gives_the_first_entries_of_its_listed_keys() -> Result<()> {
    let (q, cache) = (wave(&[1, 1, 4, 576]), wave(&[1, 20, 1, 576]));
    let top_k = indices(&[7, -1, 3]).unsqueeze(0)?;
    let out = Attention::latent(&q, &cache, 512).top_k(&top_k).scale(0.01).forward()?;
    let keys = cache.flatten_to(2)?.index_select(&Tensor::new(&[7u32, 3], &Device::Cpu)?, 0)?;
    let weights =
        candle_nn::ops::softmax_last_dim(&(q.flatten_to(2)?.matmul(&keys.t()?)? * 0.01)?)?;
    let expected = weights.matmul(&keys.narrow(1, 0, 512)?.contiguous()?)?;
    assert_close(&out, &expected.reshape((1, 1, 4, 512))?, 1e-5);
    Ok(())
}

#[test]
fn variables_may_generate_but_get_no_gradient() -> Result<()> {
    let x = Var::from_tensor(&wave(&[1, 5, 2, 8]))?;
    let [k_cache, v_cache] = caches([1, 5, 2, 8], DType::F32);
    let out = Attention::new(&x, &x, &x).common_length(0).append(&k_cache, &v_cache)?;
    let error = out.backward().unwrap_err().to_string();
    assert!(error.contains("`q`: it requires a gradient, and a cache has no backward"), "{error}");

    let (x, prefix) = (x.as_detached_tensor(), Var::from_tensor(&v_cache)?);
    let out = Attention::new(&x, &x, &x).common_length(0).append(&k_cache, &prefix)?;
    let error = out.backward().unwrap_err().to_string();
    assert!(error.contains("`v_cache`: it requires a gradient"), "{error}");
    Ok(())
}

#[test]
fn a_refused_step_leaves_the_caches_alone() -> Result<()> {
    let x = wave(&[1, 5, 2, 8]);
    let [k_cache, v_cache] = caches([1, 8, 2, 8], DType::F32);
    let [both, _] = caches([2, 8, 2, 8], DType::F32);
    let [one_slot, _] = caches([1, 1, 2, 8], DType::F32);
    let (halves, repeated) = (both.chunk(2, 0)?, one_slot.broadcast_as((1, 8, 2, 8))?);
    let step = |k: &Tensor, length| Attention::new(&x, k, &x).common_length(length);
    for (result, expected) in [
        (step(&x, 4).append(&k_cache, &v_cache), "invalid `common_length`"),
        (
            step(&x, 0).append(&halves[0], &halves[1]),
            "`v_cache`: it shares its storage with `k_cache`",
        ),
        (
            step(&k_cache.narrow(1, 0, 5)?, 0).append(&k_cache, &v_cache),
            "storage with `k`; allocate",
        ),
        (step(&x, 0).append(&k_cache, &repeated), "`v_cache`: the strides [16, 0, 8, 1] repeat"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!([k_cache, v_cache, both].iter().flat_map(values).all(|x| x == 0.0));
    Ok(())
}

#[test]
fn threads_that_write_and_read_the_same_caches_never_wait_for_each_other() {
    let x = wave(&[1, 1, 2, 8]);
    let [first, second] = caches([1, 8, 2, 8], DType::F32);
    let step = |keys, values| Attention::new(&x, &x, &x).common_length(0).append(keys, values);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..500).for_each(|_| drop(step(&first, &second).unwrap())));
        scope.spawn(|| (0..500).for_each(|_| drop(step(&second, &first).unwrap())));
        (0..500).for_each(|_| drop(Attention::new(&x, &first, &second).forward().unwrap()));
    });
    assert_eq!(values(&first.narrow(1, 0, 1).unwrap()), values(&x));
}
