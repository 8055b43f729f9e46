//! Indices out of range: an error on the CPU, and NaN for their own sequence on a GPU. The simulator
//! stops a kernel that leaves its tensors.

use flash_attn_hip::conformance::download;
use flash_attn_hip::ndarray::{Array2, ArrayD, s};
use flash_attn_hip::{Attention, CacheLayout, Device, DeviceId, Error, Result, Rotary, Stream};

use crate::{common, indices, normals, on};

/// Of the second of two sequences, which append two tokens each to pages of 16.
#[derive(Clone, Copy, Debug)]
struct Second {
    length: i32,
    left_padding: i32,
    pages: [i32; 2],
}

const SOUND: Second = Second { length: 20, left_padding: 0, pages: [2, 3] };

/// The output, and the cache of values afterwards.
fn step(device: &Device, second: Second, splits: usize) -> (Result<ArrayD<f64>>, ArrayD<f64>) {
    let stream = &Stream::new(device).unwrap();
    let [x, mut k_cache, mut v_cache] = [[2, 2, 1, 128], [4, 16, 1, 128], [4, 16, 1, 128]]
        .map(|shape| on(stream, &normals(shape, shape[0] as u64)));
    let (lengths, padding) =
        (indices(stream, 2, &[17, second.length]), indices(stream, 2, &[0, second.left_padding]));
    let table = indices(stream, (2, 2), &[0, 1, second.pages[0], second.pages[1]]);
    let angles = on(stream, &Array2::ones((30, 4)));
    let layout = CacheLayout::new().lengths(&lengths).left_padding(&padding).block_table(&table);
    let layout = layout.rotary(Rotary::halves(&angles, &angles)).max_splits(splits);
    let output =
        Attention::new(&x, &x, &x).cached(layout).append(stream, &mut k_cache, &mut v_cache);
    (output.and_then(|output| download(stream, &output.out)), download(stream, &v_cache).unwrap())
}

#[test]
fn a_bad_index_spoils_only_its_own_sequence() {
    let faults = [
        ("lengths", Second { length: 31, ..SOUND }),
        ("lengths", Second { length: -1, ..SOUND }),
        ("lengths", Second { length: i32::MAX, ..SOUND }),
        ("rotary_cos", Second { length: 29, ..SOUND }),
        ("left_padding", Second { left_padding: 21, ..SOUND }),
        ("left_padding", Second { left_padding: i32::MIN, ..SOUND }),
        ("block_table", Second { pages: [2, 4], ..SOUND }),
        ("block_table", Second { pages: [i32::MIN, -1], ..SOUND }),
    ];
    let before = normals([4, 16, 1, 128], 4).into_dyn();
    for device in common::devices() {
        let sound = [1, 2].map(|splits| step(&device, SOUND, splits));
        for (turn, (culprit, second)) in faults.into_iter().enumerate() {
            let ((out, cache), (sound_out, sound_cache)) =
                (step(&device, second, 1 + turn % 2), &sound[turn % 2]);
            let label = format!("{second:?} on {}", common::label(&device));
            if device.id() == DeviceId::Cpu {
                let is_named = matches!(out, Err(Error::InvalidArgument { argument, .. }) if argument == culprit);
                assert!(is_named && cache == before, "{label}: {out:?}");
                continue;
            }
            let (out, [first, rest]) = (out.unwrap(), [s![..1, .., .., ..], s![1.., .., .., ..]]);
            assert!(out.slice(first) == sound_out.as_ref().unwrap().slice(first), "{label}");
            assert!(out.slice(rest).iter().all(|x| x.is_nan()), "{label}");
            let [own, others] = [s![..2, .., .., ..], s![2.., .., .., ..]];
            assert!(cache.slice(own) == sound_cache.slice(own), "{label}");
            assert!(cache.slice(others) == before.slice(others), "{label}");
        }
    }
}

#[test]
fn pages_before_the_window_may_be_gone() {
    for device in common::devices() {
        let stream = &Stream::new(&device).unwrap();
        for queries in [1, 40] {
            let [q, cache] =
                [[1, queries, 1, 128], [5, 16, 1, 128]].map(|shape| on(stream, &normals(shape, 0)));
            let padding = indices(stream, 1, &[3]);
            let [whole, freed] = [[0, 1], [-1, 9]].map(|[a, b]| {
                let table = indices(stream, (1, 5), &[a, b, 2, 3, 4]);
                let layout = CacheLayout::new().left_padding(&padding).block_table(&table);
                let attention = Attention::new(&q, &cache, &cache).window(Some(48 - queries), None);
                download(stream, &attention.cached(layout).forward(stream).unwrap().out).unwrap()
            });
            assert!(whole == freed, "{queries} queries on {}", common::label(&device));
        }
    }
}

#[test]
fn a_common_length_is_checked_on_the_host_for_every_device() {
    for device in common::devices() {
        let stream = &Stream::new(&device).unwrap();
        let [x, mut k_cache, mut v_cache] =
            [2, 8, 8].map(|rows| on(stream, &normals([1, rows, 1, 8], 0)));
        for length in [7, usize::MAX] {
            let attention =
                Attention::new(&x, &x, &x).cached(CacheLayout::new().common_length(length));
            let error =
                attention.append(stream, &mut k_cache, &mut v_cache).unwrap_err().to_string();
            assert!(
                error.contains(&format!("{length}, and 2 more")) && error.contains("8 slots"),
                "{error}"
            );
        }
    }
}

#[test]
fn a_cache_without_pages_is_never_read() {
    for gpu in common::gpus() {
        let stream = &Stream::new(&gpu).unwrap();
        let [q, cache] =
            [[2, 1, 1, 128], [0, 16, 1, 128]].map(|shape| on(stream, &normals(shape, 0)));
        let (lengths, table) = (indices(stream, 2, &[0, 5]), indices(stream, (2, 1), &[0, 0]));
        let layout = CacheLayout::new().lengths(&lengths).block_table(&table);
        let out = Attention::new(&q, &cache, &cache).cached(layout).forward(stream).unwrap().out;
        let out = download(stream, &out).unwrap();
        assert!(out[[0, 0, 0, 0]] == 0.0 && out[[1, 0, 0, 0]].is_nan());
    }
}
