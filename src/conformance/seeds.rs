//! The seeds of the unit tests' sweeps.

use std::env;
use std::ops::Range;

/// `FLASH_ATTN_HIP_TEST_SEEDS=FIRST..END`, or else the first `count`.
pub fn seeds(count: u64) -> Range<u64> {
    let Ok(seeds) = env::var("FLASH_ATTN_HIP_TEST_SEEDS") else { return 0..count };
    let (first, end) = seeds.split_once("..").expect("the seeds are FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}
