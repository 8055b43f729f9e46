"""Tests with the `device` fixture run on the CPU, or where `--device` says."""

import contextlib
import os

import numpy as np
import pytest
import torch
from seeds import seeds


def pytest_addoption(parser):
    parser.addoption("--device", help="run only the tests that take a device, on this PyTorch one")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device"):
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI is set, but this would be skipped: {report.longrepr}"
    return report


@pytest.fixture
def device(request):
    name = request.config.getoption("--device")
    device = torch.device(name or "cpu")
    with contextlib.ExitStack() as stack:
        # Also for `--device=cpu`, so that a rehearsal takes the paths that a GPU would.
        if name:
            stack.enter_context(device)
        if device.type != "cpu":
            stack.enter_context(torch.cuda.device(device))
        yield device


@pytest.fixture(autouse=True)
def _seeded():
    """A test that draws its inputs only once takes the first seed."""
    seed = seeds(1).start
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
