"""Shows that our kernels ran, by the calls that reach the native module."""

import contextlib
from collections import Counter
from unittest import mock

from flash_attn_hip import _native


@contextlib.contextmanager
def kernel_calls():
    """Count `forward`, `backward` and, for calls on a cache, `cached`."""
    counts = Counter()

    def counted(name, kind):
        native = getattr(_native, name)

        def call(*arguments):
            result = native(*arguments)
            # That function declines a call by returning None.
            if name != "eager_output":
                counts[kind] += 1
            elif result is not None:
                counts["cached" if len(arguments) > 4 else "forward"] += 1
            return result

        return mock.patch.object(_native, name, call)

    with contextlib.ExitStack() as stack:
        for name in ("forward", "backward", "eager_output"):
            stack.enter_context(counted(name, name))
        stack.enter_context(counted("infer", "cached"))
        yield counts
