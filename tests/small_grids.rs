//! What the plan launches for calls that would leave an MI300X idle, from the simulator's log.

mod common;

use std::fs;
use std::path::Path;

use common::rerun::simulating;
use flash_attn_hip::BackwardAlgorithm::{Fastest, TwoPhases};
use flash_attn_hip::ndarray::arr1;
use flash_attn_hip::{Attention, DType, Device, Forward, Stream, Tensor};

const COMPUTE_UNITS: usize = 304;
const ENOUGH_BLOCKS: usize = COMPUTE_UNITS * 4 / 5;

/// An MI300X that logs its launches without running them, which these sizes would take hours for.
fn planning(work: impl FnOnce(&Stream, &Log)) {
    simulating("gfx942", |path| {
        common::simulator::skip_kernels();
        work(&Stream::new(&Device::open("hip:0".parse().unwrap()).unwrap()).unwrap(), &Log(path));
    });
}

struct Log<'a>(&'a Path);

impl Log<'_> {
    /// The kernels that `work` launches, and their blocks.
    fn of<T>(&self, stream: &Stream, work: impl FnOnce() -> T) -> Vec<(String, usize)> {
        stream.synchronize().unwrap();
        fs::write(self.0, "").unwrap();
        let _results = work();
        stream.synchronize().unwrap();
        let launch = |line: &str| {
            let (symbol, blocks) = line.split_once(" on gfx942, ").unwrap();
            (symbol.to_owned(), blocks.strip_suffix(" blocks").unwrap().parse().unwrap())
        };
        fs::read_to_string(self.0).unwrap().lines().map(launch).collect()
    }
}

fn zeros(stream: &Stream, shape: [usize; 4]) -> Tensor {
    Tensor::zeros(stream, DType::BF16, &shape).unwrap()
}

fn symbols(launches: &[(String, usize)]) -> Vec<&str> {
    launches.iter().map(|(symbol, _)| &symbol["flash_".len()..]).collect()
}

/// The dQ kernel of five products is never split. A test of the estimate shows why.
#[test]
fn small_calls_fill_the_device_in_both_backward_passes() {
    planning(|stream, log| {
        for (heads, kv_heads) in [(8, 8), (8, 1), (32, 8), (32, 32)] {
            for (tokens, dim) in [1024, 2048, 4096].into_iter().flat_map(|x| [(x, 64), (x, 128)]) {
                let [q, k] = [heads, kv_heads].map(|x| zeros(stream, [1, tokens, x, dim]));
                for (causal, algorithm) in
                    [false, true].into_iter().flat_map(|x| [(x, Fastest), (x, TwoPhases)])
                {
                    let attention =
                        Attention::new(&q, &k, &k).causal(causal).backward_algorithm(algorithm);
                    let mut launches = log.of(stream, || {
                        attention.backward(stream, &attention.forward(stream).unwrap(), &q).unwrap()
                    });
                    let kernels = ["flash_fwd", "flash_bwd_dq", "flash_bwd_dkv", "flash_bwd5_dkv"];
                    launches.retain(|(symbol, _)| kernels.iter().any(|x| symbol.starts_with(x)));
                    assert!(
                        launches.len() >= 2
                            && launches.iter().all(|&(_, blocks)| blocks >= ENOUGH_BLOCKS),
                        "{heads} on {kv_heads} heads, {tokens} tokens, causal {causal}: {launches:?}"
                    );
                }
            }
        }
    });
}

#[test]
fn a_large_call_is_not_split() {
    planning(|stream, log| {
        let x = zeros(stream, [4, 4096, 32, 128]);
        let attention = Attention::new(&x, &x, &x).causal(true);
        let launches = log.of(stream, || {
            attention.backward(stream, &attention.forward(stream).unwrap(), &x).unwrap()
        });
        assert!(symbols(&launches).iter().all(|x| !x.ends_with("splits")), "{launches:?}");
    });
}

