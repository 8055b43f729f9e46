"""Processes in one gloo group on loopback, which run a test's body together."""

import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist
from seeds import seeds

# A hang is a failure, and this is how long it takes to call one.
PATIENCE_SECONDS = 180


def serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(seeds(1).start)
            getattr(importlib.import_module(module), name).body(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Cluster:
    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["flash_attn_hip.distributed"])
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            pipe, theirs = context.Pipe()
            arguments = rank, size, f"{self.folder.name}/store", theirs
            self.pipes.append(pipe)
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()

    def run(self, *task):
        """Return the first failure."""
        for pipe in self.pipes:
            pipe.send(task)
        waiting, deadline = set(self.pipes), time.monotonic() + PATIENCE_SECONDS
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                return f"{len(waiting)} ranks hang"
            waiting -= set(ready)
            for pipe in ready:
                if failure := pipe.recv():
                    return failure
        return None


cluster = functools.cache(Cluster)


def on_ranks(*sizes):
    """Run the test on every rank of a group of each size."""

    def decorate(body):
        def test(ranks, **arguments):
            running = cluster(ranks)
            if failure := running.run(body.__module__, body.__name__, arguments):
                # The other ranks may be waiting for the one that failed.
                for process in running.processes:
                    process.kill()
                cluster.cache_clear()
                pytest.fail(failure, pytrace=False)

        names = ["ranks", *inspect.signature(body).parameters]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        test.body = body
        return pytest.mark.parametrize("ranks", sizes)(test)

    return decorate
