#!/usr/bin/env python3
"""Time the forward pass on the CPU beside ONNX Runtime's `MultiHeadAttention`, and print a table.

On AMD's processors that is the fastest peer in fp32. All three get the same threads and tensors,
and are timed as in compare_pytorch.py. Needs onnx and onnxruntime too.
"""

from functools import partial

import onnxruntime
import torch
from compare_pytorch import Call, Shape, best_seconds, print_row, pytorch
from onnx import TensorProto, helper

from flash_attn_hip import flash_attn_func

SHAPES = Shape(512, 64), Shape(2048, 64), Shape(2048, 128), Shape(4096, 128, heads=2, kv_heads=2)


def multi_head_attention(heads: int, inputs: list[torch.Tensor]) -> Call:
    """Prepare a graph of that one operator, which takes `(batch, seq, heads * dim)`."""
    arrays = {name: x.flatten(2).numpy() for name, x in zip("qkv", inputs, strict=True)}
    *ins, out = (helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in "qkvo")
    node = helper.make_node(
        "MultiHeadAttention", "qkv", "o", domain="com.microsoft", num_heads=heads
    )
    sets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "attention", ins, [out])
    model = helper.make_model(graph, opset_imports=sets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    run = partial(session.run, None, arrays)
    expected = flash_attn_func(inputs[0], inputs[1], inputs[2]).flatten(2)
    torch.testing.assert_close(torch.from_numpy(run()[0]), expected)
    return run


def main() -> None:
    """Print GFLOP/s for each shape."""
    titles = "Ours", f"ONNX Runtime {onnxruntime.__version__}", "PyTorch", "Ours / ONNX Runtime"
    print_row("Heads x tokens x dim", *titles, is_title=True)
    for shape in SHAPES:
        q, k, v = torch.randn(3, 1, shape.tokens, shape.heads, shape.head_dim)
        calls: list[Call] = [
            partial(flash_attn_func, q, k, v),
            multi_head_attention(shape.heads, [q, k, v]),
            partial(pytorch, q, k, v, causal=False),
        ]
        rates = [shape.gigaflop("forward") / x for x in best_seconds(calls, rounds=5)]
        print_row(shape, *(f"{rate:.0f}" for rate in rates), f"{rates[0] / rates[1]:.2f}")


if __name__ == "__main__":
    main()
