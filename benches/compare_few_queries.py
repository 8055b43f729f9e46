#!/usr/bin/env python3
"""Time `scaled_dot_product_attention` with few queries on the CPU beside PyTorch's, as a table.

With --model, time that Hugging Face model's `generate` on both instead. The two take turns, so that
a busy spell on the machine hits both, and a figure is the median of its rounds.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

import flash_attn_hip

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Query heads, key heads and the head dim, as in GPT-2, SmolLM2-135M and Llama 3 8B.
HEADS = (12, 12, 64), (9, 3, 64), (32, 8, 128)
QUERIES, KEYS = (1, 4), (40, 512, 2048)
CONTEXTS, NEW_TOKENS = (32, 512, 2048), 16


def cell(calls: Sequence[Callable[[], object]], rounds: int, repeats: int, unit: float) -> str:
    """Time ours and PyTorch's, and give theirs, ours and the speed-up."""
    times = [
        [min(timeit.repeat(x, number=1, repeat=repeats)) for x in calls] for _ in range(rounds)
    ]
    ours, theirs = (statistics.median(own) / unit for own in zip(*times, strict=True))
    return f"{theirs:.0f} / {ours:.0f} = {theirs / ours:.2f}"


def attention() -> None:
    """Print microseconds for each shape."""
    functions = (
        flash_attn_hip.scaled_dot_product_attention,
        torch.nn.functional.scaled_dot_product_attention,
    )
    lengths = list(product(QUERIES, KEYS))
    print("| Heads, dim | Dtype |", " | ".join(f"{x} x {y}" for x, y in lengths), "|")
    print("|---" * (2 + len(lengths)) + "|")
    for (heads, kv_heads, dim), (name, dtype) in product(HEADS, DTYPES.items()):
        cells = []
        for queries, keys in lengths:
            q = torch.randn(1, heads, queries, dim, dtype=dtype)
            k, v = torch.randn(2, 1, kv_heads, keys, dim, dtype=dtype)
            calls = [partial(x, q, k, v, enable_gqa=True) for x in functions]
            cells.append(cell(calls, rounds=9, repeats=max(3, 2000 // keys), unit=1e-6))
        print(f"| {heads}/{kv_heads}, {dim} | {name} |", " | ".join(cells), "|", flush=True)


def generation(name: str) -> None:
    """Print milliseconds for a few tokens in fp32, after a prompt that is already in the cache."""
    import transformers

    flash_attn_hip.transformers.register()
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    models = [load(attn_implementation=x) for x in ("hip_attention", "sdpa")]

    def generate(model: Any, prompt: torch.Tensor, cache: Any) -> None:
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.generate(prompt, cache=cache, do_sample=False, **length)
        cache.crop(-NEW_TOKENS)

    print(f"| Context | {NEW_TOKENS} tokens |\n|---|---|")
    for context in CONTEXTS:
        prompt = torch.randint(100, 1000, (1, context))
        with torch.no_grad():
            cache = models[0](prompt[:, :-1], logits_to_keep=1).past_key_values
        calls = [partial(generate, model, prompt, cache) for model in models]
        print(f"| {context} | {cell(calls, rounds=7, repeats=1, unit=1e-3)} |", flush=True)


def main() -> None:
    """Print one of the two tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    if model := parser.parse_args().model:
        generation(model)
    else:
        attention()


if __name__ == "__main__":
    main()
