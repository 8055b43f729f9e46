"""Imports, threads, forks and the command, mostly in a new interpreter each."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import flash_attn_hip


def run(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, check=True, timeout=300, env=os.environ | environment)


def test_numpy_needs_neither_pytorch_nor_a_runtime():
    script = """
        import sys
        sys.modules["torch"] = None
        import numpy as np, flash_attn_hip as ours
        x = np.ones((1, 300, 2, 64), np.float16)
        output = ours.forward(x, x, x)
        assert (output.out == 1).all() and (ours.backward(output, x).dv == 1).all()
    """
    run(script, FLASH_ATTN_HIP_RUNTIME="/missing/libamdhip64.so")


def test_pytorch_may_be_imported_later_and_the_first_call_be_compiled():
    run("""
        import sys, flash_attn_hip as ours
        assert "torch" not in sys.modules
        import torch
        x = torch.ones(1, 4, 1, 8)
        compiled = torch.compile(ours.flash_attn_func, fullgraph=True, backend="eager")
        assert torch.equal(compiled(x, x, x), x)
        assert ours.bert_padding.pad_input
    """)


def test_the_threads_are_pytorchs():
    run("""
        import os, torch, flash_attn_hip as ours
        def threads_after(work):
            work()
            return len(os.listdir("/proc/self/task"))
        torch.set_num_threads(1)
        x = torch.ones(1, 512, 8, 64)
        attend = lambda: ours.flash_attn_func(x, x, x)
        alone = threads_after(x.exp)
        assert threads_after(attend) == alone
        torch.set_num_threads(5)
        before = threads_after(tuple)
        assert threads_after(attend) == before + 4
        assert threads_after(x.exp) == before + 4
    """)


@pytest.mark.parametrize("imports_before_the_fork", [False, True])
def test_forked_workers_do_not_hang(imports_before_the_fork):
    run(f"""
        import multiprocessing, numpy as np, torch
        torch.set_num_threads(2)
        x = torch.ones(1, 512, 8, 64).exp()

        def attend(_=None):
            import flash_attn_hip as ours
            y = x.numpy()
            return np.array_equal(ours.flash_attn_func(x, x, x).numpy(), ours.forward(y, y, y).out)

        assert not {imports_before_the_fork} or attend()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert all(pool.map_async(attend, range(4)).get(120))
    """)


def test_a_fork_leaves_our_own_pool_behind():
    script = """
        import multiprocessing, numpy as np, flash_attn_hip as ours
        x = np.ones((1, 512, 8, 64), np.float32)
        def attend(_=None):
            return float(ours.flash_attn_func(x, x, x).mean())
        attend()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map_async(attend, range(4)).get(120) == [1] * 4
    """
    run(script, RAYON_NUM_THREADS="3")


@pytest.mark.parametrize("has_pytorch", [False, True])
@pytest.mark.parametrize("megabytes", [60, 600])
def test_threads_that_cannot_start_change_no_result(has_pytorch, megabytes):
    script = f"""
        import resource, numpy as np, flash_attn_hip as ours
        x = np.ones((1, 512, 32, 64), np.float32)
        if {has_pytorch}:
            import torch
            torch.set_num_threads(64)
        ours.forward(*[x[:, :1, :1]] * 3)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + ({megabytes} << 20),) * 2)
        assert (ours.forward(x, x, x).out == 1).all()
    """
    run(script, RAYON_NUM_THREADS="64")


def test_flushing_subnormals_after_the_threads_have_started_changes_no_bit():
    run("""
        import torch, flash_attn_hip as ours
        torch.set_num_threads(3)
        q, k, v = torch.randn(3, 1, 512, 8, 64, generator=torch.Generator().manual_seed(0))
        v = v * 1e-39
        attend = lambda: ours.flash_attn_func(q, k, v).view(torch.int32)
        expected = attend()
        assert torch.set_flush_denormal(True) and expected.bitwise_and(0x7FFFFFFF).any()
        assert all(torch.equal(attend(), expected) for _ in range(3))
        assert torch.tensor(1e-30) * 1e-10 == 0, "the caller's mode is kept"
    """)


def test_other_python_threads_run_during_a_call():
    x = np.ones((1, 1024, 4, 64), np.float32)
    flash_attn_hip.flash_attn_func(x, x, x)
    start, has_run = threading.Event(), []
    other = threading.Thread(target=lambda: has_run.append(start.wait()))
    interval = sys.getswitchinterval()
    # Then only a call that releases the GIL lets the other thread have it.
    sys.setswitchinterval(1000)
    try:
        other.start()
        start.set()
        assert any(flash_attn_hip.flash_attn_func(x, x, x) is None or has_run for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_the_command_is_installed():
    command = shutil.which("flash-attn-hip", path=os.path.dirname(sys.executable))
    assert command is not None
    report = subprocess.check_output([command, "check", "--device=cpu", "--only=one-key", "--json"])
    assert json.loads(report)["device"]["id"] == "cpu"
    version = subprocess.check_output([command, "--version"], text=True)
    assert version.split() == ["flash-attn-hip", flash_attn_hip.__version__]
    wrong = subprocess.run([command, "run"], capture_output=True, text=True)
    assert wrong.returncode == 2 and "Usage: flash-attn-hip run" in wrong.stderr
