"""Between padded batches and packed sequences."""

from flash_attn_hip.bert_padding import *  # noqa: F403
