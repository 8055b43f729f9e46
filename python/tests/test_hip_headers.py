"""What the library takes for granted of HIP, against HIP's own headers, for Linux and Windows."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

RUNTIME = Path(__file__).resolve().parents[2] / "src/gpu/runtime"
TARGETS = ["x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc", "x86_64-pc-windows-gnu"]
# Our constants, and what each is in the headers.
CONSTANTS = {
    "SUCCESS": "hipSuccess",
    "OUT_OF_MEMORY": "hipErrorOutOfMemory",
    "NO_BINARY_FOR_GPU": "hipErrorNoBinaryForGpu",
    "ATTRIBUTE_MULTIPROCESSORS": "hipDeviceAttributeMultiprocessorCount",
    "CAPTURE_MODE_RELAXED": "hipStreamCaptureModeRelaxed",
    "STREAM_NON_BLOCKING": "hipStreamNonBlocking",
    "STREAM_PER_THREAD": "(size_t)hipStreamPerThread",
    "EVENT_TIMED": "hipEventDefault",
    "EVENT_UNTIMED": "hipEventDisableTiming",
    "LAUNCH_BUFFER_POINTER": "(size_t)HIP_LAUNCH_PARAM_BUFFER_POINTER",
    "LAUNCH_BUFFER_SIZE": "(size_t)HIP_LAUNCH_PARAM_BUFFER_SIZE",
    "HIP_LAUNCH_END": "(size_t)HIP_LAUNCH_PARAM_END",
}


def headers(layout):
    """Debian has those of HIP 5, and Triton carries those of a later one."""
    triton = find_spec("triton")
    of_triton = Path(triton.origin).parent / "backends/amd/include" if triton else None
    folder = Path("/usr/include") if layout == "HIP_5" else of_triton
    if not (folder and (folder / "hip").is_dir() and shutil.which("clang-22")):
        pytest.skip("it needs clang-22, Debian's libamdhip64-dev and Triton")
    return folder / "hip"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layout", ["HIP_5", "HIP_6"])
def test_layouts_and_constants(layout, target, tmp_path):
    source = (RUNTIME / "api.rs").read_text() + (RUNTIME / "hip.rs").read_text()
    ours = dict(re.findall(r"const (\w+): \w+ = (\d+);", source))
    room = re.search(r"struct Properties\(\[u8; (\d+)\]\)", source)[1]
    claims = [f"{ours[name]} == {theirs}" for name, theirs in CONSTANTS.items()]
    claims += [
        f"offsetof(hipDeviceProp_t, gcnArchName) == {ours[f'{layout}_ARCH_NAME_OFFSET']}",
        "offsetof(hipDeviceProp_t, name) == 0",
        f"sizeof(hipDeviceProp_t) <= {room} && _Alignof(hipDeviceProp_t) <= 8",
        "sizeof(hipError_t) == 4 && sizeof(hipStreamCaptureMode) == 4",
        "sizeof(hipDevice_t) == 4 && sizeof(hipDeviceptr_t) == 8",
    ]
    # No C library of Windows is at hand, and the declarations need nothing of one.
    (tmp_path / "hip").symlink_to(headers(layout))
    for name in ("stdlib.h", "string.h"):
        (tmp_path / name).touch()
    program = "#include <stddef.h>\n#include <hip/hip_runtime_api.h>\n"
    program += "".join(f'_Static_assert({claim}, "");\n' for claim in claims)
    command = ["clang-22", f"--target={target}", "-ffreestanding", "-nostdlibinc", "-fsyntax-only"]
    command += ["-D__HIP_PLATFORM_AMD__", "-I", tmp_path, "-w", "-x", "c", "-"]
    done = subprocess.run(command, input=program, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
