#!/usr/bin/env python3
"""Print the errors of flash-attn-hip beside those of PyTorch's CPU attention, as a Markdown table.

Each figure is the worst head's L2 error against float64, in floors. Needs torch, safetensors,
transformers (which downloads two models), and `cargo build --release`.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ("out", "dq", "dk", "dv")
MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}

# By name, each (batch, seq, heads, dim).
Tensors = dict[str, torch.Tensor]


@dataclass
class Case:
    """Inputs, already rounded to their dtype."""

    title: str
    inputs: Tensors
    causal: bool = False


def random_inputs(dtype: torch.dtype, **changes: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
    """Draw 256 queries and 1,024 keys from the normal distribution, and change some tensors."""
    torch.manual_seed(0)
    lengths = {"q": 256, "k": 1024, "v": 1024, "dout": 256}
    drawn = {name: torch.randn(1, length, 2, 64) for name, length in lengths.items()}
    return {name: changes.get(name, lambda x: x)(x).to(dtype) for name, x in drawn.items()}


def model_inputs(model_name: str) -> Tensors:
    """Record what all of a model's heads get in a training step on 512 tokens of English."""
    inputs: list[tuple[torch.Tensor, ...]] = []
    outputs: list[torch.Tensor] = []

    def record(_layer: object, *arguments: Any, **_options: object) -> tuple[torch.Tensor, None]:
        q, k, v = arguments[:3]
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        inputs.append(tuple(x.transpose(1, 2) for x in (q, k, v)))
        outputs.append(out.transpose(1, 2).contiguous())
        return outputs[-1], None

    AttentionInterface.register("recorded", record)
    model = AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, attn_implementation="recorded"
    )
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    text = " ".join((ROOT / "LICENSE-APACHE").read_text().split())
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=512).input_ids
    gradients = torch.autograd.grad(model(tokens, labels=tokens).loss, outputs)
    layers = [(*qkv, dout) for qkv, dout in zip(inputs, gradients, strict=True)]
    return {
        name: torch.cat(parts, 2).detach().bfloat16()
        for name, parts in zip(("q", "k", "v", "dout"), zip(*layers, strict=True), strict=True)
    }


def cases() -> Iterator[Case]:
    """List the rows of the table."""
    yield Case("Random, bf16", random_inputs(torch.bfloat16))
    yield Case("Random, fp16", random_inputs(torch.float16))
    yield Case("dO / 1,024, fp16", random_inputs(torch.float16, dout=lambda x: x / 1024))
    yield Case("V + 32, bf16", random_inputs(torch.bfloat16, v=lambda x: x + 32))
    yield Case("K + 64, bf16", random_inputs(torch.bfloat16, k=lambda x: x + 64))
    for title, name in MODELS.items():
        inputs = model_inputs(name)
        yield Case(f"{title}, all {inputs['q'].shape[2]} heads, bf16", inputs, causal=True)


def pytorch(case: Case, dtype: torch.dtype) -> Tensors:
    """Run both passes of `scaled_dot_product_attention`."""
    q, k, v, dout = (
        case.inputs[name].to(dtype).transpose(1, 2) for name in ("q", "k", "v", "dout")
    )
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    out = scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=True)
    results = (out.detach(), *torch.autograd.grad(out, inputs, dout))
    return {name: x.transpose(1, 2) for name, x in zip(RESULTS, results, strict=True)}


def ours(case: Case, program: str, device: str, backward: str | None) -> tuple[str, Tensors]:
    """Run both passes on `device`, and also return a title for the results."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.safetensors"), Path(folder, "out.safetensors")
        save_file(case.inputs, source)
        command = [program, "run", str(source), "-o", str(target), "--device", device, "--json"]
        command += ["--causal"] * case.causal + (
            [] if backward is None else ["--backward", backward]
        )
        arch = json.loads(subprocess.check_output(command))["device"]["arch"]
        return arch if backward is None else f"{arch}, {backward}", load_file(target)


def worst_head(got: Tensors, exact: Tensors, name: str) -> float:
    """Give the largest error of any head of one result, in floors."""

    def error(x: torch.Tensor) -> torch.Tensor:
        return (x.double() - exact[name]).square().sum((1, 3)).sqrt()

    return float((error(got[name]) / error(exact[name].to(got[name].dtype))).max())


def floors(got: Tensors, exact: Tensors) -> str:
    """Show that for each result."""
    errors = (worst_head(got, exact, name) for name in RESULTS)
    return " / ".join(f"{x:.1f}" if x < 10 else f"{x:.0f}" for x in errors)


def main() -> None:
    """Print a row per case, with a column for the CPU and for each backward pass of a GPU."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=["cpu"], help="default: cpu")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/flash-attn-hip")
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is missing; run `cargo build --release`")

    for index, case in enumerate(cases()):
        columns = [(f"PyTorch {torch.__version__}", pytorch(case, case.inputs["q"].dtype))]
        for device in arguments.devices:
            for backward in [None] if device == "cpu" else ["five-products", "two-phases"]:
                columns.append(ours(case, str(arguments.binary), device, backward))
        if index == 0:
            print("|", " | ".join([" / ".join(RESULTS), *(title for title, _ in columns)]), "|")
            print("|---" * (1 + len(columns)) + "|")
        exact = pytorch(case, torch.float64)
        cells = [case.title, *(floors(results, exact) for _, results in columns)]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
