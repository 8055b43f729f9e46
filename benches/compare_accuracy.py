#!/usr/bin/env python3
"""Print the errors of flash-attn-hip beside those of PyTorch's CPU attention, as a Markdown table.

Each figure is the worst head's L2 error against float64, in floors. Needs torch, safetensors,
transformers (which downloads GPT-2), and `cargo build --release`.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ("out", "dq", "dk", "dv")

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


def gpt2_inputs() -> Tensors:
    """Record what all 144 heads of GPT-2 get in a training step on 512 tokens of English."""
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    text = " ".join((ROOT / "LICENSE-APACHE").read_text().split())
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=512).input_ids
    packed: list[torch.Tensor] = []
    outputs: list[torch.Tensor] = []
    for block in model.transformer.h:
        block.attn.c_attn.register_forward_hook(lambda _module, _input, qkv: packed.append(qkv))
        block.attn.c_proj.register_forward_pre_hook(lambda _module, x: outputs.append(x[0]))
    gradients = torch.autograd.grad(model(tokens, labels=tokens).loss, outputs)
    layers = [(*qkv.chunk(3, -1), dout) for qkv, dout in zip(packed, gradients, strict=True)]
    return {
        name: torch.cat(parts, -1).detach().unflatten(-1, (-1, 64)).bfloat16()
        for name, parts in zip(("q", "k", "v", "dout"), zip(*layers, strict=True), strict=True)
    }


def cases() -> Iterator[Case]:
    """List the rows of the table."""
    yield Case("Random, bf16", random_inputs(torch.bfloat16))
    yield Case("Random, fp16", random_inputs(torch.float16))
    yield Case("dO / 1,024, fp16", random_inputs(torch.float16, dout=lambda x: x / 1024))
    yield Case("V + 32, bf16", random_inputs(torch.bfloat16, v=lambda x: x + 32))
    yield Case("K + 64, bf16", random_inputs(torch.bfloat16, k=lambda x: x + 64))
    yield Case("GPT-2, all 144 heads, bf16", gpt2_inputs(), causal=True)


def pytorch(case: Case, dtype: torch.dtype) -> Tensors:
    """Run both passes of `scaled_dot_product_attention`."""
    q, k, v, dout = (
        case.inputs[name].to(dtype).transpose(1, 2) for name in ("q", "k", "v", "dout")
    )
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=case.causal)
    results = (out.detach(), *torch.autograd.grad(out, inputs, dout))
    return {name: x.transpose(1, 2) for name, x in zip(RESULTS, results, strict=True)}


def ours(case: Case, binary: Path, device: str) -> tuple[str, Tensors]:
    """Run both passes on `device`, and also return its architecture."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.safetensors"), Path(folder, "out.safetensors")
        save_file(case.inputs, source)
        command = [str(binary), "run", str(source), "-o", str(target), "--device", device, "--json"]
        report = subprocess.check_output(command + ["--causal"] * case.causal)
        return json.loads(report)["device"]["arch"], load_file(target)


def floors(got: Tensors, exact: Tensors) -> str:
    """Give the worst head's error in each result."""

    def worst(name: str) -> float:
        def error(x: torch.Tensor) -> torch.Tensor:
            return (x.double() - exact[name]).square().sum((1, 3)).sqrt()

        return float((error(got[name]) / error(exact[name].to(got[name].dtype))).max())

    return " / ".join(f"{x:.1f}" if x < 10 else f"{x:.0f}" for x in map(worst, RESULTS))


def main() -> None:
    """Print a row per case, with a column per device."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=["cpu"], help="default: cpu")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/flash-attn-hip")
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is missing; run `cargo build --release`")

    for index, case in enumerate(cases()):
        columns = [(f"PyTorch {torch.__version__}", pytorch(case, case.inputs["q"].dtype))]
        columns += [ours(case, arguments.binary, device) for device in arguments.devices]
        if index == 0:
            print("|", " | ".join([" / ".join(RESULTS), *(title for title, _ in columns)]), "|")
            print("|---" * (1 + len(columns)) + "|")
        exact = pytorch(case, torch.float64)
        cells = [case.title, *(floors(results, exact) for _, results in columns)]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
