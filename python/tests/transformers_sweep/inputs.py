"""Inputs for a tiny model, guessed from the arguments of its `forward`."""

import inspect

import torch

from .shrink import TEXT_TOKENS
from .special_calls import call_of
from .special_inputs import SPECIAL_INPUTS

BATCH, TOKENS = 2, 13
PADS = 3


def candidates(model):
    """Give batches to try, the richest first. The first that eager attention runs is used."""
    for types, make in SPECIAL_INPUTS.items():
        if model.config.model_type in types.split():
            yield lambda make=make: make(model.config)
    takes = arguments_of(model)
    text = {name: _tokens() for name in ("input_ids", "decoder_input_ids") if name in takes}
    if "decoder_input_ids" in text:
        # Another length than the encoder's, so that cross-attention is not square.
        text["decoder_input_ids"] = _tokens()[:, :7]
    if "input_ids" in text and not model.can_generate():
        text["input_ids"][:, 8] = _pooled_token(model.config)
    for media in _media(model, takes):
        if "input_ids" in text and model.can_generate():
            yield lambda media=media: _with_placeholders(model, text, media)
        yield lambda media=media: text | media
    if text:
        yield lambda: text
        yield lambda: text | {"attention_mask": torch.ones(BATCH, TOKENS, dtype=torch.long)}
    width = _setting(model.config, "hidden_size", "d_model") or 1
    for name in ("inputs_embeds", "hidden_states", "query_embeds"):
        if name in takes:
            yield lambda name=name: {name: torch.randn(BATCH, TOKENS, width)}


def arguments_of(model):
    call = call_of(model)
    return set(inspect.signature(getattr(call, "forward", call)).parameters)


def padded(batch, side):
    """Mark the first or the last positions of the second row as padding."""
    name = next((name for name in SEQUENCES if name in batch), None)
    if name is None:
        return None
    masks = {"attention_mask": _mask(batch[name].shape[1], side)}
    if "decoder_input_ids" in batch:
        masks["decoder_attention_mask"] = _mask(batch["decoder_input_ids"].shape[1], side)
    return batch | masks


SEQUENCES = "input_ids", "inputs_embeds", "input_values", "input_features"


def packed(lengths, first_position=0):
    """One row of sequences, as `DataCollatorWithFlattening` gives it."""
    positions = torch.cat([torch.arange(length) + first_position for length in lengths])
    return {"input_ids": _tokens(len(positions))[:1], "position_ids": positions[None]}


def boundaries(lengths):
    """What that collator adds for flash attention."""
    starts = torch.tensor([0, *lengths]).cumsum(0).int()
    names = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
    return dict(zip(names, (starts, starts, max(lengths), max(lengths)), strict=True))


def _mask(length, side):
    real = torch.arange(length) < torch.tensor([[length], [length - max(PADS, length // 4)]])
    return (real.flip(1) if side == "left" else real).long()


def _tokens(length=TOKENS):
    return torch.randint(TEXT_TOKENS.start, TEXT_TOKENS[-1], (BATCH, length))


def _pooled_token(config):
    """CLIP reads its result at the end-of-text token, or at the highest. It must not be padding."""
    token = getattr(config.get_text_config(), "eos_token_id", None)
    return token if isinstance(token, int) and token != 2 else TEXT_TOKENS[-1]


def _setting(config, *names):
    """Look in the config of the model's image or audio tower, then in its own."""
    towers = "vision_config", "audio_config", "encoder_config", "encoder", "backbone_config"
    for part in (*(getattr(config, tower, None) for tower in towers), config):
        for name in names:
            if value := getattr(part, name, None):
                return value[0] if isinstance(value, (list, tuple)) else value
    return None


def _media(model, takes):
    def setting(*names, default):
        return _setting(model.config, *names) or default

    channels, patch = (
        setting("num_channels", "in_channels", default=3),
        setting("patch_size", default=16),
    )
    side = min(setting("image_size", default=4 * patch), 224)
    frames = setting("num_frames", "frames_per_clip", default=2)
    if "grid_thw" in takes:
        name = "hidden_states" if "hidden_states" in takes else "pixel_values"
        grid = {"grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
        for depth in (2, 1):
            yield grid | {name: torch.randn(24, channels * depth * patch * patch)}
        yield grid | {name: torch.randn(24, channels, patch, patch)}
        yield grid | {name: torch.randn(1, 24, channels, patch, patch)}
    elif "spatial_shapes" in takes:
        mask = next(
            (name for name in takes if name.startswith("pixel_") and "mask" in name),
            "attention_mask",
        )
        yield {
            "pixel_values": torch.randn(BATCH, 16, channels * patch * patch),
            "spatial_shapes": torch.tensor([[4, 4], [3, 4]]),
            mask: _mask(16, "right"),
        }
    elif "image_grid_thw" not in takes:
        for name in sorted(takes & {"pixel_values", "pixel_values_videos"}):
            yield {name: torch.randn(BATCH, channels, side, side)}
            yield {name: torch.randn(BATCH, frames, channels, side, side)}
            yield {name: torch.randn(BATCH, channels, frames, side, side)}
    if "input_values" in takes:
        yield {"input_values": torch.randn(BATCH, 2400)}
        yield {"input_values": torch.randn(BATCH, 1, 8000)}
        yield {
            "input_values": torch.randn(
                BATCH, setting("max_length", default=1), setting("num_mel_bins", default=1)
            )
        }
    if "input_features" in takes:
        bins = setting(
            "num_mel_bins",
            "feature_projection_input_dim",
            "input_feat_per_channel",
            "input_dim",
            default=80,
        )
        yield {
            "input_features": torch.randn(
                BATCH, bins, 2 * setting("max_source_positions", default=32)
            )
        }
        yield {"input_features": torch.randn(BATCH, 64, bins)}
        yield {"input_features": torch.randn(BATCH, 64, bins), "attention_mask": _mask(64, "right")}
    if "past_values" in takes:
        length = setting("context_length", default=64)
        past = length + max(getattr(model.config, "lags_sequence", [0]))
        yield {"past_values": torch.randn(BATCH, length, 1)}
        yield {"past_values": torch.randn(BATCH, length)}
        yield {
            "past_values": torch.randn(BATCH, length),
            "freq": torch.zeros(BATCH, dtype=torch.long),
        }
        yield {
            "past_values": torch.randn(BATCH, past),
            "past_time_features": torch.randn(BATCH, past, 1),
            "past_observed_mask": torch.ones(BATCH, past),
            "future_values": torch.randn(BATCH, 7),
            "future_time_features": torch.randn(BATCH, 7, 1),
        }


def _with_placeholders(model, text, media):
    """Put as many image tokens into the text as the model's tower gives for the image."""
    with torch.no_grad():
        features = model.get_image_features(media["pixel_values"], return_dict=True).pooler_output
    count = sum(image[..., 0].numel() for image in features) // BATCH
    before, after = text["input_ids"].split([PADS + 1, TOKENS - PADS - 1], 1)
    tokens = torch.cat([before, torch.full((BATCH, count), model.config.image_token_id), after], 1)
    batch = text | media | {"input_ids": tokens}
    if "token_type_ids" in arguments_of(model):
        batch["token_type_ids"] = (tokens == model.config.image_token_id).long()
    return batch
