"""What `hip_attention` needs of a whole model, checked when it is built or switched to us.

`transformers` accepts any registered name for any model, also for one that will never call it, and
offers no hook to object. So three methods of `PreTrainedModel` are wrapped.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch.nn import Module
from transformers import PreTrainedModel

from .._arguments import invalid
from . import _sparse
from ._layers import calls_the_interface, class_tables, is_attention

# It must not contain "flash", or `transformers` looks for its own kernels.
NAME = "hip_attention"


@functools.cache
def watch_models() -> None:
    """Wrap the methods, once."""
    for wrapper in (get_correct_attn_implementation, post_init, set_attn_implementation):
        original = getattr(PreTrainedModel, wrapper.__name__)
        setattr(PreTrainedModel, wrapper.__name__, _wrapped(original, wrapper))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, model, *args, **kwargs)

    return method


def get_correct_attn_implementation(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Before the layers are built: a model that picks them from a table would get a `KeyError`.

    With eager's layers it is built, and then judged like any other.
    """
    chosen = original(model, *args, **kwargs)
    if chosen == NAME:
        for base in type(model).__mro__:
            for table in class_tables(base):
                table.setdefault(NAME, table["eager"])
    return chosen


def post_init(original: Any, model: Any) -> None:
    """After the layers are built."""
    original(model)
    _keep_sparse_masks(model)
    if not _is_ours(model):
        return
    if model.config.model_type == "rag":
        # Its config does not hand the setting down to its two models.
        model.set_attn_implementation(NAME)
    elif _has_its_own_attention(model):
        # Not an error yet: this may become a part of a model whose other parts we do serve.
        model.register_forward_pre_hook(_refuse_call)
    else:
        _excuse_parts(model)


def set_attn_implementation(
    original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any
) -> None:
    """When a finished model is switched."""
    is_by_part = isinstance(attn_implementation, dict)
    is_asked = (attn_implementation.get("") if is_by_part else attn_implementation) == NAME
    if is_asked and _has_its_own_attention(model):
        _refuse(model.config)
    original(model, attn_implementation, *args, **kwargs)
    _keep_sparse_masks(model)
    if is_asked:
        _excuse_parts(model)


def _is_ours(model: Any) -> bool:
    return bool(model.config._attn_implementation == NAME)


def _has_its_own_attention(model: Any) -> bool:
    """Whether no layer calls us, or, as in GIT, only a tower beside the model's main layers."""
    layers: set[type] = {type(layer) for layer in model.modules()}
    if not any(map(calls_the_interface, layers)):
        return any(map(is_attention, layers))
    picked = {table.get("eager") for table in class_tables(type(model))}
    main = set(_main_layers(model, model.config))
    return bool(picked & main) and not any(map(calls_the_interface, main))


def _main_layers(module: Module, config: Any) -> Iterator[type]:
    """Give the classes of the layers outside the parts that have a config of their own."""
    for child in module.children():
        if not isinstance(child, PreTrainedModel) or type(child.config) is type(config):
            yield type(child)
            yield from _main_layers(child, config)


def _excuse_parts(model: Module) -> None:
    """Let the parts of a model that we serve keep their own attention, and say so."""
    kept = set()
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and _has_its_own_attention(part):
            kept.add(part.config.model_type or type(part).__name__)
            hooks = part._forward_pre_hooks
            for key in [key for key, hook in hooks.items() if hook is _refuse_call]:
                del hooks[key]
    if kept:
        parts = ", ".join(sorted(kept))
        message = f"{NAME} leaves out the parts with attention code of their own: {parts}"
        warnings.warn(message, stacklevel=4)


def _refuse_call(model: Any, _: Any) -> None:
    if _is_ours(model):
        _refuse(model.config)


def _refuse(config: Any) -> NoReturn:
    reason = f"{config.model_type or type(config).__name__} has attention code of its own"
    raise ValueError(invalid("attn_implementation", reason, 'load this model with "eager"'))


class _EagerInOurPlace:
    """Stands in for the config of a layer that reads only the implementation's name from it."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def _attn_implementation(self) -> Any:
        name = self.config._attn_implementation
        return "eager" if name == NAME else name


def _keep_sparse_masks(model: Any) -> None:
    """Have MiniMax-M3 name the keys of the blocks that it selects, as it does for eager attention.

    It takes any name but "eager" and "sdpa" for its own kernel, which gets only the blocks, and so
    never learns of the padding.
    """
    if model.config.model_type.startswith("minimax_m3"):
        for layer in model.modules():
            is_indexer = type(layer).__name__.endswith("Indexer")
            if is_indexer and not isinstance(layer.config, _EagerInOurPlace):
                layer.config = _EagerInOurPlace(layer.config)
                layer.register_forward_hook(_pass_selection_on)


def _pass_selection_on(indexer: Any, arguments: tuple[Any, ...], results: tuple[Any, Any]) -> Any:
    """Send those keys to our attention, before the layer makes a square mask of them."""
    is_ours = indexer.config.config._attn_implementation == NAME
    if is_ours and results[1] is not None and _sparse.suit(arguments[0]):
        return _sparse.Selection(results[1]), None
    return None
