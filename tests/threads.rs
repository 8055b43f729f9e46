//! Calls on a pool that the caller brings, and where threads cannot be started.

mod common;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use flash_attn_hip::ndarray::{Array4, ArrayD};
use flash_attn_hip::{Attention, Device, Stream, Threads};

/// Claims `count` threads, and starts at most `started` of them.
struct Spawning {
    count: usize,
    started: usize,
    is_running: AtomicBool,
    runs: AtomicUsize,
}

impl Threads for Spawning {
    fn count(&self) -> usize {
        self.count
    }

    fn run(&self, count: usize, work: &(dyn Fn() + Sync)) {
        assert!(count <= self.count && !self.is_running.swap(true, SeqCst));
        self.runs.fetch_add(1, SeqCst);
        thread::scope(|scope| (0..count.min(self.started)).for_each(|_| _ = scope.spawn(work)));
        self.is_running.store(false, SeqCst);
    }
}

/// With so few heads that threads must share them, and a bias that sums over all.
fn both_passes(device: &Device) -> Vec<ArrayD<f32>> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut draw = |shape| Array4::from_shape_simple_fn(shape, || random.f32() - 0.5);
    let [q, k, v, dout] = [(); 4].map(|()| draw([1, 520, 3, 64]));
    let bias = draw([1, 1, 1, 520]);
    let stream = Stream::new(device).unwrap();
    let attention = Attention::new(&q, &k, &v).causal(true).learned_bias(&bias);
    let output = attention.forward(&stream).unwrap();
    let grads = attention.backward(&stream, &output, &dout).unwrap();
    let results = [output.out, grads.dq, grads.dk, grads.dv, grads.dbias.unwrap()];
    results.iter().map(|tensor| tensor.to_array(&stream).unwrap()).collect()
}

#[test]
fn any_pool_gives_the_same_bits_and_is_never_nested() {
    let expected = both_passes(&Device::cpu());
    for (count, started) in [(3, 3), (9, 9), (9, 2), (9, 0)] {
        let pool = Arc::new(Spawning { count, started, is_running: false.into(), runs: 0.into() });
        let device = Device::cpu_on(pool.clone());
        assert_eq!(device.info().processors, count);
        assert!(both_passes(&device) == expected, "{started} of {count} threads");
        assert!(pool.runs.load(SeqCst) > 0);
    }
}

#[test]
#[cfg(unix)]
fn the_default_pool_makes_do_with_the_threads_that_start() {
    const NAME: &str = "the_default_pool_makes_do_with_the_threads_that_start";
    const IS_LIMITED: &str = "FLASH_ATTN_HIP_TEST_RERUN";
    if std::env::var_os(IS_LIMITED).is_some() {
        let alone = Spawning { count: 1, started: 0, is_running: false.into(), runs: 0.into() };
        assert!(both_passes(&Device::cpu()) == both_passes(&Device::cpu_on(Arc::new(alone))));
        return assert!(Device::cpu().info().processors < 64);
    }
    for limit in common::ulimit::against_threads() {
        let script = format!("{limit}; exec \"$0\" --exact {NAME} --test-threads 1 --nocapture");
        let mut command = std::process::Command::new("sh");
        command.args(["-c", &script]).arg(std::env::current_exe().unwrap()).env(IS_LIMITED, "1");
        let output = command.output().unwrap();
        let has_passed = String::from_utf8_lossy(&output.stdout).contains(" 1 passed");
        assert!(has_passed && output.stderr.is_empty(), "{limit}: {output:?}");
    }
}
