//! Limits on a process.

use flash_attn_hip::code_objects;

/// Shell commands that ask for 64 threads, and then leave room for none, or for a few.
pub fn against_threads() -> Vec<String> {
    let kernels = code_objects().iter().map(|object| object.bytes.len()).sum::<usize>() >> 10;
    let limits = [
        format!("ulimit -v {}", kernels + 120_000),
        format!("ulimit -v {}", kernels + 500_000),
        "ulimit -d 60000".into(),
        // The system refuses each thread, as under `ulimit -u`, which does not hold for root.
        format!("export RUST_MIN_STACK={}", 1_u64 << 60),
    ];
    // A backtrace that cannot be allocated would hang the process.
    limits.map(|limit| format!("export RAYON_NUM_THREADS=64 RUST_BACKTRACE=0; {limit}")).into()
}
