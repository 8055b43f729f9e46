"""Our kernels in the models of Hugging Face's `transformers` 5.

    flash_attn_hip.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="hip_attention")

Eager attention defines the result: it obeys the mask, and no flag of a layer. So a model gets
eager's mask, which is written out only if the model reads it.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention
from ._batching import allow_continuous_batching
from ._masks import make_mask
from ._models import NAME, watch_models

__all__ = ["register"]


def register() -> None:
    """Make `attn_implementation="hip_attention"` available. Call it before loading a model."""
    AttentionInterface.register(NAME, attention)
    # Kosmos-2.5's image tower looks for an attribute instead, and would quietly stay eager.
    setattr(AttentionInterface, NAME, staticmethod(attention))
    # Without a mask function under the same name, `transformers` would drop the padding.
    AttentionMaskInterface.register(NAME, make_mask)
    watch_models()
    allow_continuous_batching()
