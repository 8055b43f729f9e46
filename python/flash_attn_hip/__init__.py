"""Exact flash attention, forward and backward, for AMD and NVIDIA GPUs and for CPUs.

A replacement for `flash_attn`:

    from flash_attn_hip import flash_attn_func

    out = flash_attn_func(q, k, v, causal=True)  # (batch, seq, heads, dim)

`activate()` sends PyTorch's own attention here, and `scaled_dot_product_attention` replaces it in
one place. `flex_attention` takes PyTorch's `BlockMask`. `forward` and `backward` serve arrays
without autograd, `transformers.register()` serves Hugging Face models, `flash_mla` has FlashMLA's
functions, and `distributed` spreads a sequence over GPUs. Importing this package needs no GPU, does
not import PyTorch, and changes no call of PyTorch's.
"""

import importlib
from typing import TYPE_CHECKING

from ._block_lists import BlockLists
from ._explicit import Gradients, Output, backward, dropout_mask, forward
from ._flex import flex_attention
from ._imports import once_imported
from ._native import DeviceArray, __version__
from ._sdpa import scaled_dot_product_attention
from ._settings import set_batch_invariant, set_workspace_limit
from ._summary import Summary, summary
from ._switch import activate, deactivate
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "BlockLists",
    "DeviceArray",
    "Gradients",
    "Output",
    "Summary",
    "__version__",
    "activate",
    "backward",
    "deactivate",
    "dropout_mask",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "forward",
    "scaled_dot_product_attention",
    "set_batch_invariant",
    "set_workspace_limit",
    "summary",
]

if TYPE_CHECKING:
    from . import bert_padding as bert_padding
    from . import distributed as distributed
    from . import flash_mla as flash_mla
    from . import ops as ops
    from . import transformers as transformers
else:
    once_imported("torch", lambda: importlib.import_module(f"{__name__}.ops"))

    def __getattr__(name: str) -> object:
        if name in ("bert_padding", "distributed", "flash_mla", "ops", "transformers"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
