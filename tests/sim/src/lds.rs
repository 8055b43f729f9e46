//! A block's LDS, with a record of who touched each dword since the last barrier.
//!
//! Lanes of one wave get no credit for running in step.

use std::ops::Range;

use crate::banks::Access;
use crate::fault::{Result, fault};
use crate::memory::NAN_BYTE;

const NAN: u32 = u32::from_ne_bytes([NAN_BYTE; 4]);
const NOBODY: u16 = u16::MAX;
const SEVERAL: u16 = u16::MAX - 1;

#[derive(Clone, Copy)]
struct Users {
    writer: u16,
    reader: u16,
}

const UNTOUCHED: Users = Users { writer: NOBODY, reader: NOBODY };

pub(crate) struct Lds {
    words: Vec<u32>,
    users: Vec<Users>,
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
            users: vec![UNTOUCHED; words],
            poisoned: vec![false; words],
            in_flight: vec![Vec::new(); threads],
            last_writes: vec![(NOBODY, 0); words],
            publications: vec![0; threads],
            accesses: counts_conflicts.then(Vec::new),
        }
    }

    pub fn check_size(&self, bytes: u32) -> Result<()> {
        match self.words.len() * 4 {
            size if bytes as usize <= size => Ok(()),
            size => Err(fault!(BadLaunch, "the source uses {bytes} bytes of LDS, not {size}")),
        }
    }

    #[inline(always)]
    pub fn read(&mut self, thread: u16, offset: u32, to: &mut [u32]) -> Result<()> {
        // Nearly every read has one of these sizes, and with the size known its loops unroll.
        match to.len() {
            4 => self.read_words(thread, offset, &mut to[..4]),
            2 => self.read_words(thread, offset, &mut to[..2]),
            _ => self.read_words(thread, offset, to),
        }
    }

    #[inline(always)]
    fn read_words(&mut self, thread: u16, offset: u32, to: &mut [u32]) -> Result<()> {
        self.record(Access { thread, offset, words: to.len(), is_write: false });
        let range = self.range(offset, to.len())?;
        for users in &mut self.users[range.clone()] {
            if users.writer != NOBODY && users.writer != thread {
                return Err(race("reads", offset, users.writer, "wrote"));
            }
            users.reader = if [NOBODY, thread].contains(&users.reader) { thread } else { SEVERAL };
        }
        to.copy_from_slice(&self.words[range]);
        Ok(())
    }

    pub fn write(&mut self, thread: u16, offset: u32, from: &[u32]) -> Result<()> {
        self.record(Access { thread, offset, words: from.len(), is_write: true });
        self.fill(thread, offset, from)
    }

    fn record(&mut self, access: Access) {
        self.accesses.iter_mut().for_each(|accesses| accesses.push(access));
    }

    fn fill(&mut self, thread: u16, offset: u32, from: &[u32]) -> Result<()> {
        let range = self.range(offset, from.len())?;
        for users in &mut self.users[range.clone()] {
            for (other, verb) in [(users.writer, "wrote"), (users.reader, "read")] {
                if other != NOBODY && other != thread {
                    return Err(race("writes", offset, other, verb));
                }
            }
            users.writer = thread;
        }
        self.last_writes[range.clone()].fill((thread, self.publications[usize::from(thread)]));
        self.words[range].copy_from_slice(from);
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
        self.users.fill(UNTOUCHED);
    }

    /// A load still in flight would land in the next block's LDS.
    pub fn finish(&self) -> Result<()> {
        match self.in_flight.iter().position(|loads| !loads.is_empty()) {
            Some(thread) => Err(fault!(MissingWait, "thread {thread} ends with a load in flight")),
            None => Ok(()),
        }
    }

    #[inline(always)]
    fn range(&self, offset: u32, words: usize) -> Result<Range<usize>> {
        let (first, bytes, size) = (offset as usize / 4, words * 4, self.words.len() * 4);
        if offset as usize + bytes > size {
            Err(fault!(OutOfBounds, "{bytes} bytes at LDS offset {offset} of {size}"))
        } else if offset as usize & (bytes - 1) != 0 {
            Err(fault!(Misaligned, "{bytes} bytes at LDS offset {offset}"))
        } else if self.poisoned[first..first + words].iter().fold(false, |any, &x| any | x) {
            Err(fault!(MissingWait, "LDS offset {offset} awaits an asynchronous load"))
        } else {
            Ok(first..first + words)
        }
    }
}

#[cold]
fn race(action: &str, offset: u32, other: u16, verb: &str) -> crate::Fault {
    let other = if other == SEVERAL { "other threads".into() } else { format!("thread {other}") };
    fault!(LdsRace, "{action} LDS offset {offset}, which {other} {verb} with no barrier between")
}
