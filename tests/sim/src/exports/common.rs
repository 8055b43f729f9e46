//! The functions that HIP and the CUDA driver have in common.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr::with_exposed_provenance_mut;
use std::slice;

use super::{Call, Failure, INVALID_VALUE, IS_HIP_5, OUT_OF_MEMORY, Outcome, hip};
use crate::Module;
use crate::fault::fault;
use crate::runtime::{Handle, Work};
use crate::table::Vendor::{Amd, Nvidia};

const STREAM_PER_THREAD: Handle = 2;
const ELF_MAGIC: &[u8; 4] = b"\x7fELF";

pub(super) fn dead(what: &str, handle: Handle) -> Failure {
    fault!(BadHandle, "the current device has no {what} {handle:#x}").into()
}

export! {
    fn hipInit | cuInit(_call, _flags: c_uint) {
        Ok(())
    }

    fn hipGetDeviceCount | cuDeviceGetCount(call, count: &mut c_int) {
        *count = call.runtime.devices.len() as c_int;
        Ok(())
    }

    fn hipRuntimeGetVersion | cuDriverGetVersion(call, version: &mut c_int) {
        *version = match call.vendor {
            Amd if IS_HIP_5 => 50_731_921,
            Amd => 60_443_482,
            Nvidia => 13_000,
        };
        Ok(())
    }

    fn hipDeviceGetAttribute | cuDeviceGetAttribute(
        call, value: &mut c_int, attribute: c_int, device: c_int,
    ) {
        let chip = call.chip(device)?;
        *value = match (call.vendor, attribute) {
            (Amd, 63) | (Nvidia, 16) => chip.processors,
            (Nvidia, 17) => 0,
            // The frameworks ask for the limits of blocks and grids, and whether there are pools.
            (Nvidia, 1..=7) => [1024, 1024, 1024, 64, i32::MAX, 65_535, 65_535][attribute as usize - 1],
            (Nvidia, 10) => chip.wave_size as c_int,
            (Nvidia, 97) => chip.lds_bytes as c_int,
            (Nvidia, 115) => 1,
            (Nvidia, 75) => chip.capability / 10,
            (Nvidia, 76) => chip.capability % 10,
            _ => return Err(Failure::Status(INVALID_VALUE)),
        };
        Ok(())
    }

    fn hipDeviceTotalMem | cuDeviceTotalMem_v2(call, bytes: &mut usize, device: c_int) {
        call.chip(device).map(|_| *bytes = crate::memory::CAPACITY)
    }

    fn hipDeviceSynchronize | cuCtxSynchronize(call) {
        let device = call.blocking()?;
        call.spoil_capture_if(|_| true)?;
        Ok(call.runtime.drain_device(device)?)
    }

    fn hipMalloc | cuMemAlloc_v2(call, address: &mut usize, bytes: usize) {
        let device = call.blocking()?;
        let allocation = call.runtime.devices[device].memory.allocate(bytes);
        *address = allocation.ok_or(Failure::Status(OUT_OF_MEMORY))?;
        Ok(())
    }

    // Unlike the real ones, this does not wait for the device: nothing may lean on that.
    fn hipFree | cuMemFree_v2(call, address: usize) {
        let device = call.blocking()?;
        let freed = call.runtime.devices[device].memory.free(address);
        if freed { Ok(()) } else { Err(dead("allocation", address)) }
    }

    fn hipMemcpyHtoDAsync | cuMemcpyHtoDAsync_v2(
        call, to: usize, from: usize, bytes: usize, stream: Handle,
    ) {
        // SAFETY: the caller vouches for the host's side.
        unsafe { copy(&mut call, [to, from], to, bytes, stream) }
    }

    fn hipMemcpyDtoHAsync | cuMemcpyDtoHAsync_v2(
        call, to: usize, from: usize, bytes: usize, stream: Handle,
    ) {
        // SAFETY: the caller vouches for the host's side.
        unsafe { copy(&mut call, [to, from], from, bytes, stream) }
    }

    fn hipMemsetD8Async | cuMemsetD8Async(
        call, address: usize, value: u8, bytes: usize, stream: Handle,
    ) {
        call.runtime.push(call.stream(stream)?, Work::Fill { address, bytes, value });
        Ok(())
    }

    fn hipStreamCreateWithFlags | cuStreamCreate(call, stream: &mut Handle, _flags: c_uint) {
        let device = call.blocking()?;
        *stream = call.runtime.create_stream(device);
        Ok(())
    }

    fn hipStreamDestroy | cuStreamDestroy_v2(call, stream: Handle) {
        call.blocking()?;
        call.runtime.destroy_stream(call.stream(stream)?);
        Ok(())
    }

    fn hipStreamSynchronize | cuStreamSynchronize(call, stream: Handle) {
        call.blocking()?;
        call.spoil_capture_if(|captured| captured == stream)?;
        Ok(call.runtime.drain(call.stream(stream)?)?)
    }

    fn hipStreamWaitEvent | cuStreamWaitEvent(call, stream: Handle, event: Handle, _flags: c_uint) {
        // As on a GPU, an event that was never recorded holds nothing up.
        if let Some(None) = call.runtime.events.get(&event) {
            return Ok(());
        }
        let (stream, mark) = (call.stream(stream)?, call.runtime.event(event)?);
        call.spoil_capture_if(|captured| (stream == captured) != (mark.stream == captured))?;
        call.runtime.push(stream, Work::WaitFor(mark));
        Ok(())
    }

    fn hipEventCreateWithFlags | cuEventCreate(call, event: &mut Handle, _flags: c_uint) {
        call.device()?;
        *event = call.runtime.new_handle();
        call.runtime.events.insert(*event, None);
        Ok(())
    }

    fn hipEventDestroy | cuEventDestroy_v2(call, event: Handle) {
        call.runtime.events.remove(&event).map(drop).ok_or_else(|| dead("event", event))
    }

    fn hipEventRecord | cuEventRecord(call, event: Handle, stream: Handle) {
        let mark = call.runtime.mark(call.stream(stream)?);
        *call.runtime.events.get_mut(&event).ok_or_else(|| dead("event", event))? = Some(mark);
        Ok(())
    }

    // An event knows its context, so any thread may wait for it. Every read in burn does so.
    fn hipEventSynchronize | cuEventSynchronize(call, event: Handle) {
        call.count_as_blocking()?;
        Ok(call.runtime.reach(&call.runtime.event(event)?).map(drop)?)
    }

    fn hipEventElapsedTime | cuEventElapsedTime(
        call, milliseconds: &mut f32, start: Handle, end: Handle,
    ) {
        call.blocking()?;
        let (start, end) = (call.runtime.event(start)?, call.runtime.event(end)?);
        let (start, end) = (call.runtime.reach(&start)?, call.runtime.reach(&end)?);
        *milliseconds = end.saturating_duration_since(start).as_secs_f32() * 1e3;
        Ok(())
    }

    fn hipModuleLoadData | cuModuleLoadData(call, module: &mut Handle, image: *const u8) {
        let device = call.blocking()?;
        // SAFETY: the caller passes a whole ELF file, or PTX as a C string.
        let image = unsafe { whole_image(image) };
        if call.vendor == Amd {
            hip::check_image(image)?;
        }
        let loaded = Module::load(image, &call.runtime.devices[device].chip)?;
        *module = call.runtime.new_handle();
        if call.vendor == Amd {
            call.runtime.images.insert(*module, image.as_ptr().expose_provenance());
        }
        call.runtime.modules.insert(*module, (device, loaded));
        Ok(())
    }

    fn hipModuleUnload | cuModuleUnload(call, module: Handle) {
        call.blocking()?;
        call.runtime.modules.remove(&module).map(drop).ok_or_else(|| dead("module", module))
    }

    fn hipModuleGetFunction | cuModuleGetFunction(
        call, function: &mut Handle, module: Handle, name: *const c_char,
    ) {
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let found = call.runtime.modules.get(&module);
        let (device, loaded) = found.ok_or_else(|| dead("module", module))?;
        let found = (*device, loaded.function(&name)?);
        *function = call.runtime.new_handle();
        call.runtime.functions.insert(*function, found);
        let image = call.runtime.images.get(&module).copied();
        call.runtime.images.extend(image.map(|image| (*function, image)));
        Ok(())
    }

    fn hipModuleLaunchKernel | cuLaunchKernel(
        call, function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, lds_bytes: c_uint,
        stream: Handle, parameters: usize, extra: Option<&[usize; 5]>,
    ) {
        // Only this form tells the size of the argument.
        let end = if call.vendor == Amd { 3 } else { 0 };
        let (0, Some(&[1, data, 2, size, _])) = (parameters, extra.filter(|list| list[4] == end)) else {
            return Err(fault!(BadLaunch, "pass one buffer and its size in `extra`").into());
        };
        // SAFETY: the caller vouches for the buffer and its size.
        let argument = unsafe {
            let size = *with_exposed_provenance_mut::<usize>(size);
            slice::from_raw_parts(with_exposed_provenance_mut::<u8>(data), size)
        };
        let device = call.device()?;
        if let Some(&image) = call.runtime.images.get(&function) {
            // SAFETY: HIP does not copy an image, so the caller must keep it.
            let start = unsafe { *with_exposed_provenance_mut::<[u8; 4]>(image) };
            if &start != ELF_MAGIC {
                return Err(fault!(WrongCodeObject, "the module's image has been freed").into());
            }
        }
        let found = call.runtime.functions.get(&function).filter(|(owner, _)| *owner == device);
        let (_, function) = found.ok_or_else(|| dead("function", function))?;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let launch = function.launch(grid, block, lds_bytes, argument)?;
        call.runtime.push(call.stream(stream)?, Work::Launch(launch));
        Ok(())
    }
}

