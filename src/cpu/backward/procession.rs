//! Keeps a head's spans in order at each tile, so that its sums do not depend on timing.
//!
//! Each span goes through the tiles from first to last, and may leave any out. It adds to one only
//! when no span that started earlier may still do so. The earliest thus never waits.

use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

#[derive(Default)]
pub struct Procession {
    state: Mutex<State>,
    way_cleared: Condvar,
}

#[derive(Default)]
struct State {
    joined: usize,
    /// The spans in progress, earliest first.
    members: SmallVec<[Member; 8]>,
}

struct Member {
    number: usize,
    /// From the next tile that it adds to, up to its last.
    ahead: Range<usize>,
    /// Waking threads is a system call, even if none waits.
    is_waiting: bool,
}

/// A span's membership, which ends when this is dropped.
pub struct Place<'p> {
    procession: &'p Procession,
    number: usize,
}

impl Procession {
    /// Behind all that have joined. Until it says otherwise, the span may add to any tile.
    pub fn join(&self) -> Place<'_> {
        let mut state = self.lock();
        let number = state.joined;
        state.joined += 1;
        state.members.push(Member { number, ahead: 0..usize::MAX, is_waiting: false });
        Place { procession: self, number }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake_if_cleared(&self, state: &State) {
        if (0..state.members.len()).any(|n| state.members[n].is_waiting && !state.is_held_up(n)) {
            self.way_cleared.notify_all();
        }
    }
}

impl State {
    fn index_of(&self, place: &Place) -> usize {
        self.members.partition_point(|member| member.number < place.number)
    }

    fn is_held_up(&self, index: usize) -> bool {
        let tile = self.members[index].ahead.start;
        self.members[..index].iter().any(|earlier| earlier.ahead.contains(&tile))
    }
}

impl Place<'_> {
    /// Promises to add to no tile outside `tiles`, of which the first is next.
    pub fn head_for(&self, tiles: Range<usize>) {
        let mut state = self.procession.lock();
        let index = state.index_of(self);
        state.members[index].ahead = tiles;
        self.procession.wake_if_cleared(&state);
    }

    /// Returns when the span may add to that tile.
    pub fn wait_for_turn(&self) {
        let waited = self.procession.way_cleared.wait_while(self.procession.lock(), |state| {
            let index = state.index_of(self);
            state.members[index].is_waiting = state.is_held_up(index);
            state.members[index].is_waiting
        });
        drop(waited);
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut state = self.procession.lock();
        let index = state.index_of(self);
        state.members.remove(index);
        self.procession.wake_if_cleared(&state);
    }
}

#[cfg(test)]
mod tests {
    use super::Procession;

    #[test]
    fn a_span_is_held_up_by_any_earlier_one_that_may_still_come_to_its_tile() {
        let procession = Procession::default();
        let [first, second, third] = [(); 3].map(|()| procession.join());
        let is_held_up = |place| {
            let state = procession.lock();
            state.is_held_up(state.index_of(place))
        };
        second.head_for(7..9);
        third.head_for(5..9);
        assert!(!is_held_up(&first) && is_held_up(&second) && is_held_up(&third));
        first.head_for(2..6);
        assert!(!is_held_up(&second) && is_held_up(&third));
        first.head_for(6..6);
        assert!(!is_held_up(&third));
        third.head_for(7..9);
        assert!(is_held_up(&third));
    }
}
