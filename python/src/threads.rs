//! The threads of calls on the CPU: PyTorch's own where that is safe, or else a pool of ours.

use std::any::Any;
use std::ffi::{c_uint, c_void};
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{env, mem, process, thread};

use flash_attn_hip::{Device, SpareThreads, Threads, gomp_parallel};
use pyo3::Python;
use rayon::ThreadPool;

static IMPORTED_BY: OnceLock<u32> = OnceLock::new();

pub fn note_import() {
    IMPORTED_BY.get_or_init(process::id);
}

/// The CPU, with as many threads as PyTorch has, if it is loaded.
pub fn cpu(_gil: Python, pytorch_threads: Option<usize>) -> Device {
    type Key = (u32, Option<usize>);
    // Locked only under the GIL, which a fork holds too.
    static LATEST: Mutex<Option<(Key, Device)>> = Mutex::new(None);
    let mut latest = LATEST.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (process::id(), pytorch_threads);
    match &*latest {
        Some((known, device)) if *known == key => return device.clone(),
        // The parent's threads are gone, and may have left the pool locked.
        Some(((owner, _), _)) if *owner != key.0 => mem::forget(latest.take()),
        _ => {}
    }
    let wanted = pytorch_threads.unwrap_or_else(default_count);
    // The caller is one of the threads.
    let count = 1 + SpareThreads::room_for(wanted.saturating_sub(1));
    let open_mp = pytorch_threads.filter(|_| count == wanted).and_then(OpenMp::find);
    let threads = Arc::new(LazyPool { count, open_mp, helpers: OnceLock::new() });
    latest.insert((key, Device::cpu_on(threads))).1.clone()
}

fn default_count() -> usize {
    let setting = |name| env::var(name).ok()?.parse::<NonZero<usize>>().ok();
    let count = setting("RAYON_NUM_THREADS").or_else(|| setting("OMP_NUM_THREADS"));
    count.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZero::get)
}

/// Starts its threads when a call first needs them.
struct LazyPool {
    count: usize,
    open_mp: Option<OpenMp>,
    helpers: OnceLock<Helpers>,
}

/// The threads beside the caller's.
enum Helpers {
    OfPyTorch(OpenMp),
    Ours(ThreadPool),
    None,
}

impl LazyPool {
    fn start(&self) -> Helpers {
        // libgomp ends the process if it is refused a thread, so these also try on its behalf.
        let threads = SpareThreads::start(self.count - 1);
        match self.open_mp.filter(|_| threads.count() == self.count - 1) {
            Some(open_mp) => Helpers::OfPyTorch(open_mp),
            None => threads.into_pool().map_or(Helpers::None, Helpers::Ours),
        }
    }
}

impl Threads for LazyPool {
    fn count(&self) -> usize {
        self.count
    }

    fn run(&self, count: usize, work: &(dyn Fn() + Sync)) {
        match self.helpers.get_or_init(|| self.start()) {
            Helpers::OfPyTorch(open_mp) => open_mp.run(work),
            Helpers::Ours(pool) => pool.run(count, work),
            Helpers::None => work(),
        }
    }
}

/// `GOMP_parallel`, which LLVM's and Intel's runtimes export too.
type Parallel =
    unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// PyTorch's threads. They spin for milliseconds after each operation, and would take that time
/// from a second pool.
#[derive(Clone, Copy)]
struct OpenMp {
    parallel: Parallel,
    count: usize,
}

impl OpenMp {
    fn find(count: usize) -> Option<Self> {
        // A fork has left PyTorch's threads behind.
        if IMPORTED_BY.get() != Some(&process::id()) {
            return None;
        }
        // SAFETY: a symbol of that name has this signature, and PyTorch is never unloaded.
        let parallel = unsafe { mem::transmute::<*mut c_void, Option<Parallel>>(gomp_parallel())? };
        Some(Self { parallel, count })
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        struct Region<'a> {
            work: &'a (dyn Fn() + Sync),
            panic: Mutex<Option<Box<dyn Any + Send>>>,
        }
        unsafe extern "C" fn enter(region: *mut c_void) {
            // SAFETY: this is the region below, which outlives all the threads' calls.
            let Region { work, panic } = unsafe { &*region.cast() };
            if let Err(payload) = catch_unwind(AssertUnwindSafe(work)) {
                *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
        }
        let mut region = Region { work, panic: Mutex::default() };
        // Always the whole team, since libgomp ends the threads that a smaller one leaves out.
        // SAFETY: `enter` takes a `Region`, and the call returns when all threads have left it.
        unsafe { (self.parallel)(enter, (&raw mut region).cast(), self.count as c_uint, 0) };
        if let Some(payload) = region.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(payload);
        }
    }
}
