"""Importing this registers our operators with PyTorch, as loading an exported program needs.

Importing both `flash_attn_hip` and `torch`, in either order, does that too. The operators' schemas
are not a part of the stable interface.
"""

import importlib

from ._imports import once_imported
from ._torch import autograd as _autograd  # noqa: F401
from ._torch import registry as _registry
from ._torch import vmap as _vmap  # noqa: F401

_registry.add_entry(lambda: importlib.import_module("._torch.switch", __package__).Overrides())
# That module imports Triton, which is slow.
once_imported(
    "torch.utils.flop_counter", lambda: importlib.import_module("._torch.flops", __package__)
)
