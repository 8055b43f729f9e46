"""PyTorch's plumbing. Only these modules, and the public ones for PyTorch alone, import it."""
