"""What is particular to Windows. scripts/test-windows runs this, and names a stand-in for HIP."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flash_attn_hip

ROOT = Path(__file__).resolve().parents[2]
STAND_IN = os.environ["FLASH_ATTN_HIP_TEST_STAND_IN"]
PACKAGES = Path(flash_attn_hip.__file__).parents[1]


def install(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(STAND_IN, path))


def python(*arguments, **variables):
    environment = os.environ | {"FLASH_SIM_ARCHS": "gfx1101"} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, input="")


def runtime_after(code, hip_path):
    doctor = "import runpy; runpy.run_module('flash_attn_hip', run_name='__main__')"
    done = python("-c", f"{code}\n{doctor}", "doctor", "--json", HIP_PATH=str(hip_path))
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["devices"][0]["kernels_load"]
    return Path(report["runtimes"][0]["path"])


@pytest.fixture
def pytorchs_copy():
    yield install(PACKAGES / "_rocm_sdk_core/bin/amdhip64_7.dll")
    shutil.rmtree(PACKAGES / "_rocm_sdk_core")


def test_the_loaded_runtime_comes_first_and_then_pytorchs(pytorchs_copy, tmp_path):
    install(tmp_path / "sdk/bin/amdhip64_7.dll")
    assert runtime_after("", tmp_path / "sdk") == pytorchs_copy
    loaded = install(tmp_path / "elsewhere/amdhip64_7.dll")
    assert runtime_after(f"import ctypes; ctypes.CDLL(r'{loaded}')", tmp_path / "sdk") == loaded


def test_a_program_that_spawns_workers_runs_unedited(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(
        "import multiprocessing, torch\n"
        "def attend():\n"
        "    x = torch.ones(1, 2, 64, 32)\n"
        "    torch.nn.functional.scaled_dot_product_attention(x, x, x)\n"
        "if __name__ == '__main__':\n"
        "    worker = multiprocessing.Process(target=attend)\n"
        "    worker.start(), worker.join(), attend()\n"
    )
    done = python("-m", "flash_attn_hip.launch", script)
    assert (done.returncode, done.stderr.count("1 taken by flash_attn_hip")) == (0, 2), done.stderr


def test_gpu_check_writes_its_report(tmp_path):
    binary = Path(sys.prefix, "Scripts/flash-attn-hip.exe")
    arguments = [ROOT / "scripts/gpu-check", "--binary", binary, "-o", tmp_path / "report.md"]
    done = python(*arguments, FLASH_ATTN_HIP_RUNTIME=STAND_IN)
    assert done.returncode == 1, done.stderr
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    # The stand-in runs no kernels, so the results must be found wrong.
    for text in ("System: Windows", "FAILED: check", "| forward | ran |", "The switch: passed"):
        assert text in report, report


def test_gpu_check_stops_what_runs_too_long():
    code = (
        "import runpy, sys, time\n"
        "Vetting = runpy.run_path(sys.argv[1])['Vetting']\n"
        "vetting = Vetting(None, None, None, deadline=time.monotonic() + 60)\n"
        "outcome = vetting.run([sys.executable, '-c', 'import time; time.sleep(600)'], 1)\n"
        "print(outcome, outcome.stderr)"
    )
    done = python("-c", code, ROOT / "scripts/gpu-check")
    assert done.stdout.startswith("out of time") and "stuck" not in done.stdout, done
