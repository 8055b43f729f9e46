"""Tiny random models, made by shrinking the fields of a default config by their names."""

import copy
import functools
import importlib
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel, ViTConfig
from transformers.models.auto import modeling_auto

from .overrides import OVERRIDES, VIT

WIDTH, HEADS, HEAD_DIM, VOCABULARY = 64, 4, 16, 256
# Special tokens keep an id below the text's, or get one above it.
TEXT_TOKENS = range(110, 150)
MOST_PARAMETERS = 30_000_000

LAYERS = r"(\w+_)?(num|n)_(\w+_)?layers?|(\w*coder_|[lxr]_)?layers|depth|num_blocks"
# The most that a field may be. The first pattern that matches its name counts.
LIMITS = {
    r"\w*(_id|_ids|_idx|_index|seed|_rate|theta|temperature\w*)": None,
    LAYERS: 2,
    r"depths|\w*layers_per\w*|num_self_attends_per_block": 2,
    r"\w*vocab(_size\w*)?|codebook_size|num_embeddings": VOCABULARY,
    r"\w*(sliding_window(_size)?|attention_window(_size)?|window_len|local_radius)": 4,
    r"local_attention|attention_chunk_size": 6,
    r"index_topk_blocks|\w*experts_per_tok\w*": 2,
    r"num_key_value_heads_\w+|moe_top_?k|moe_k|top_k_experts|\w*shared_experts": 2,
    r"index_topk|indexer_budget": 8,
    r"index_block_size|index_kpool|\w*experts|zero_expert_num": 4,
    r"n_groups?|num_expert_group|topk_group|mamba_n_groups": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_DIM // 2,
    r"\w*(head_dim|dim_head|d_head|attention_head_size)": HEAD_DIM,
    r"d_kv|kv_channels|query_pre\w+": HEAD_DIM,
    r"\w*(_heads?|num_heads_\w+)": HEADS,
    r"\w*(d_state|state_size|chunk_size|num_queries|num_query_tokens|latents)": 16,
    r"num_filters": 8,
    r"max_source_positions|num_conv_pos_embeddings": 16,
    r"max_\w*(position|seq)\w*|n_positions|n_ctx": 512,
    r"\w*(hidden|intermediate|embedding|embed|emb|ffn|proj|projection|bottleneck)_sizes?\w*": WIDTH,
    r"\w*_dimension|pooler_output_size|upsample_groups|upsample_initial_channel|hc_lowrank": WIDTH,
    r"hc_sinkhorn_iters": 2,
    r"(\w+_)?(dims?|rank|width|channels|units)|dim_\w+|d_(model|ff|inner)|n_embd|dff": WIDTH,
}
HEADS_TO_TRY = "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"


# The first three join any two models, and the last one rejects its own defaults.
WITHOUT_DEFAULTS = (
    "encoder-decoder",
    "vision-encoder-decoder",
    "speech-encoder-decoder",
    "gemma4_assistant",
)


class TooLarge(Exception):
    pass


def tiny_config(model_type, **changes):
    cls = CONFIG_MAPPING[model_type]
    fields = {} if model_type in WITHOUT_DEFAULTS else _shrunk(cls().to_dict(), {})
    config = cls(**_merged(_overridden(fields, model_type), changes))
    if model_type == "gemma3n":
        # Its image tower needs `timm`, and the config's validation takes no other.
        vars(config)["vision_config"] = ViTConfig(**VIT, vocab_offset=VOCABULARY, rms_norm_eps=1e-6)
    return config


def tiny_model(cls, config, implementation, seed=0):
    """The same seed gives the same weights, whatever the implementation."""
    parameters = 0

    def count(_module, _name, parameter):
        nonlocal parameters
        parameters += 0 if parameter is None else parameter.numel()
        if parameters > MOST_PARAMETERS:
            raise TooLarge

    torch.manual_seed(seed)
    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        model = cls._from_config(
            copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
        )
    if config.model_type == "rag" and implementation != "hip_attention":
        # Its config does not pass the library's own implementations on to its two models.
        model.set_attn_implementation(implementation)
    # The usual start has flat attention and closed gates, which would hide a fault.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.ndim > 1 and parameter.numel():
                is_stack = parameter.ndim == 3
                fan_in = max(parameter.shape[1:]) if is_stack else parameter[0].numel()
                parameter.normal_(std=fan_in**-0.5)
            elif parameter.is_floating_point():
                parameter += torch.empty_like(parameter).uniform_(0.1, 0.3)
        for name, buffer in model.named_buffers():
            # An audio codec's codebook and a weather model's mesh start as zeros, which would make
            # all tokens alike.
            if name.endswith(("embed_sum", "mesh_spatial_features")):
                buffer.normal_()
    return model.eval()


