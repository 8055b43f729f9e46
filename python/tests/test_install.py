"""Installing from source, as a user without a clang would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
IS_FULL = os.environ.get("FLASH_ATTN_HIP_TEST_FULL", "") not in ("", "0")
SOURCES = {"folder": str(ROOT)} | ({"git": f"git+{ROOT.as_uri()}", "sdist": ""} if IS_FULL else {})


@pytest.mark.parametrize("source", SOURCES)
def test_pip_brings_the_kernel_compiler(source, tmp_path):
    if Path("/opt/rocm").exists():
        pytest.skip("ROCm's clang is found whatever the PATH says")
    tools, venv = tmp_path / "tools", tmp_path / "venv"
    tools.mkdir()
    for name in ("cargo", "rustc", "cc", "ld", "as", "git", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    environment = os.environ | {
        "PATH": str(tools),
        "FLASH_ATTN_HIP_ARCHS": "gfx950",
        "CARGO_TARGET_DIR": str(ROOT / "target/tmp/pip"),
        "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    }

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment)

    package = SOURCES[source]
    if source == "sdist":
        subprocess.run(
            [sys.executable, "-m", "maturin", "sdist", "-o", tmp_path], cwd=ROOT, check=True
        )
        [package] = tmp_path.glob("*.tar.gz")
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--no-compile", package)
    kernels = json.loads(run(venv / "bin/flash-attn-hip", "kernels", "--json"))
    assert {kernel["arch"] for kernel in kernels["kernels"]} == {"gfx950"}
    script = (
        "import numpy, flash_attn_hip; x = numpy.ones((1, 2, 1, 8), 'f');"
        "print(flash_attn_hip.flash_attn_func(x, x, x).sum())"
    )
    assert run(venv / "bin/python", "-c", script).strip() == b"16.0"
    assert list(venv.glob("lib/*/site-packages/flash_attn_hip/py.typed"))
