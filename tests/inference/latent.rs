//! Latent caches and their lists of slots, beyond the conformance cases and the sweep.

use flash_attn_hip::conformance::download;
use flash_attn_hip::ndarray::Axis;
use flash_attn_hip::{Attention, CacheLayout, DType, Device, DeviceId, Forward, Stream, Tensor};

use crate::common::calls::assert_refused;
use crate::common::{self, rerun, simulator};
use crate::{DTYPE, indices, normals, on};

/// A head dim that is no multiple of 8 has the cache staged, and its slots must stay where they were.
#[test]
fn a_slot_that_is_listed_twice_counts_twice_and_one_outside_the_cache_not_at_all() {
    for (stream, dim) in common::streams().iter().flat_map(|x| [(x, 576), (x, 515)]) {
        let tokens = normals([3, 1, 1, dim], 1);
        let (q, cache) = (on(stream, &normals([1, 1, 16, dim], 0)), on(stream, &tokens));
        let list = indices(stream, (1, 7), &[0, 2, 2, -1, 3, i32::MAX, i32::MIN]);
        let listed = Attention::latent(&q, &cache, 512).cached(CacheLayout::new().indices(&list));
        let repeated = on(stream, &tokens.select(Axis(0), &[0, 2, 2]).permuted_axes([1, 0, 2, 3]));
        let [got, expected] = [listed, Attention::latent(&q, &repeated, 512)]
            .map(|attention| download(stream, &attention.forward(stream).unwrap().out).unwrap());
        assert_eq!(got, expected, "{dim} on {}", common::label(stream.device()));
    }
}

/// The cache is one token, repeated by strides of zero. Walking all of it would take hours.
#[test]
fn neither_the_work_nor_the_workspace_of_a_list_follows_the_cache() {
    for stream in &common::streams() {
        let (q, token) =
            (on(stream, &normals([1, 1, 16, 576], 0)), on(stream, &normals([1, 1, 1, 576], 1)));
        let run = |pages: usize, last: i32| {
            let cache = token.strided(0, &[pages, 64, 1, 576], &[0, 0, 0, 1]).unwrap();
            let list = indices(stream, (1, 3), &[0, last, -1]);
            let layout = CacheLayout::new().indices(&list);
            let attention = Attention::latent(&q, cache, 512).cached(layout);
            let mut out = Tensor::zeros(stream, DTYPE, &[1, 1, 16, 512]).unwrap();
            let bytes = attention.workspace_size(stream, &Forward::new(&mut out)).unwrap();
            (bytes, download(stream, &attention.forward(stream).unwrap().lse).unwrap())
        };
        assert_eq!(run(1, 63), run(1 << 29, i32::MAX), "{}", common::label(stream.device()));
    }
}

/// `flash_mla_sparse_fwd` takes its largest logits from the state.
#[test]
fn a_gpu_saves_the_state_that_the_cpu_does() {
    let state = |stream: &Stream, splits| {
        let [q, cache] =
            [[1, 1, 20, 576], [1, 90, 1, 576]].map(|shape| on(stream, &normals(shape, 0)));
        let list = indices(stream, (1, 70), &Vec::from_iter(-5..65));
        let layout = CacheLayout::new().indices(&list).max_splits(splits);
        let attention = Attention::latent(&q, &cache, 512).cached(layout).scale(-0.04);
        download(stream, &attention.forward(stream).unwrap().state).unwrap()
    };
    let [cpu, gpus @ ..] = &common::streams()[..] else { unreachable!() };
    for (gpu, splits) in gpus.iter().flat_map(|gpu| [(gpu, 1), (gpu, 3)]) {
        let errors = (state(gpu, splits) / state(cpu, 1) - 1.0).abs();
        assert!(errors.iter().all(|&x| x < 1e-5), "{}: {errors}", common::label(gpu.device()));
    }
}

