//! The threads that calls on the CPU run on.

mod spare;

use std::num::NonZero;
use std::panic::catch_unwind;
use std::sync::{Arc, OnceLock};
use std::{env, thread};

pub use spare::SpareThreads;

/// A thread pool for [`Device::cpu_on`](crate::Device::cpu_on). Sharing a framework's own pool keeps
/// two sets of threads from competing for the cores.
///
/// Results do not depend on how many threads there are, or on how many of them really run.
pub trait Threads: Send + Sync {
    /// How many threads a call may use, the caller's included. A device asks once.
    fn count(&self) -> usize;

    /// Calls `work` on about `count` threads at once, and returns when all those calls have. Any
    /// number is correct. `work` never calls this again.
    fn run(&self, count: usize, work: &(dyn Fn() + Sync));
}

impl Threads for rayon::ThreadPool {
    fn count(&self) -> usize {
        self.current_num_threads()
    }

    fn run(&self, count: usize, work: &(dyn Fn() + Sync)) {
        self.in_place_scope(|scope| join_in(scope, count, work));
    }
}

/// Threads whose count cannot change between the sizing of a workspace and its use.
#[derive(Clone)]
pub(crate) struct Counted(usize, Arc<dyn Threads>);

impl Counted {
    pub fn new(threads: Arc<dyn Threads>) -> Self {
        Self(threads.count().max(1), threads)
    }
}

impl Threads for Counted {
    fn count(&self) -> usize {
        self.0
    }

    fn run(&self, count: usize, work: &(dyn Fn() + Sync)) {
        self.1.run(count, work);
    }
}

/// The `rayon` pool that the caller is in, or else the global one, or else the caller alone.
pub(crate) struct CurrentPool;

impl CurrentPool {
    /// Whether there is one. The first call from outside a pool starts the global one, unless the
    /// program has done so, with as many of `wanted` threads as it can. `None` is `rayon`'s default.
    pub fn start(wanted: Option<NonZero<usize>>) -> bool {
        static HAS_GLOBAL_POOL: OnceLock<bool> = OnceLock::new();
        let start_global_pool = || {
            let wanted = wanted
                .or_else(|| env::var("RAYON_NUM_THREADS").ok()?.parse().ok())
                .or_else(|| thread::available_parallelism().ok());
            let threads = SpareThreads::start(wanted.map_or(1, NonZero::get));
            let has_threads = threads.count() > 0;
            threads.into_global_pool();
            // `rayon` panics if the program's own attempt at a global pool has failed.
            has_threads && catch_unwind(rayon::current_num_threads).is_ok()
        };
        rayon::current_thread_index().is_some() || *HAS_GLOBAL_POOL.get_or_init(start_global_pool)
    }
}

impl Threads for CurrentPool {
    fn count(&self) -> usize {
        if Self::start(None) { rayon::current_num_threads() } else { 1 }
    }

    fn run(&self, count: usize, work: &(dyn Fn() + Sync)) {
        if Self::start(None) {
            rayon::in_place_scope(|scope| join_in(scope, count, work));
        } else {
            work();
        }
    }
}

fn join_in<'a>(scope: &rayon::Scope<'a>, count: usize, work: &'a (dyn Fn() + Sync)) {
    (1..count).for_each(|_| scope.spawn(move |_| work()));
    work();
}
