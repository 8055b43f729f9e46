//! Where a driver limits the time of a launch, a long call is cut into several with the same bits.

mod common;

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use common::rerun::simulating;
use flash_attn_hip::{Attention, BackwardAlgorithm, DType, Device, Error, Stream, Tensor};

const LIMIT: &str = "FLASH_ATTN_HIP_LAUNCH_MS";

fn open_with_limit(limit: &str, name: &str) -> flash_attn_hip::Result<Stream> {
    // SAFETY: the test has a process of its own, whose other thread only waits for it.
    unsafe { env::set_var(LIMIT, limit) };
    Stream::new(&Device::open(name.parse()?)?)
}

/// The sizes of each kernel's launches since the last call.
fn take_launches(log: &Path) -> BTreeMap<String, Vec<usize>> {
    let mut launches = BTreeMap::<_, Vec<_>>::new();
    for line in fs::read_to_string(log).unwrap().lines() {
        let words: Vec<_> = line.split(' ').collect();
        launches.entry(words[0].to_owned()).or_default().push(words[3].parse().unwrap());
    }
    fs::write(log, "").unwrap();
    launches
}

#[test]
#[cfg(unix)]
fn every_kernel_gives_the_same_bits_in_pieces() {
    use flash_attn_hip::conformance::{Random, download, upload};
    use flash_attn_hip::{CacheLayout, Forward};

    let results = |stream: &Stream| {
        let draw = |seed, shape| upload(stream, DType::BF16, &Random::new(seed).normals(shape));
        let shapes = [[2, 130, 3, 128], [2, 130, 3, 128], [2, 1, 3, 128], [2, 3, 130, 130]];
        let [q, k, one, bias] = [0, 1, 2, 3].map(|n| draw(n as u64, shapes[n]).unwrap());
        let plain = || Attention::new(&q, &k, &k).causal(true);
        let mut results = Vec::new();
        for attention in [
            plain().backward_algorithm(BackwardAlgorithm::TwoPhases),
            plain().backward_algorithm(BackwardAlgorithm::FiveProducts),
            plain().learned_bias(&bias),
        ] {
            let output = attention.forward(stream).unwrap();
            let gradients = attention.backward(stream, &output, &q).unwrap();
            results.extend([output.out, gradients.dq, gradients.dk, gradients.dv]);
            results.extend(gradients.dbias);
        }
        let mut out = Tensor::zeros(stream, DType::F32, one.shape()).unwrap();
        let decoding = Attention::new(&one, &k, &k).cached(CacheLayout::new());
        decoding.run(stream, Forward::new(&mut out)).unwrap();
        results.iter().chain([&out]).map(|x| download(stream, x).unwrap()).collect::<Vec<_>>()
    };
    // A chip of so few processors that these calls take several rounds.
    simulating("gfx1152,gfx1152", |log| {
        let whole = results(&open_with_limit("0", "hip:0").unwrap());
        let uncut = take_launches(log);
        assert!(results(&open_with_limit("1e-6", "hip:1").unwrap()) == whole);
        let cut = take_launches(log);
        let is_long = |symbol: &&String| symbol.contains("d128") && !symbol.contains("prepare");
        let long: Vec<_> =
            uncut.keys().filter(is_long).filter(|x| !x.contains("first_key")).collect();
        assert_eq!(long.len(), 11, "{long:?}");
        assert!(long.iter().all(|&x| cut[x].len() > uncut[x].len()), "{cut:?}");
    });
}

#[test]
fn a_video_models_launches_are_short_but_fill_the_gpu() {
    const TOKENS: usize = 100_000;
    /// Of an RX 5700 XT in fp32, and then of an RX 7700 XT's matrix units, from AMD's figures.
    const PEAKS: [(&str, f64, usize); 2] = [("hip:0", 9.75e12, 20), ("hip:1", 70e12, 27)];
    simulating("gfx1010,gfx1101", |log| {
        common::simulator::skip_kernels();
        for (name, peak, processors) in PEAKS {
            // On Windows that is the default.
            let stream = open_with_limit(if cfg!(windows) { "" } else { "500" }, name).unwrap();
            let x = Tensor::zeros(&stream, DType::BF16, &[1, TOKENS, 4, 128]).unwrap();
            let attention =
                Attention::new(&x, &x, &x).backward_algorithm(BackwardAlgorithm::TwoPhases);
            attention.backward(&stream, &attention.forward(&stream).unwrap(), &x).unwrap();
            stream.synchronize().unwrap();

            let launches = take_launches(log);
            for (kernel, products) in [("fwd", 2), ("bwd_dq", 4), ("bwd_dkv", 4)] {
                let sizes = &launches[&format!("flash_{kernel}_bf16_d128")];
                let flops = (2 * products * 4 * 128 * TOKENS * TOKENS) as f64;
                let seconds_at_a_tenth = flops / sizes.len() as f64 / (peak / 10.0);
                assert!(seconds_at_a_tenth < 0.6, "{kernel} on {name}: {sizes:?}");
                assert!(sizes[0] >= 2 * processors, "{kernel} on {name}: {sizes:?}");
            }
        }
    });
}

#[test]
fn a_wrong_limit_is_refused() {
    simulating("gfx1101", |_| {
        for wrong in ["2s", "-1", "NaN"] {
            let error = open_with_limit(wrong, "hip:0").map(drop).unwrap_err();
            assert!(matches!(error, Error::InvalidArgument { argument: LIMIT, .. }), "{error}");
            assert!(error.to_string().contains(wrong), "{error}");
        }
    });
}
