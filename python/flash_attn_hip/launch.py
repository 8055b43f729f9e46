"""Runs an unedited program with PyTorch's attention on our kernels.

    python -m flash_attn_hip.launch SCRIPT [ARGS...]
    python -m flash_attn_hip.launch -m MODULE [ARGS...]
    torchrun --nproc-per-node=8 -m flash_attn_hip.launch SCRIPT [ARGS...]

When the program ends, each process prints what became of its calls to standard error.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import multiprocessing.util
import os
import runpy
import sys
from pathlib import Path
from typing import Any, NoReturn

from ._imports import once_imported
from ._summary import summary
from ._switch import activate


def main(arguments: list[str]) -> None:
    """Run the program as `python` would."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv:
        _fail("name the program to run")
    program = sys.argv[0]
    if is_module and not importlib.util.find_spec(program.partition(".")[0]):
        _fail(f"there is no module {program!r}")
    if not is_module and not os.path.exists(program):
        _fail(f"there is no file {program!r}")

    _take_over()
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return
    # `python -m` has put the current folder first, where `python SCRIPT` puts the script's.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(program).resolve().parent)
    runpy.run_path(program, run_name="__main__")


def _fail(reason: str) -> NoReturn:
    usage = "python -m flash_attn_hip.launch (SCRIPT | -m MODULE) [ARGS...]"
    print(f"flash_attn_hip.launch: {reason}; use `{usage}`", file=sys.stderr)
    sys.exit(2)


def _take_over() -> _Inheritance:
    once_imported("torch", activate)
    inheritance = _Inheritance()
    # Every process that `multiprocessing` starts gets a copy of these settings.
    multiprocessing.current_process()._config[__spec__.name] = inheritance  # type: ignore[attr-defined]
    # A child drops its parent's finalizers as it starts, and then runs these hooks.
    multiprocessing.util.register_after_fork(inheritance, _Inheritance.report_at_exit)
    inheritance.report_at_exit()
    return inheritance


class _Inheritance:
    """Carries the switch into a spawned process, which unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        # By its real name: here this module is `__main__`, which in the child is the program.
        return importlib.import_module(__spec__.name)._take_over, ()

    def report_at_exit(self) -> None:
        """Unlike `atexit`, a finalizer also runs when a forked process ends."""
        multiprocessing.util.Finalize(None, _report, exitpriority=0)


def _report() -> None:
    counts = summary()
    has_calls = counts.taken or counts.traced or counts.passed_on
    # A data loader's workers have nothing to report.
    if has_calls or multiprocessing.parent_process() is None:
        rank = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
        # In one write, so that the lines of several processes do not mix.
        sys.stderr.write(f"{rank}{counts}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
