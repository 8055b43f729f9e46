//! Devices, streams and events.
//!
//! Work runs as late as HIP allows: only when something waits for it. A missing dependency between
//! streams, or memory freed under a kernel, therefore shows every time.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::fault::{Result, fault};
use crate::{Chip, Fault, Function, Launch, Memory, Module};

pub(crate) type Handle = usize;

pub(crate) struct Device {
    pub chip: Chip,
    pub memory: Memory,
    /// As on a GPU, a fault in queued work fails everything after it.
    fault: Option<Fault>,
}

pub(crate) enum Work {
    Launch(Launch),
    Fill { address: usize, bytes: usize, value: u8 },
    Copy { to: usize, from: usize, bytes: usize },
    Free { address: usize },
    Reach(Mark),
    WaitFor(Mark),
}

/// A place in a stream, and when it was reached.
#[derive(Clone)]
pub(crate) struct Mark {
    pub stream: Handle,
    reached: Arc<OnceLock<Instant>>,
}

struct Stream {
    device: usize,
    queue: VecDeque<Work>,
    /// A destroyed stream still finishes its work.
    destroyed: bool,
}

/// The handles below the number of devices are their default streams.
pub(crate) struct Runtime {
    pub devices: Vec<Device>,
    streams: HashMap<Handle, Stream>,
    pub events: HashMap<Handle, Option<Mark>>,
    pub modules: HashMap<Handle, (usize, Arc<Module>)>,
    pub functions: HashMap<Handle, (usize, Function)>,
    /// For each module and function of HIP, where the caller has the module's image.
    pub images: HashMap<Handle, usize>,
    pub capture: Option<Capture>,
    last_handle: Handle,
}

/// Only the rules of a capture are modelled: its work is queued as ever.
pub(crate) struct Capture {
    pub stream: Handle,
    pub is_spoiled: bool,
}

impl Runtime {
    pub fn new(chips: Vec<Chip>) -> Self {
        let device = |chip| Device { chip, memory: Memory::default(), fault: None };
        Self {
            streams: (0..chips.len()).map(|device| (device, Stream::new(device))).collect(),
            // Real runtimes reserve the stream handles 1 and 2.
            last_handle: chips.len().max(2),
            devices: chips.into_iter().map(device).collect(),
            events: HashMap::new(),
            modules: HashMap::new(),
            functions: HashMap::new(),
            images: HashMap::new(),
            capture: None,
        }
    }

    /// The allocations, streams, events and modules that a program has yet to release.
    pub fn live_objects(&self) -> usize {
        let allocations: usize = self.devices.iter().map(|x| x.memory.allocation_count()).sum();
        let streams = self.streams.values().filter(|stream| !stream.destroyed).count();
        allocations + (streams - self.devices.len()) + self.events.len() + self.modules.len()
    }

    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn create_stream(&mut self, device: usize) -> Handle {
        let handle = self.new_handle();
        self.streams.insert(handle, Stream::new(device));
        handle
    }

    pub fn destroy_stream(&mut self, handle: Handle) {
        self.streams.entry(handle).and_modify(|stream| stream.destroyed = true);
    }

    /// The stream that a program means by `handle`, which must belong to the current `device`.
    pub fn stream(&self, handle: Handle, device: usize) -> Result<Handle> {
        let handle = if handle == 0 { device } else { handle };
        match self.streams.get(&handle).filter(|stream| !stream.destroyed) {
            Some(stream) if stream.device == device => Ok(handle),
            Some(_) => Err(fault!(BadHandle, "the stream is not of the current device, {device}")),
            None => Err(fault!(BadHandle, "there is no stream {handle}")),
        }
    }

    pub fn push(&mut self, stream: Handle, work: Work) {
        self.streams.get_mut(&stream).expect("the stream was checked").queue.push_back(work);
    }

    pub fn mark(&mut self, stream: Handle) -> Mark {
        let mark = Mark { stream, reached: Arc::default() };
        self.push(stream, Work::Reach(mark.clone()));
        mark
    }

