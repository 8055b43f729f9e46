"""Block lists from PyTorch's tensors and from its `BlockMask`."""
