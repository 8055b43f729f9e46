"""The seeds of the random tests."""

import os


def seeds(default_count: int) -> range:
    """Return so many seeds from 0 on, or those of `FLASH_ATTN_HIP_TEST_SEEDS=FIRST..END`."""
    text = os.environ.get("FLASH_ATTN_HIP_TEST_SEEDS")
    if not text:
        return range(default_count)
    first, _, end = text.partition("..")
    # An empty range would let a sweep pass without having run.
    if not (first.isdecimal() and end.isdecimal() and int(first) < int(end)):
        raise ValueError(f"FLASH_ATTN_HIP_TEST_SEEDS is {text!r}; write FIRST..END, such as 7..8")
    return range(int(first), int(end))
