//! A block's LDS, with a record of who touched each dword since the last barrier.
//!
//! Lanes of one wave get no credit for running in step.

use crate::Fault;
use crate::banks::Access;
use crate::fault::{Result, fault};
use crate::memory::NAN_BYTE;

const NAN: u32 = u32::from_ne_bytes([NAN_BYTE; 4]);
const NOBODY: u16 = u16::MAX;
const SEVERAL: u16 = u16::MAX - 1;

/// Mirrors `include/hooks.h`.
#[repr(C)]
pub(crate) struct SharedLds {
    words: *const u32,
    is_shared: *const bool,
    count: u64,
}

pub(crate) struct Lds {
    words: Vec<u32>,
    writers: Vec<u16>,
    readers: Vec<u16>,
    /// The dwords that several threads have read, and none has written. Another read of those can
    /// neither be a race nor change the record, so kernels do it by themselves. Most reads are such.
    is_shared: Vec<bool>,
    /// The dwords that an asynchronous load has yet to fill.
    poisoned: Vec<bool>,
    /// Each thread's asynchronous loads in flight.
    in_flight: Vec<Vec<(u32, [u32; 4])>>,
    /// For each dword, its last writer and how often that thread had published its writes by then.
    last_writes: Vec<(u16, u32)>,
    publications: Vec<u32>,
    /// Those of the running wave, if bank conflicts are counted.
    pub accesses: Option<Vec<Access>>,
}

impl Lds {
    pub fn new(bytes: u32, threads: usize, counts_conflicts: bool) -> Self {
        let words = bytes as usize / 4;
        Self {
            words: vec![NAN; words],
            writers: vec![NOBODY; words],
            readers: vec![NOBODY; words],
            is_shared: vec![false; words],
            poisoned: vec![false; words],
            in_flight: vec![Vec::new(); threads],
            last_writes: vec![(NOBODY, 0); words],
            publications: vec![0; threads],
            accesses: counts_conflicts.then(Vec::new),
        }
    }

    /// Valid as long as `self`, whose vectors never grow.
    pub fn shared(&self) -> SharedLds {
        // Reads that are not seen here could not be counted.
        let count = if self.accesses.is_some() { 0 } else { self.words.len() as u64 };
        SharedLds { words: self.words.as_ptr(), is_shared: self.is_shared.as_ptr(), count }
    }

    pub fn check_size(&self, bytes: u32) -> Result<()> {
        match self.words.len() * 4 {
            size if bytes as usize <= size => Ok(()),
            size => Err(fault!(BadLaunch, "the source uses {bytes} bytes of LDS, not {size}")),
        }
    }

    #[inline(always)]
    pub fn read(&mut self, thread: u16, offset: u32, to: &mut [u32]) -> Result<()> {
        // Nearly every read has one of these sizes, and with the size known its loops are vectors.
        match to.len() {
            4 => self.read_words(thread, offset, &mut to[..4]),
            2 => self.read_words(thread, offset, &mut to[..2]),
            1 => self.read_words(thread, offset, &mut to[..1]),
            _ => self.read_words(thread, offset, to),
        }
    }

    #[inline(always)]
    fn read_words(&mut self, thread: u16, offset: u32, to: &mut [u32]) -> Result<()> {
        self.record(Access { thread, offset, words: to.len(), is_write: false });
        let (first, words) = (self.first_word(offset, to.len())?, to.len());
        only_by(thread, &self.writers[first..][..words], offset, ["reads", "wrote"])?;
        let records =
            self.readers[first..][..words].iter_mut().zip(&mut self.is_shared[first..][..words]);
        for ((reader, is_shared), &writer) in records.zip(&self.writers[first..][..words]) {
            *reader = if is_other(*reader, thread) { SEVERAL } else { thread };
            *is_shared = (*reader == SEVERAL) & (writer == NOBODY);
        }
        to.copy_from_slice(&self.words[first..][..words]);
        Ok(())
    }

    pub fn write(&mut self, thread: u16, offset: u32, from: &[u32]) -> Result<()> {
        self.record(Access { thread, offset, words: from.len(), is_write: true });
        match from.len() {
            4 => self.fill(thread, offset, &from[..4]),
            _ => self.fill(thread, offset, from),
        }
    }

    #[inline(always)]
    fn record(&mut self, access: Access) {
        self.accesses.iter_mut().for_each(|accesses| accesses.push(access));
    }

