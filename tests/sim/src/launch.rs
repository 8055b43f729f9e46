//! Runs a grid of blocks on the host's cores.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

use crate::banks::Cycles;
use crate::fault::{Result, log};
use crate::host_code::Entry;
use crate::stack::LaneStack;
use crate::table::Vendor;
use crate::{Chip, Memory, block};

const CONFLICTS_LOG: &str = "FLASH_SIM_CONFLICTS";

/// For tests of the plan, whose calls are too large to simulate; and for Windows, where the kernels
/// are not built for the host.
pub(crate) static SKIPS_KERNELS: AtomicBool = AtomicBool::new(cfg!(windows));

/// Mapping a stack costs more than a small block's whole run.
static SPARE_STACKS: Mutex<Vec<Vec<LaneStack>>> = Mutex::new(Vec::new());

/// One launch of a kernel that was built for the host.
pub struct Launch {
    pub(crate) symbol: String,
    /// `None` if the launch is only logged.
    pub(crate) entry: Option<Entry>,
    pub(crate) chip: Chip,
    pub(crate) grid: [u32; 3],
    pub(crate) threads: u32,
    pub(crate) lds_bytes: u32,
    pub(crate) argument: Vec<u8>,
}

impl Launch {
    /// Runs every block, or stops at a fault.
    pub fn run(&self, memory: &Memory) -> Result<()> {
        let name = format!("{} on {}", self.symbol, self.chip.arch);
        let blocks = self.grid.iter().map(|&size| u64::from(size)).product::<u64>();
        log("FLASH_SIM_LAUNCHES", format_args!("{name}, {blocks} blocks"));
        if self.entry.is_none() {
            return Ok(());
        }
        let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
        let next = AtomicU64::new(0);
        let counts = self.chip.vendor == Vendor::Amd && std::env::var_os(CONFLICTS_LOG).is_some();
        let work = || {
            let result = self.run_blocks(memory, &next, blocks, counts);
            result.inspect_err(|_| next.store(blocks, Ordering::Relaxed))
        };
        let mut cycles = Cycles::default();
        let result = thread::scope(|scope| {
            let workers: Vec<_> =
                (0..cores.min(blocks).min(16)).map(|_| scope.spawn(work)).collect();
            let mut results = workers.into_iter().map(|x| x.join().expect("workers do not panic"));
            results.try_for_each(|result| result.map(|own| cycles += own))
        });
        if counts {
            let Cycles { needed, lost } = cycles;
            log(CONFLICTS_LOG, format_args!("{name}: {needed} LDS cycles, and {lost} lost"));
        }
        result.map_err(|fault| fault.within(format_args!("{name}")))
    }

    fn run_blocks(
        &self,
        memory: &Memory,
        next: &AtomicU64,
        blocks: u64,
        counts_conflicts: bool,
    ) -> Result<Cycles> {
        let spare = || SPARE_STACKS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut stacks = spare().pop().unwrap_or_default();
        while stacks.len() < self.threads as usize {
            stacks.push(LaneStack::new(stacks.len())?);
        }
        let [width, height, _] = self.grid.map(u64::from);
        let mut cycles = Cycles::default();
        let result = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&n| n < blocks)
            .map(|n| [n % width, n / width % height, n / width / height].map(|i| i as u32))
            .try_for_each(|index| {
                block::run(self, memory, index, &mut stacks, counts_conflicts)
                    .map(|own| cycles += own)
            });
        spare().push(stacks);
        result.map(|()| cycles)
    }
}
