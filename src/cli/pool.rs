//! The threads of the commands that use `rayon` directly.

use std::num::NonZero;

use rayon::ThreadPoolBuilder;

use crate::cli::failure::{Failure, Result};
use crate::device::threads::CurrentPool;
use crate::machine::gpus;

/// Starts the global pool: with exactly the threads of `--threads`, or else with those to be had.
pub fn start(threads: Option<NonZero<usize>>) -> Result<()> {
    if !CurrentPool::start(threads) {
        let alone = ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global();
        alone.map_err(|error| Failure::System(format!("cannot start a thread pool: {error}")))?;
    }
    match (threads, rayon::current_num_threads()) {
        (Some(wanted), started) if started < wanted.get() => Err(Failure::System(format!(
            "cannot start {wanted} threads; pass --threads {started}, or {}",
            gpus::system().raise_thread_limits()
        ))),
        _ => Ok(()),
    }
}
