"""Not Dao-AILab's package: a stand-in with its interface, which runs on `flash_attn_hip`."""

import pkgutil

from . import _missing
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
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
__version__ = "2.8.4+hip"

# flash-attention 4 installs itself as `flash_attn.cute`, perhaps in another folder.
__path__ = pkgutil.extend_path(__path__, __name__)
_missing.explain_failed_imports()
