//! Runs one block: each wave in turn up to the next barrier, each lane in turn up to the next
//! instruction that the wave executes together.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::banks::{self, Cycles};
use crate::fault::{Result, fault};
use crate::fiber::Fiber;
use crate::instructions::Instruction;
use crate::lane::{self, Lane, Stop};
use crate::lds::{Lds, SharedLds};
use crate::stack::LaneStack;
use crate::{Fault, Launch, Memory, instructions};

const WARPGROUP_WAVES: usize = 4;

/// The loads and stores of all lanes of all finished blocks: a measure of work.
pub(crate) static GLOBAL_ACCESSES: AtomicU64 = AtomicU64::new(0);

/// What the lanes of a block share.
pub(crate) struct Block<'a> {
    pub launch: &'a Launch,
    pub memory: &'a Memory,
    pub index: [u32; 3],
    pub lds: RefCell<Lds>,
    pub shared_lds: SharedLds,
    /// The allocations of the last few accesses, which are searched first.
    recent: [Cell<(usize, usize)>; 4],
    pub fault: Cell<Option<Fault>>,
    pub global_accesses: Cell<u64>,
    lds_cycles: RefCell<Cycles>,
    /// Where `run_wave` waits while lanes run.
    pub scheduler: Fiber,
}

/// Borrows one of `stacks` for each thread.
pub(crate) fn run(
    launch: &Launch,
    memory: &Memory,
    index: [u32; 3],
    stacks: &mut [LaneStack],
    counts_conflicts: bool,
) -> Result<Cycles> {
    let threads = launch.threads as usize;
    let lds = RefCell::new(Lds::new(launch.lds_bytes, threads, counts_conflicts));
    let shared_lds = lds.borrow().shared();
    let block = Block {
        launch,
        memory,
        index,
        lds,
        shared_lds,
        recent: Default::default(),
        fault: Cell::new(None),
        global_accesses: Cell::new(0),
        lds_cycles: RefCell::default(),
        scheduler: Fiber::default(),
    };
    let result = block.run_waves(&lane::start(&block, &mut stacks[..threads]));
    result.map_err(|fault| fault.within(format_args!("block {index:?}")))?;
    GLOBAL_ACCESSES.fetch_add(block.global_accesses.get(), Ordering::Relaxed);
    Ok(block.lds_cycles.take())
}

impl Block<'_> {
    /// Fails unless one allocation holds the whole access.
    #[inline(always)]
    pub fn check_global(&self, address: usize, bytes: usize) -> Result<()> {
        let holds = |(start, end)| start <= address && address.saturating_add(bytes) <= end;
        if !self.recent.iter().any(|range| holds(range.get())) {
            let found = self.memory.holding(address, bytes)?;
            self.recent.iter().fold((found.start, found.end), |newer, range| range.replace(newer));
        }
        Ok(())
    }

    fn run_waves(&self, lanes: &[Lane]) -> Result<()> {
        loop {
            let waves = lanes.chunks(self.launch.chip.wave_size);
            let runs = waves.map(|wave| self.run_wave(wave));
            let (stops, products): (Vec<_>, Vec<_>) = runs.collect::<Result<_>>()?;
            let is_alike = |waves: &[_]| waves.iter().all(|wave| *wave == waves[0]);
            if let Some(group) = products.chunks(WARPGROUP_WAVES).position(|x| !is_alike(x)) {
                return Err(fault!(DivergentWave, "warpgroup {group} issues unequal products"));
            }
            if let Some(wave) = stops.iter().position(|&stop| stop != stops[0]) {
                return Err(divergence("wave", stops[0], wave, stops[wave]));
            }
            if stops[0] == Stop::End {
                return self.lds.borrow().finish();
            }
            self.lds.borrow_mut().pass_barrier();
        }
    }

    /// Returns at a barrier or at the end, with the descriptors of each `wgmma` on the way.
    fn run_wave(&self, lanes: &[Lane]) -> Result<(Stop, Vec<[u32; 4]>)> {
        let (mut operands, mut products) = (Vec::with_capacity(lanes.len()), Vec::new());
        loop {
            let mut common = None;
            operands.clear();
            // SAFETY: `run` has just started these lanes, and a `Launch` holds a connected kernel.
            unsafe { lane::run_to_next_stop(lanes) };
            self.fault.take().map_or(Ok(()), Err)?;
            for (lane, Lane { stop, registers, .. }) in lanes.iter().enumerate() {
                let (stop, registers) = (stop.get(), registers.get());
                match *common.get_or_insert(stop) {
                    // SAFETY: these are null or on the lane's own stack, and are used only before
                    // it resumes.
                    first if first == stop => operands.extend(unsafe { registers.as_mut() }),
                    first => return Err(divergence("lane", first, lane, stop)),
                }
            }
            if let Some(accesses) = &mut self.lds.borrow_mut().accesses {
                *self.lds_cycles.borrow_mut() += banks::cycles(&self.launch.chip, accesses);
                accesses.clear();
            }
            match common.unwrap_or(Stop::End) {
                Stop::Instruction(instruction) => {
                    instructions::execute(instruction, &self.launch.chip, &mut operands)?;
                    if instruction == Instruction::Wgmma {
                        products.push(std::array::from_fn(|word| operands[0].a[word]));
                    }
                }
                stop => return Ok((stop, products)),
            }
        }
    }
}

fn divergence(unit: &str, first: Stop, other: usize, stop: Stop) -> Fault {
    let message = format!("{unit} 0 is at {first:?}, but {unit} {other} is at {stop:?}");
    if [first, stop].iter().any(|stop| matches!(stop, Stop::Barrier { .. })) {
        fault!(DivergentBarrier, "{message}")
    } else {
        fault!(DivergentWave, "{message}")
    }
}
