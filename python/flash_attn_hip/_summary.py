"""Counts what the switch did with PyTorch's calls."""

from __future__ import annotations

import os
import threading
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `activate` has done with PyTorch's calls of attention. Print it for a report.

    Attributes:
        taken: The calls that ran on our kernels.
        traced: The times that a compiler put our kernels in a graph. It traces a call a few times,
            and the runs of the graph are not counted.
        passed_on: The calls that went to PyTorch's own attention, by the reason.
    """

    taken: int
    traced: int
    passed_on: dict[str, int]

    def __str__(self) -> str:
        traced = f"{self.traced} traced into compiled code, " if self.traced else ""
        passed_on = f"{sum(self.passed_on.values())} passed on to PyTorch"
        head = f"Attention calls: {self.taken} taken by flash_attn_hip, {traced}{passed_on}"
        reasons = [f"\n  {count}: {why}" for why, count in Counter(self.passed_on).most_common()]
        return head + "".join(reasons)


def summary(*, reset: bool = False) -> Summary:
    """Count the calls that the switch has seen in this process. `reset` then starts again at 0."""
    with _lock:
        result = Summary(taken=_taken[False], traced=_taken[True], passed_on=dict(_passed_on))
        if reset:
            _taken.clear()
            _passed_on.clear()
    return result


def count_taken(is_traced: bool) -> None:
    with _lock:
        _taken[is_traced] += 1


def count_passed_on(reason: str) -> None:
    with _lock:
        _passed_on[reason] += 1


def _start_counting() -> None:
    global _lock, _taken, _passed_on
    _lock, _taken, _passed_on = threading.Lock(), Counter(), Counter()


_lock: threading.Lock
_taken: Counter[bool]
_passed_on: Counter[str]
_start_counting()
# Another thread may hold the lock at the moment of a fork, on systems that have one.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_counting)
