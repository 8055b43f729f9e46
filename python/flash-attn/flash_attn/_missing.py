"""Tells whoever imports a module of the real `flash_attn` that the stand-in lacks it."""

from __future__ import annotations

import sys
from typing import Any


def explain_failed_imports() -> None:
    """Add the last finder that Python asks, so it hears only of modules that do not exist."""
    sys.meta_path.append(_Explainer)


class _Explainer:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        # A program that only asks `importlib.util.find_spec` must get the answer None.
        if name.startswith("flash_attn.") and sys._getframe(2).f_code.co_name != "find_spec":
            raise ModuleNotFoundError(
                f"No module named {name!r}: this `flash_attn` is the stand-in of flash-attn-hip, "
                "which has only the attention functions, `bert_padding` and the rotary embedding. "
                "Turn off the program's option that needs the module, or run "
                "`pip uninstall flash-attn` and use `python -m flash_attn_hip.launch`"
            )