    pub fn event(&self, handle: Handle) -> Result<Mark> {
        let mark = self.events.get(&handle).cloned().flatten();
        mark.ok_or_else(|| fault!(BadHandle, "event {handle} is dead or was never recorded"))
    }

    /// Runs the mark's stream up to it.
    pub fn reach(&mut self, mark: &Mark) -> Result<Instant> {
        loop {
            if let Some(&time) = mark.reached.get() {
                return Ok(time);
            }
            let stream = self.streams.get_mut(&mark.stream).expect("it has work");
            let (device, work) = (stream.device, stream.queue.pop_front());
            if let Some(fault) = &self.devices[device].fault {
                return Err(fault.clone());
            }
            if let Err(fault) = self.perform(device, work.expect("the mark is still queued")) {
                self.devices[device].fault = Some(fault);
            }
        }
    }

    pub fn drain(&mut self, stream: Handle) -> Result<()> {
        let end = self.mark(stream);
        self.reach(&end).map(drop)
    }

    pub fn drain_device(&mut self, device: usize) -> Result<()> {
        let streams = self.streams.iter().filter(|(_, stream)| stream.device == device);
        let mut handles: Vec<_> = streams.map(|(&handle, _)| handle).collect();
        // The newest first: the order least likely to hide a missing dependency.
        handles.sort_unstable();
        handles.into_iter().rev().try_for_each(|stream| self.drain(stream))?;
        self.streams.retain(|_, stream| !stream.destroyed || !stream.queue.is_empty());
        Ok(())
    }

    fn perform(&mut self, device: usize, work: Work) -> Result<()> {
        let memory = &mut self.devices[device].memory;
        match work {
            Work::Launch(launch) => launch.run(memory)?,
            Work::Fill { address, bytes, value } => memory.fill(address, bytes, value)?,
            Work::Copy { to, from, bytes } => memory.copy(to, from, bytes)?,
            Work::Free { address } if memory.free(address) => {}
            Work::Free { address } => {
                return Err(fault!(BadHandle, "{address:#x} is not allocated"));
            }
            Work::Reach(mark) => _ = mark.reached.set(Instant::now()),
            Work::WaitFor(mark) => _ = self.reach(&mark)?,
        }
        Ok(())
    }
}

impl Stream {
    fn new(device: usize) -> Self {
        Self { device, queue: VecDeque::new(), destroyed: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;

    fn runtime() -> Runtime {
        Runtime::new(["gfx90a", "gfx950"].map(|arch| Chip::new(arch).unwrap()).into())
    }

    #[test]
    fn a_stream_runs_only_when_something_waits_for_it() {
        let mut runtime = runtime();
        let [first, second] = [0, 0].map(|device| runtime.create_stream(device));
        let mark = runtime.mark(first);
        runtime.drain(second).unwrap();
        assert!(mark.reached.get().is_none());
        runtime.push(second, Work::WaitFor(mark.clone()));
        runtime.drain(second).unwrap();
        assert!(mark.reached.get().is_some());
    }

    #[test]
    fn memory_freed_under_queued_work_fails_the_device_for_good() {
        let mut runtime = runtime();
        let address = runtime.devices[0].memory.allocate(64).unwrap();
        runtime.push(0, Work::Fill { address, bytes: 64, value: 0 });
        runtime.devices[0].memory.free(address);
        for _ in 0..2 {
            assert_eq!(runtime.drain(0).unwrap_err().kind, Kind::OutOfBounds);
        }
        runtime.drain(1).unwrap();
    }

    #[test]
    fn a_stream_needs_its_own_device_to_be_current() {
        let mut runtime = runtime();
        let stream = runtime.create_stream(1);
        assert_eq!(runtime.stream(stream, 1).unwrap(), stream);
        assert_eq!(runtime.stream(stream, 0).unwrap_err().kind, Kind::BadHandle);
    }
}