def model_class(model_type):
    """Prefer one that generates. Give None for a type that only configures a part of a model."""
    heads = [f"MODEL_FOR_{head}" for head in HEADS_TO_TRY]
    if is_also_a_decoder(model_type):
        heads = []
    names = [
        getattr(modeling_auto, f"{x}_MAPPING_NAMES").get(model_type) for x in (*heads, "MODEL")
    ]
    names = [name if isinstance(name, str) else name[0] for name in names if name]
    mapped = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
    for cls in mapped:
        if getattr(cls, "config_class", None) is CONFIG_MAPPING[model_type]:
            return cls
    module = CONFIG_MAPPING[model_type].__module__.replace("configuration_", "modeling_")
    if importlib.util.find_spec(module) is None:
        return next(iter(mapped), None)
    classes = [
        cls
        for name, cls in vars(importlib.import_module(module)).items()
        if isinstance(cls, type) and issubclass(cls, PreTrainedModel)
        if cls.config_class is CONFIG_MAPPING[model_type]
        if "pretrained" not in name.lower() or "forward" in vars(cls)
    ]
    return classes[-1] if classes else next(iter(mapped), None)


def is_also_a_decoder(model_type):
    """As BERT, which is an encoder unless its config says `is_decoder`."""
    return (
        model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and model_type not in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    )


def _shrunk(fields, special_tokens):
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith(
            ("config", "coder", "_args", "backbone", "generator")
        ):
            small[name] = _overridden(_shrunk(value, special_tokens), value.get("model_type"))
        elif re.search(r"token\w*_(id|ids|index)$|(?<!per)_token$", str(name)):
            small[name] = _each(value, lambda id: _token(id, special_tokens))
        elif name == "vocab_size" and value:
            small[name] = VOCABULARY
        elif (limit := _limit(str(name))) is not None:
            small[name] = _each(value, lambda size, limit=limit: min(size, limit))
        else:
            small[name] = value
    _keep_each_kind_of_layer(fields, small)
    _keep_proportions(fields, small)
    return small


@functools.cache
def _limit(name):
    return next((limit for names, limit in LIMITS.items() if re.fullmatch(names, name)), None)


def _each(value, change):
    if isinstance(value, (list, tuple)):
        return [_each(item, change) for item in value]
    return change(value) if type(value) is int else value


def _token(id, special_tokens):
    if id < TEXT_TOKENS.start:
        return id
    return special_tokens.setdefault(id, TEXT_TOKENS.stop + len(special_tokens))


def _keep_each_kind_of_layer(fields, small):
    """Cut the lists with an entry for each layer, so that every kind of layer stays."""
    names = [name for name in fields if re.fullmatch(LAYERS, str(name))]
    for name in [name for name in names if type(fields[name]) is int and fields[name] > 2]:
        count = fields[name]
        lists = [key for key, x in fields.items() if isinstance(x, list) and len(x) == count]
        lists = [key for key in lists if "layer" in key or count > 6]
        own = {int(key): x for key, x in (fields.get("per_layer_config") or {}).items()}
        kinds = [str([own.get(i), *(fields[key][i] for key in lists)]) for i in range(count)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, 1]
        small[name] = len(kept)
        small.update({key: [fields[key][layer] for layer in kept] for key in lists})
        if own:
            shrunk = {new: _shrunk(own[old], {}) for new, old in enumerate(kept) if old in own}
            small["per_layer_config"] = shrunk


def _keep_proportions(fields, small):
    for name, value in fields.items():
        is_kv_heads = re.search(r"(key_value|kv)_heads$", str(name)) and type(value) is int
        heads = fields.get(re.sub("key_value|kv", "attention", str(name)))
        if is_kv_heads and value != heads:
            small[name] = min(value, HEADS // 2)
    if fields.get("qk_rope_head_dim"):
        if fields.get("kv_lora_rank"):
            small["num_key_value_heads"] = small.get("num_attention_heads")
        if fields.get("head_dim") == fields["qk_rope_head_dim"]:
            small["head_dim"] = small["qk_rope_head_dim"]
    if (
        "depths" in fields
        and type(fields.get("embed_dim")) is int
        and isinstance(fields.get("num_heads"), list)
    ):
        # As Swin, whose width doubles with each stage.
        stages = len(fields["depths"])
        small |= {"embed_dim": 8, "num_heads": [2] * stages, "hidden_size": 4 << stages}
    patch = fields.get("patch_size")
    if type(patch) is int and "image_size" in fields and "depths" not in fields:
        small["image_size"] = _each(fields["image_size"], lambda size: min(size, 4 * patch))
    if "tubelet_size" in fields and "num_frames" in fields:
        small |= {"num_frames": 2, "image_size": 72}
    for name in ("out_features", "out_indices"):
        if "stage_names" in fields and "depths" not in fields and fields.get(name):
            small[name] = None
    small.pop("stage_names", None)


def _overridden(fields, model_type):
    for types, changes in OVERRIDES:
        if model_type in types.split():
            fields = _merged(fields, copy.deepcopy(changes))
    return fields


def _merged(fields, changes):
    merged = dict(fields)
    for name, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(fields.get(name), dict)
        merged[name] = _merged(fields[name], value) if is_nested else value
    return {name: value for name, value in merged.items() if value is not ...}
