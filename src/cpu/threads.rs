//! Shares work among the threads of the current `rayon` pool.

use std::panic::catch_unwind;
use std::sync::{Condvar, Mutex, PoisonError};

use crate::problem::Problem;

/// The multiply-adds of one product that take about as long as waking a thread.
const WORK_PER_THREAD: usize = 1 << 20;

pub fn available() -> usize {
    // `rayon` panics if the system refuses it threads. One worker needs no pool.
    catch_unwind(rayon::current_num_threads).unwrap_or(1)
}

pub fn worth_waking(problem: &Problem) -> usize {
    // Loading a key costs about as much as multiplying it by a vector of queries.
    let factors =
        [problem.batch, problem.heads, problem.queries + 16, problem.keys, problem.head_dim];
    match factors.into_iter().fold(1, usize::saturating_mul) / WORK_PER_THREAD {
        0 | 1 => 1,
        wanted => wanted.min(available()),
    }
}

/// Gives each item to whichever worker is free, the first of which runs on the calling thread.
///
/// Items start in order, so `work` may wait for an earlier item if it never calls into `rayon`.
pub fn share<Worker: Send, Item>(
    workers: &mut [Worker],
    items: impl Iterator<Item = Item> + Send,
    work: impl Fn(&mut Worker, Item) + Sync,
) {
    let items = Mutex::new(items);
    let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = &|worker: &mut Worker| {
        while let Some(item) = next() {
            work(worker, item);
        }
    };
    match workers {
        [] => {}
        [only] => drain(only),
        [first, others @ ..] => rayon::in_place_scope(|scope| {
            for worker in others {
                scope.spawn(move |_| drain(worker));
            }
            drain(first);
        }),
    }
}

/// A value that threads update in a fixed order, so that its rounding does not depend on timing.
pub struct InTurns<T> {
    /// The next turn, and the value.
    state: Mutex<(usize, T)>,
    turn_ended: Condvar,
}

impl<T> InTurns<T> {
    pub fn new(value: T) -> Self {
        Self { state: Mutex::new((0, value)), turn_ended: Condvar::new() }
    }

    /// Waits until the turns from 0 up to `turn` have been taken, and takes that one.
    pub fn update(&self, turn: usize, update: impl FnOnce(&mut T)) {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let state = self.turn_ended.wait_while(state, |(next, _)| *next != turn);
        let (next, value) = &mut *state.unwrap_or_else(PoisonError::into_inner);
        *next += 1;
        self.turn_ended.notify_all();
        update(value);
    }

    /// The value. The next turn is 0 again.
    pub fn restart(&mut self) -> &mut T {
        let (next, value) = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        *next = 0;
        value
    }
}