#[test]
fn the_gradient_of_a_small_bias_fills_the_device() {
    planning(|stream, log| {
        // Swin's windows, and AlphaFold's rows.
        for [batch, tokens, heads] in [[2048, 49, 3], [256, 256, 4]] {
            let [x, bias] =
                [[batch, tokens, heads, 32], [1, heads, tokens, tokens]].map(|x| zeros(stream, x));
            let attention = Attention::new(&x, &x, &x).learned_bias(&bias);
            let launches = log.of(stream, || {
                attention.backward(stream, &attention.forward(stream).unwrap(), &x).unwrap()
            });
            let dbias = launches.iter().find(|(symbol, _)| symbol.contains("dbias")).unwrap();
            assert!(dbias.1 >= ENOUGH_BLOCKS, "{launches:?}");
        }
    });
}

#[test]
fn few_queries_are_decoded_without_a_cache() {
    planning(|stream, log| {
        let k = zeros(stream, [1, 16_384, 8, 128]);
        let padding = Tensor::zeros(stream, DType::U8, &[1, 1, 1, 16_384]).unwrap();
        for (queries, kernel) in
            [(1, "fwd_bf16_d128_decode_one_wave"), (16, "fwd_bf16_d128_decode")]
        {
            let [q, mut out] = [(); 2].map(|()| zeros(stream, [1, queries, 32, 128]));
            let attention = Attention::new(&q, &k, &k).mask(&padding);
            let launches =
                log.of(stream, || attention.run(stream, Forward::new(&mut out)).unwrap());
            assert_eq!(symbols(&launches), [kernel, "combine"]);
            assert!(launches[0].1 >= ENOUGH_BLOCKS, "{launches:?}");
        }
    });
}

#[test]
fn the_decodes_of_a_mixed_batch_have_a_launch_of_their_own() {
    planning(|stream, log| {
        let [q, mut out] = [(); 2].map(|()| zeros(stream, [1, 4098, 32, 128]));
        let k = zeros(stream, [1, 36_864, 8, 128]);
        let starts = [[0, 1, 4097, 4098], [0, 16_384, 20_480, 36_864]]
            .map(|x| Tensor::from_array(stream, &arr1(&x)).unwrap());
        let attention = Attention::new(&q, &k, &k).packed(&starts[0], &starts[1]).causal(true);
        let launches = log.of(stream, || attention.run(stream, Forward::new(&mut out)).unwrap());
        assert_eq!(
            symbols(&launches),
            ["fwd_bf16_d128", "fwd_bf16_d128_decode_one_wave", "combine"]
        );
        assert!(launches[1].1 >= 3 * ENOUGH_BLOCKS, "{launches:?}");
    });
}

#[test]
fn a_caller_without_room_for_splits_gets_a_plan_without() {
    planning(|stream, log| {
        let [x, mut out] = [(); 2].map(|()| zeros(stream, [1, 1024, 8, 128]));
        let attention = Attention::new(&x, &x, &x);
        assert!(attention.workspace_size(stream, &Forward::new(&mut out)).unwrap() > 0);
        // SAFETY: the handle is `stream`'s, which outlives this one.
        let raw = unsafe { Stream::from_raw(stream.device(), stream.as_raw().unwrap()) }.unwrap();
        let mut little = Tensor::zeros(stream, DType::U8, &[16]).unwrap();
        let launches = log.of(stream, || {
            attention.run(&raw, Forward::new(&mut out)).unwrap();
            attention.run_with_workspace(stream, Forward::new(&mut out), &mut little).unwrap();
            attention.clone().workspace_limit(0).run(stream, Forward::new(&mut out)).unwrap();
            attention.clone().batch_invariant(true).run(stream, Forward::new(&mut out)).unwrap();
        });
        assert_eq!(symbols(&launches), ["fwd_bf16_d128"; 4]);
    });
}