    #[inline(always)]
    fn fill(&mut self, thread: u16, offset: u32, from: &[u32]) -> Result<()> {
        let (first, words) = (self.first_word(offset, from.len())?, from.len());
        only_by(thread, &self.writers[first..][..words], offset, ["writes", "wrote"])?;
        only_by(thread, &self.readers[first..][..words], offset, ["writes", "read"])?;
        self.writers[first..][..words].fill(thread);
        self.last_writes[first..][..words].fill((thread, self.publications[usize::from(thread)]));
        self.words[first..][..words].copy_from_slice(from);
        Ok(())
    }

    /// The data may land at any time up to the wait, so both ends count as writes.
    pub fn write_async(&mut self, thread: u16, offset: u32, chunk: [u32; 4]) -> Result<()> {
        self.write(thread, offset, &[NAN; 4])?;
        self.poisoned[offset as usize / 4..][..4].fill(true);
        self.in_flight[usize::from(thread)].push((offset, chunk));
        Ok(())
    }

    pub fn wait(&mut self, thread: u16) -> Result<()> {
        while let Some((offset, chunk)) = self.in_flight[usize::from(thread)].pop() {
            self.poisoned[offset as usize / 4..][..4].fill(false);
            self.fill(thread, offset, &chunk)?;
        }
        Ok(())
    }

    /// Hopper's `fence.proxy.async`.
    pub fn publish(&mut self, thread: u16) {
        self.publications[usize::from(thread)] += 1;
    }

    /// A read by `wgmma`, which a barrier alone does not order after a write.
    pub fn read_published(&mut self, thread: u16, offset: u32, to: &mut [u32; 1]) -> Result<()> {
        self.read_words(thread, offset, to)?;
        match self.last_writes[offset as usize / 4] {
            (writer, count) if self.publications.get(usize::from(writer)) == Some(&count) => {
                Err(fault!(MissingWait, "thread {writer} has not published LDS offset {offset}"))
            }
            _ => Ok(()),
        }
    }

    pub fn pass_barrier(&mut self) {
        self.writers.fill(NOBODY);
        self.readers.fill(NOBODY);
        self.is_shared.fill(false);
    }

    /// A load still in flight would land in the next block's LDS.
    pub fn finish(&self) -> Result<()> {
        match self.in_flight.iter().position(|loads| !loads.is_empty()) {
            Some(thread) => Err(fault!(MissingWait, "thread {thread} ends with a load in flight")),
            None => Ok(()),
        }
    }

    #[inline(always)]
    fn first_word(&self, offset: u32, words: usize) -> Result<usize> {
        let (first, bytes) = (offset as usize / 4, words * 4);
        let is_filled = |poisoned: &[bool]| !poisoned.iter().fold(false, |any, &x| any | x);
        let poisoned = self.poisoned.get(first..).and_then(|rest| rest.get(..words));
        if offset as usize & (bytes - 1) == 0 && poisoned.is_some_and(is_filled) {
            Ok(first)
        } else {
            Err(self.bad_access(offset, bytes))
        }
    }

    #[cold]
    fn bad_access(&self, offset: u32, bytes: usize) -> Fault {
        let size = self.words.len() * 4;
        if offset as usize + bytes > size {
            fault!(OutOfBounds, "{bytes} bytes at LDS offset {offset} of {size}")
        } else if offset as usize & (bytes - 1) != 0 {
            fault!(Misaligned, "{bytes} bytes at LDS offset {offset}")
        } else {
            fault!(MissingWait, "LDS offset {offset} awaits an asynchronous load")
        }
    }
}

#[inline(always)]
fn is_other(user: u16, thread: u16) -> bool {
    (user != NOBODY) & (user != thread)
}

/// Fails if another thread is among the `users`. The `verbs` say what this one does and they did.
#[inline(always)]
fn only_by(thread: u16, users: &[u16], offset: u32, verbs: [&str; 2]) -> Result<()> {
    let has_other = users.iter().fold(false, |any, &user| any | is_other(user, thread));
    if has_other { Err(race(thread, users, offset, verbs)) } else { Ok(()) }
}

#[cold]
fn race(thread: u16, users: &[u16], offset: u32, [does, did]: [&str; 2]) -> Fault {
    let other = match users.iter().find(|&&user| is_other(user, thread)) {
        Some(&other) if other != SEVERAL => format!("thread {other}"),
        _ => "other threads".into(),
    };
    fault!(LdsRace, "{does} LDS offset {offset}, which {other} {did} with no barrier between")
}