#[test]
fn on_a_gpu_a_missing_page_spoils_only_its_own_sequence() {
    for gpu in common::gpus() {
        let stream = &Stream::new(&gpu).unwrap();
        let [q, cache] =
            [[2, 1, 16, 576], [4, 16, 1, 576]].map(|shape| on(stream, &normals(shape, 0)));
        let [sound, spoiled @ ..] = [3, 4, -1].map(|page| {
            let table = indices(stream, (2, 2), &[0, 1, 2, page]);
            let layout = CacheLayout::new().block_table(&table).common_length(20);
            let output = Attention::latent(&q, &cache, 512).cached(layout).forward(stream);
            download(stream, &output.unwrap().out).unwrap()
        });
        for out in spoiled {
            let [first, second] = [0, 1].map(|sequence| out.index_axis(Axis(0), sequence));
            let is_kept = first == sound.index_axis(Axis(0), 0);
            assert!(is_kept && second.iter().all(|x| x.is_nan()), "{}", common::label(&gpu));
        }
    }
}

/// Its 1,152 bytes are 72 loads, and its entry in the list is one more.
#[test]
fn a_gpu_reads_each_token_once_for_a_block_of_heads() {
    rerun::simulating("gfx90a", |_| {
        let stream = &Stream::new(&Device::open(DeviceId::Hip(0)).unwrap()).unwrap();
        let [q, cache] =
            [[1, 1, 64, 576], [8, 64, 1, 576]].map(|shape| on(stream, &normals(shape, 0)));
        let accesses = |k: usize| {
            let list = indices(stream, (1, k), &Vec::from_iter(0..k as i32));
            let layout = CacheLayout::new().indices(&list).max_splits(1);
            let before = simulator::global_accesses();
            Attention::latent(&q, &cache, 512).cached(layout).forward(stream).unwrap();
            stream.synchronize().unwrap();
            simulator::global_accesses() - before
        };
        assert_eq!(accesses(192) - accesses(64), 128 * 73);
    });
}

#[test]
fn what_has_no_meaning_is_refused() {
    let stream = &Stream::new(&Device::cpu()).unwrap();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape).unwrap();
    let (q, cache) = (zeros(DTYPE, &[1, 1, 2, 576]), zeros(DTYPE, &[1, 16, 1, 576]));
    let (list, one, floats) =
        (zeros(DType::I32, &[1, 1]), zeros(DType::I32, &[1]), zeros(DType::F32, &[2]));
    let (latent, layout) = (Attention::latent(&q, &cache, 512), CacheLayout::new().indices(&list));
    let with = |layout| latent.clone().cached(layout);
    for (name, attention) in [
        ("causal", with(layout.clone()).causal(true)),
        ("window", with(layout.clone()).window(Some(3), None)),
        ("alibi_slopes", with(layout.clone()).alibi(&floats)),
        ("left_padding", with(layout.clone().left_padding(&one))),
        ("block_table", with(layout.clone().block_table(&list))),
        ("batch_indices", with(layout.clone().batch_indices(&one))),
    ] {
        assert_refused(attention.forward(stream), name, "also `indices`");
    }
    let flat = with(CacheLayout::new().indices(&one));
    assert_refused(flat.forward(stream), "indices", "(sequences, k)");
    assert_refused(latent.clone().k_descale(&floats).forward(stream), "k_descale", "own scales");
    let [mut k_cache, mut v_cache] = [576, 512].map(|dim| zeros(DTYPE, &[1, 16, 1, dim]));
    assert_refused(latent.append(stream, &mut k_cache, &mut v_cache), "k_cache", "only read");
    let output = latent.forward(stream).unwrap();
    assert_refused(latent.backward(stream, &output, &output.out), "dout", "no backward pass");

    let narrow = zeros(DTYPE, &[1, 1, 1, 8]);
    let ordinary = Attention::new(&narrow, &narrow, &narrow).cached(layout.clone());
    assert_refused(ordinary.forward(stream), "indices", "not latent");
    assert_refused(Attention::latent(&narrow, &narrow, 9).forward(stream), "value_dim", "have 8");

    let bytes = zeros(DType::U8, &[1, 16, 1, 656]);
    assert_refused(Attention::latent(&q, &bytes, 256).forward(stream), "k_cache", "576 and 512");
    let apart = bytes.strided(0, &[1, 2, 1, 656], &[0, 1, 0, 2]).unwrap();
    assert_refused(Attention::latent(&q, apart, 512).forward(stream), "k_cache", "contiguous");
}
