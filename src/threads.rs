//! The threads that calls on the CPU run on.

use std::panic::catch_unwind;
use std::sync::Arc;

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

/// The `rayon` pool that the caller is in, or else the global one.
pub(crate) struct CurrentPool;

impl Threads for CurrentPool {
    fn count(&self) -> usize {
        // `rayon` panics if the system refuses it threads. One worker needs no pool.
        catch_unwind(rayon::current_num_threads).unwrap_or(1)
    }

    fn run(&self, count: usize, work: &(dyn Fn() + Sync)) {
        rayon::in_place_scope(|scope| join_in(scope, count, work));
    }
}

fn join_in<'a>(scope: &rayon::Scope<'a>, count: usize, work: &'a (dyn Fn() + Sync)) {
    (1..count).for_each(|_| scope.spawn(move |_| work()));
    work();
}
