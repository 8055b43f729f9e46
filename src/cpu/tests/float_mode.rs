//! Calls from threads, and on threads, whose floating-point mode is not the default.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

use std::arch::asm;
use std::sync::Arc;
use std::thread;

use ndarray::{Array4, ArrayD};

use crate::conformance::Random;
use crate::{Attention, CacheLayout, Device, Dropout, Forward, Partial, Stream, Threads, merge};

/// The default; subnormal results flushed; subnormal operands too; rounding down, up and to zero.
#[cfg(target_arch = "x86_64")]
const MODES: [u32; 6] = [0x1f80, 0x9f80, 0x9fc0, 0x3f80, 0x5f80, 0x7f80];
/// The default; subnormal numbers flushed; rounding up, down and to zero.
#[cfg(target_arch = "aarch64")]
const MODES: [u32; 5] = [0, 1 << 24, 1 << 22, 2 << 22, 3 << 22];

/// Returns the mode that it replaces.
fn set_mode(mode: u32) -> u32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the modes are valid. This does to the test what a C library may do to any program.
    unsafe {
        let mut old = 0_u32;
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const mode);
        old & !0x3f
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        let old: u64;
        asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) u64::from(mode));
        old as u32
    }
}

/// Does all the work on a new thread in the mode `own`.
struct Pool {
    callers: u32,
    own: u32,
}

impl Threads for Pool {
    fn count(&self) -> usize {
        2
    }

    fn run(&self, _: usize, work: &(dyn Fn() + Sync)) {
        assert_eq!(set_mode(self.callers), self.callers, "new threads may inherit this mode");
        thread::scope(|scope| {
            scope.spawn(|| {
                set_mode(self.own);
                work();
                assert_eq!(set_mode(MODES[0]), self.own, "the pool's thread keeps its own");
            });
        });
    }
}

/// Of both passes, a merge and decoding, each large enough to wake a thread.
fn result_bits(pool: Pool, [q, k, v]: &[Array4<f32>; 3]) -> Vec<ArrayD<u32>> {
    let callers = pool.callers;
    let stream = &Stream::new(&Device::cpu_on(Arc::new(pool))).unwrap();
    let mut merged = Array4::<f32>::zeros(q.dim());
    let newest = q.slice(ndarray::s![.., ..16, .., ..]);

    set_mode(callers);
    let attention = Attention::new(q, k, v).dropout(Dropout::new(0.1, 1));
    let output = attention.forward(stream).unwrap();
    let gradients = attention.backward(stream, &output, q).unwrap();
    let part = Partial::with_state(&attention, &output.out, &output.state);
    merge(stream, &vec![part; 7], Forward::new(&mut merged)).unwrap();
    let decoding = Attention::new(newest, k, v).cached(CacheLayout::new());
    let decoded = decoding.forward(stream).unwrap();
    assert_eq!(set_mode(MODES[0]), callers, "the caller keeps its mode");

    let results = [output.out, output.lse, gradients.dq, gradients.dk, gradients.dv, decoded.out];
    let results = results.iter().map(|tensor| tensor.to_array::<f32>(stream).unwrap());
    results.chain([merged.into_dyn()]).map(|values| values.mapv(f32::to_bits)).collect()
}

#[test]
fn no_threads_mode_changes_a_bit_or_is_changed() {
    let mut random = Random::new(0);
    let mut inputs = [(); 3].map(|()| random.normals([1, 130, 8, 83]).mapv(|x| x as f32));
    // One column of subnormal values, and so of subnormal results.
    inputs[2].slice_mut(ndarray::s![.., .., .., 0]).mapv_inplace(|x| x * 1e-39);

    let default = MODES[0];
    let expected = result_bits(Pool { callers: default, own: default }, &inputs);
    assert!(expected[0].iter().any(|&bits| f32::from_bits(bits).is_subnormal()));
    for &mode in &MODES[1..] {
        for (callers, own) in [(mode, default), (default, mode)] {
            let got = result_bits(Pool { callers, own }, &inputs);
            assert!(got == expected, "the caller in {callers:#x}, the pool in {own:#x}");
        }
    }
}
