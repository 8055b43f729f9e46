"""Of the operations of `flash_attn`, the stand-in has only `triton.rotary`."""
