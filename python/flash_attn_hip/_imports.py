"""Waits for a program to import a module that we must not import for it.

PyTorch reads environment variables as it loads, and programs set them just before they import it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def once_imported(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Run `action` now if the module is loaded, and otherwise as the last step of its import.

    Returns a function that ends the wait.
    """
    waiting = _WATCHER.actions.setdefault(name, [])
    if sys.modules.get(name) is not None:
        action()
    else:
        waiting.append(action)
        if _WATCHER not in sys.meta_path:
            sys.meta_path.insert(0, _WATCHER)
    return lambda: waiting.remove(action) if action in waiting else None


class _Watcher:
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], object]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        waiting = self.actions.get(name)
        if not waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            # A loader may serve other modules too.
            while waiting and module.__name__ == name:
                waiting.pop(0)()

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_WATCHER = _Watcher()
