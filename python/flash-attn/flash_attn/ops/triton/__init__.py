"""The name is that of `flash_attn`. Nothing here needs Triton."""
