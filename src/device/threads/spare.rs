//! Starts as many threads as the process's limits allow.
//!
//! `rayon` gives up on a whole pool if one of its threads is refused, and for the global pool that
//! is final: every later use panics. So the threads are started first, and a pool is then made of
//! those that there are.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::{io, iter};

use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

use crate::machine::process;

/// Threads that wait to become a pool. Not a part of the stable API.
pub struct SpareThreads(Vec<(Sender<ThreadBuilder>, JoinHandle<()>)>);

impl SpareThreads {
    /// `wanted`, halved until so many threads would leave half of the memory that the process's
    /// limits still allow. Threads that took it all would make the next small allocation abort.
    pub fn room_for(wanted: usize) -> usize {
        let fits = |count: &usize| process::has_room_for_threads(count.saturating_mul(2));
        let counts = iter::successors(Some(wanted), |count| Some(count / 2));
        counts.take_while(|&count| count > 0).find(fits).unwrap_or(0)
    }

    /// Starts up to `wanted`, and perhaps none.
    pub fn start(wanted: usize) -> Self {
        let start = |_| {
            let (sender, receiver) = mpsc::channel();
            let wait = move || receiver.recv().map_or((), ThreadBuilder::run);
            Some((sender, thread::Builder::new().spawn(wait).ok()?))
        };
        Self((0..Self::room_for(wanted.min(rayon::max_num_threads()))).map_while(start).collect())
    }

    /// How many have started.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// `None` without a thread.
    pub fn into_pool(mut self) -> Option<ThreadPool> {
        self.employ(|pool, spawn| pool.spawn_handler(spawn).build())
    }

    /// Does nothing without a thread, or if there is a global pool already.
    pub(super) fn into_global_pool(mut self) {
        self.employ(|pool, spawn| pool.spawn_handler(spawn).build_global());
    }

    fn employ<T>(
        &mut self,
        build: impl FnOnce(ThreadPoolBuilder, Spawn) -> Result<T, ThreadPoolBuildError>,
    ) -> Option<T> {
        // To `rayon`, a count of 0 asks for the default.
        let pool =
            (self.count() > 0).then(|| ThreadPoolBuilder::new().num_threads(self.count()))?;
        let spawn = &mut |work| {
            let is_sent = self.0.pop().is_some_and(|(sender, _)| sender.send(work).is_ok());
            if is_sent { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
        };
        build(pool, spawn).ok()
    }
}

type Spawn<'a> = &'a mut dyn FnMut(ThreadBuilder) -> io::Result<()>;

/// Waits for the threads that no pool has taken to end, so that others can start in their place.
impl Drop for SpareThreads {
    fn drop(&mut self) {
        for (sender, thread) in self.0.drain(..) {
            drop(sender);
            // Such a thread has run nothing that could panic.
            let _ = thread.join();
        }
    }
}
