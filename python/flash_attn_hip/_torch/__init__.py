"""PyTorch's plumbing. Only these modules, and the public ones for PyTorch alone, import it."""

# First of all: the end of PyTorch's import loads modules of this package, and none of them may be
# half loaded then.
import torch as _  # noqa: F401
