"""A call allocates little more than its results. These tests count bytes, on the CPU."""

import itertools
import tracemalloc

import pytest
import torch
from exact import indices

import flash_attn_hip as ours


@pytest.fixture(autouse=True)
def _one_threads_workspace():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def with_peak(function):
    """Return its result, and the most bytes that it held at once from PyTorch's allocator."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        result = function()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(itertools.accumulate(event.nbytes() for event in events))


def with_numpys_peak(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("convert", "measure"),
    [(torch.Tensor.clone, with_peak), (torch.Tensor.numpy, with_numpys_peak)],
    ids=["torch", "numpy"],
)
@pytest.mark.parametrize("is_packed", [True, False])
def test_the_dropout_mask_costs_only_itself(convert, measure, is_packed):
    def attend():
        if not is_packed:
            return ours.flash_attn_func(x[None], x[None, :2048], x[None, :2048], **options)
        return ours.flash_attn_varlen_func(x, x, x, starts, starts, 2048, 2048, **options)

    x, starts = convert(torch.randn(4096, 1, 8)), convert(indices(0, *range(2048, 4097, 16)))
    options = {"dropout_p": 0.1, "return_attn_probs": True}
    (_, _, random_bytes), peak = measure(attend)
    assert random_bytes.nbytes == 8 * 2**20 <= peak < 9 * 2**20


TOKENS = 1024


def five_axes():
    return [torch.randn(2, 3, 2, TOKENS, 2, requires_grad=True) for _ in range(3)]


@pytest.mark.parametrize("axes", [(2, 1, 1), (1, 3, 1), (1, 3, 2), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("form", ["boolean", "bias", "expanded", "heads last", "learned"])
def test_a_mask_on_five_axes_is_not_copied_in_either_pass(axes, form):
    mask = torch.randn(*axes, TOKENS, TOKENS)
    if form == "boolean":
        mask = mask > 0
    elif form == "expanded":
        mask = mask.expand(2, 3, 2, -1, -1)
    elif form == "heads last":
        mask = mask.movedim(2, -1).contiguous().movedim(-1, 2)
    inputs = five_axes()
    learned = [mask.requires_grad_()] if form == "learned" else []

    out, peak = with_peak(lambda: ours.scaled_dot_product_attention(*inputs, mask))
    # That is less than one matrix of booleans.
    assert peak < TOKENS**2
    _, peak = with_peak(lambda: torch.autograd.grad(out.sum(), inputs + learned))
    # The workspace for a gradient that is summed has some rows of it.
    assert peak < 2 * TOKENS**2 + sum(x.nbytes for x in learned)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.bool])
def test_autocast_does_not_write_out_an_expanded_mask(dtype):
    def both_passes():
        with torch.autocast("cpu", torch.bfloat16):
            out = ours.scaled_dot_product_attention(*inputs, mask)
        return torch.autograd.grad(out.sum(), inputs)

    inputs = [x[0] for x in five_axes()]
    mask = torch.ones(3, 1, 1, TOKENS, dtype=dtype).expand(3, 2, TOKENS, TOKENS)
    assert with_peak(both_passes)[1] < 2 * TOKENS**2


def test_autocast_does_not_write_out_keys_that_a_batch_shares():
    q, k = torch.randn(512, 1, 1, 32), torch.randn(1, TOKENS, 1, 32).expand(512, -1, -1, -1)
    with torch.autocast("cpu"):
        assert with_peak(lambda: ours.flash_attn_func(q, k, k))[1] < k.nbytes / 50
