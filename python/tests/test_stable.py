"""`stable.txt` lists the released names and arguments, and all of them still work the same way."""

import dataclasses
import importlib
import inspect
from pathlib import Path

MODULES = (
    "",
    ".bert_padding",
    ".distributed",
    ".flash_attn_interface",
    ".flash_mla",
    ".transformers",
)


def arguments(function):
    """Each as `name`, with `@position` unless it is keyword-only, and with `=default`."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "" if parameter.kind == parameter.KEYWORD_ONLY else f"@{position}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{parameter.name}{place}{default}".replace(" ", "")


def members(cls):
    fields = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return [name for name in fields + dir(cls) if not name.startswith("_")]


def current():
    described = []
    for suffix in MODULES:
        module = importlib.import_module(f"flash_attn_hip{suffix}")
        for name in module.__all__:
            item = getattr(module, name)
            if any(item is earlier for earlier in described) or isinstance(item, str):
                yield f"{suffix}.{name}", []
            else:
                yield (
                    f"{suffix}.{name}",
                    members(item) if isinstance(item, type) else arguments(item),
                )
            described.append(item)


def test_nothing_is_lost_and_what_is_new_is_listed():
    lines = [x.split() for x in Path(__file__).with_name("stable.txt").read_text().splitlines()]
    listed = {(name, part) for name, *parts in lines for part in ["", *parts]}
    present = {(name, part) for name, parts in current() for part in ["", *parts]}
    assert not listed - present, "programs rely on these"
    assert not present - listed, "add these to stable.txt"
