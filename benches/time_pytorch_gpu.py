"""Time PyTorch's flash and cuDNN attention, and a matrix product, for scripts/gpu-check.

usage: time_pytorch_gpu.py DEVICE CALLS_AS_JSON

Each finding is one line of JSON, printed at once, so that a run that is cut short loses little.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

# As in `flash-attn-hip bench`: calls are queued in runs, to hide the latency of a launch.
SECONDS_PER_RUN = 0.02
RUNS = 7


def tell(key: str, value: object) -> None:
    """Print one finding."""
    print(json.dumps({key: value}), flush=True)


try:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
except ImportError as error:
    tell("skipped", str(error))
    sys.exit()

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def median_seconds(call: Callable[[], object], device: torch.device) -> float:
    """Time one call, after a warm-up."""

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    run(2)
    calls = max(1, min(1000, int(SECONDS_PER_RUN / run(1))))
    return statistics.median(run(calls) for _ in range(RUNS))


def ceiling_teraflops(device: torch.device) -> float:
    """Measure a large product of random matrices."""
    size = 8192 if device.type == "cuda" else 128
    a, b = (torch.randn(size, size, dtype=torch.bfloat16, device=device) for _ in range(2))
    return 2 * size**3 / median_seconds(lambda: a @ b, device) / 1e12


def attention_seconds(call: dict[str, Any], device: torch.device) -> dict[str, float]:
    """Time both passes on (batch, seq, heads, dim) tensors, with the backend in force."""
    size = [call[axis] for axis in ("batch", "seq", "heads", "dim")]
    q, k, v, dout = (
        torch.randn(size, dtype=torch.bfloat16, device=device).transpose(1, 2) for _ in range(4)
    )
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]

    def forward() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=call["causal"])

    out = forward()

    def backward() -> object:
        return torch.autograd.grad(out, inputs, dout, retain_graph=True)

    return {
        "forward": median_seconds(forward, device),
        "backward": median_seconds(backward, device),
    }


def main(name: str, calls: list[dict[str, Any]]) -> None:
    """Time all calls on the device that flash-attn-hip calls `name`."""
    is_built_for_it = name.startswith("hip") == (torch.version.hip is not None)
    if name != "cpu" and not (is_built_for_it and torch.cuda.is_available()):
        tell("skipped", f"version {torch.__version__} cannot use {name}")
        return
    device = torch.device(name.replace("hip", "cuda"))
    tell("version", torch.__version__)
    tell("ceiling", ceiling_teraflops(device))
    for peer, backend in BACKENDS.items():
        for index, call in enumerate(calls):
            try:
                with sdpa_kernel(backend):
                    for pass_name, seconds in attention_seconds(call, device).items():
                        tell(f"{index} {peer} {pass_name}", seconds)
            except RuntimeError as refusal:
                tell(f"{peer} refused", str(refusal).partition("\n")[0])


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
