"""Of the layers of `flash_attn`, the stand-in has only `rotary`."""