impl Call<'_> {
    pub(super) fn stream(&self, handle: Handle) -> Outcome<Handle> {
        // All threads share theirs here, and it is the default stream.
        let handle = if handle == STREAM_PER_THREAD { 0 } else { handle };
        Ok(self.runtime.stream(handle, self.device()?)?)
    }
}

/// Pageable host memory makes the real ones wait too.
///
/// # Safety
///
/// The one of `ends` that is not `on_device` must be valid for `bytes`.
pub(super) unsafe fn copy(
    call: &mut Call,
    ends: [usize; 2],
    on_device: usize,
    bytes: usize,
    stream: Handle,
) -> Outcome {
    let device = call.blocking()?;
    call.runtime.drain(call.stream(stream)?)?;
    if bytes == 0 {
        return Ok(());
    }
    call.runtime.devices[device].memory.check(on_device, bytes)?;
    let [to, from] = ends.map(with_exposed_provenance_mut::<u8>);
    // SAFETY: the device's side was checked, and the caller vouches for the other.
    unsafe { to.copy_from(from, bytes) };
    Ok(())
}

/// # Safety
///
/// `image` must be a whole ELF file or a C string, and outlive the result.
unsafe fn whole_image<'a>(image: *const u8) -> &'a [u8] {
    // SAFETY: an ELF file has a zero among its first bytes, so both kinds are C strings.
    let text = unsafe { CStr::from_ptr(image.cast()) }.to_bytes();
    if !text.starts_with(ELF_MAGIC) {
        return text;
    }
    // SAFETY: these fields are in the header. Like HIP, take the section table to come last.
    unsafe {
        let table = image.add(0x28).cast::<u64>().read_unaligned() as usize;
        let [entry, entries] = image.add(0x3a).cast::<[u16; 2]>().read_unaligned().map(usize::from);
        slice::from_raw_parts(image, table + entry * entries)
    }
}
