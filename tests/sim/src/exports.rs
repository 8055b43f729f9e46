//! The C functions of HIP 6 that the library calls. `FLASH_SIM_ARCHS` lists the devices.
//!
//! # Safety
//!
//! Each function asks of its pointers what `hip_runtime_api.h` asks.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::ptr::with_exposed_provenance_mut;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{env, slice};

use crate::fault::fault;
use crate::runtime::{Handle, Runtime, Work};
use crate::{Chip, Fault, Module};

type Status = c_int;
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;

/// An error that a correct program can meet, or a fault.
enum Failure {
    Status(Status),
    Fault(Fault),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

thread_local! {
    static DEVICE: Cell<usize> = const { Cell::new(0) };
    static LAST_ERROR: Cell<Status> = const { Cell::new(0) };
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
    static BLOCKING_CALLS: Cell<u64> = const { Cell::new(0) };
}

/// Runs a call with the runtime and the thread's current device.
fn call(body: impl FnOnce(&mut Runtime, usize) -> Result<(), Failure>) -> Status {
    static RUNTIME: LazyLock<Mutex<Runtime>> = LazyLock::new(|| {
        let archs = env::var("FLASH_SIM_ARCHS").unwrap_or_default();
        Mutex::new(Runtime::new(archs.split(',').filter_map(Chip::new).collect()))
    });
    let mut runtime = RUNTIME.lock().unwrap_or_else(PoisonError::into_inner);
    let result = match runtime.devices.len() {
        0 => Err(Failure::Status(NO_DEVICE)),
        _ => body(&mut runtime, DEVICE.get()),
    };
    let (status, message) = match result {
        Ok(()) => return 0,
        Err(Failure::Status(status)) => (status, format!("simulated HIP error {status}")),
        Err(Failure::Fault(fault)) => {
            fault.report();
            (fault.status(), fault.to_string())
        }
    };
    LAST_ERROR.set(status);
    LAST_MESSAGE.set(CString::new(message).unwrap_or_default());
    status
}

/// A call that allocates, frees or waits, and so cannot be part of a captured graph.
fn blocking_call(body: impl FnOnce(&mut Runtime, usize) -> Result<(), Failure>) -> Status {
    BLOCKING_CALLS.set(BLOCKING_CALLS.get() + 1);
    call(body)
}

/// Not part of HIP: how many blocking calls this thread has made.
#[unsafe(no_mangle)]
extern "C" fn flashSimBlockingCalls() -> u64 {
    BLOCKING_CALLS.get()
}

fn chip(runtime: &Runtime, device: c_int) -> Result<&Chip, Failure> {
    let device = runtime.devices.get(device as usize).ok_or(Failure::Status(INVALID_DEVICE))?;
    Ok(&device.chip)
}

fn dead(what: &str, handle: Handle) -> Failure {
    fault!(BadHandle, "the current device has no {what} {handle:#x}").into()
}

#[unsafe(no_mangle)]
extern "C" fn hipInit(_flags: c_uint) -> Status {
    call(|_, _| Ok(()))
}

/// Describes the thread's latest error, which says more than its code.
#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(_: Status) -> *const c_char {
    LAST_MESSAGE.with_borrow(|message| message.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> Status {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDeviceCount(count: &mut c_int) -> Status {
    call(|runtime, _| {
        *count = runtime.devices.len() as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevice(device: &mut c_int) -> Status {
    *device = DEVICE.get() as c_int;
    0
}

#[unsafe(no_mangle)]
extern "C" fn hipSetDevice(device: c_int) -> Status {
    call(|runtime, _| chip(runtime, device).map(|_| DEVICE.set(device as usize)))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevicePropertiesR0600(properties: &mut [u8; 1472], device: c_int) -> Status {
    const ARCH_NAME_OFFSET: usize = 1160;
    call(|runtime, _| {
        let chip = chip(runtime, device)?;
        properties.fill(0);
        let name = format!("simulated {}", chip.arch);
        for (offset, text) in [(0, name), (ARCH_NAME_OFFSET, chip.arch_with_features())] {
            properties[offset..][..text.len()].copy_from_slice(text.as_bytes());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int) -> Status {
    call(|runtime, _| {
        let chip = chip(runtime, device)?;
        *value = match attribute {
            63 => chip.processors,
            74 => chip.lds_bytes as c_int,
            87 => chip.wave_size as c_int,
            _ => return Err(Failure::Status(INVALID_VALUE)),
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceSynchronize() -> Status {
    blocking_call(|runtime, device| Ok(runtime.drain_device(device)?))
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc(address: &mut usize, bytes: usize) -> Status {
    blocking_call(|runtime, device| {
        let allocation = runtime.devices[device].memory.allocate(bytes);
        *address = allocation.ok_or(Failure::Status(OUT_OF_MEMORY))?;
        Ok(())
    })
}

/// Unlike HIP's, this does not wait for the device: nothing may lean on that.
#[unsafe(no_mangle)]
extern "C" fn hipFree(address: usize) -> Status {
    blocking_call(|runtime, device| match runtime.devices[device].memory.free(address) {
        true => Ok(()),
        false => Err(dead("allocation", address)),
    })
}

/// Pageable host memory makes this wait in HIP too.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpyAsync(
    to: usize,
    from: usize,
    bytes: usize,
    kind: c_uint,
    stream: Handle,
) -> Status {
    blocking_call(|runtime, device| {
        let on_device = match kind {
            1 => to,
            2 => from,
            _ => return Err(Failure::Status(INVALID_VALUE)),
        };
        runtime.drain(runtime.stream(stream, device)?)?;
        runtime.devices[device].memory.check(on_device, bytes)?;
        let [to, from] = [to, from].map(with_exposed_provenance_mut::<u8>);
        // SAFETY: the device's side was checked, and the caller vouches for the host's.
        unsafe { to.copy_from(from, bytes) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemsetAsync(address: usize, value: c_int, bytes: usize, stream: Handle) -> Status {
    call(|runtime, device| {
        let fill = Work::Fill { address, bytes, value: value as u8 };
        runtime.push(runtime.stream(stream, device)?, fill);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamCreateWithFlags(stream: &mut Handle, _flags: c_uint) -> Status {
    blocking_call(|runtime, device| {
        *stream = runtime.create_stream(device);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamDestroy(stream: Handle) -> Status {
    blocking_call(|runtime, device| {
        runtime.destroy_stream(runtime.stream(stream, device)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamSynchronize(stream: Handle) -> Status {
    blocking_call(|runtime, device| Ok(runtime.drain(runtime.stream(stream, device)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamWaitEvent(stream: Handle, event: Handle, _flags: c_uint) -> Status {
    call(|runtime, device| {
        runtime.push(runtime.stream(stream, device)?, Work::WaitFor(runtime.event(event)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventCreateWithFlags(event: &mut Handle, _flags: c_uint) -> Status {
    call(|runtime, _| {
        *event = runtime.new_handle();
        runtime.events.insert(*event, None);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventDestroy(event: Handle) -> Status {
    call(|runtime, _| runtime.events.remove(&event).map(drop).ok_or_else(|| dead("event", event)))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventRecord(event: Handle, stream: Handle) -> Status {
    call(|runtime, device| {
        let mark = runtime.mark(runtime.stream(stream, device)?);
        *runtime.events.get_mut(&event).ok_or_else(|| dead("event", event))? = Some(mark);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventSynchronize(event: Handle) -> Status {
    blocking_call(|runtime, _| Ok(runtime.reach(&runtime.event(event)?).map(drop)?))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle) -> Status {
    blocking_call(|runtime, _| {
        let (start, end) = (runtime.event(start)?, runtime.event(end)?);
        let (start, end) = (runtime.reach(&start)?, runtime.reach(&end)?);
        *milliseconds = end.saturating_duration_since(start).as_secs_f32() * 1e3;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleLoadData(module: &mut Handle, image: &[u8; 64]) -> Status {
    // Like HIP, take the file's size from its header: the section table comes last.
    let field = |at: usize, bytes: usize| {
        image[at..][..bytes].iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
    };
    let is_elf = image.starts_with(b"\x7fELF");
    let size = if is_elf { field(0x28, 8) + field(0x3a, 2) * field(0x3c, 2) } else { 0 };
    let start = with_exposed_provenance_mut::<u8>(image.as_ptr().addr());
    // SAFETY: the caller passes a whole ELF file.
    let bytes = unsafe { slice::from_raw_parts(start, size) };
    blocking_call(|runtime, device| {
        let loaded = Module::load(bytes, &runtime.devices[device].chip)?;
        *module = runtime.new_handle();
        runtime.modules.insert(*module, (device, loaded));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleUnload(module: Handle) -> Status {
    blocking_call(|runtime, _| {
        runtime.modules.remove(&module).map(drop).ok_or_else(|| dead("module", module))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleGetFunction(
    function: &mut Handle,
    module: Handle,
    name: *const c_char,
) -> Status {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    call(|runtime, _| {
        let (device, loaded) =
            runtime.modules.get(&module).ok_or_else(|| dead("module", module))?;
        let found = (*device, loaded.function(&name)?);
        *function = runtime.new_handle();
        runtime.functions.insert(*function, found);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_lds_bytes: c_uint,
    stream: Handle,
    parameters: usize,
    extra: Option<&[usize; 5]>,
) -> Status {
    call(|runtime, device| {
        // Only this form tells the size of the argument.
        let (0, 0, Some(&[1, data, 2, size, 3])) = (dynamic_lds_bytes, parameters, extra) else {
            Err(fault!(BadLaunch, "pass one buffer and its size in `extra`, and no dynamic LDS"))?
        };
        // SAFETY: the caller vouches for the buffer and its size.
        let argument = unsafe {
            let size = *with_exposed_provenance_mut::<usize>(size);
            slice::from_raw_parts(with_exposed_provenance_mut::<u8>(data), size)
        };
        let found = runtime.functions.get(&function).filter(|(owner, _)| *owner == device);
        let (_, function) = found.ok_or_else(|| dead("function", function))?;
        let launch =
            function.launch([grid_x, grid_y, grid_z], [block_x, block_y, block_z], argument)?;
        runtime.push(runtime.stream(stream, device)?, Work::Launch(launch));
        Ok(())
    })
}
