"""How to run the models that one call of `forward` does not take through their attention."""

import contextlib
import functools
import importlib

import torch
from transformers.masking_utils import create_causal_mask

# These turn gradients off around all of their attention.
WITHOUT_GRADIENTS = (
    "edgetam_video",
    "qwen2_5_omni_token2wav",
    "sam2_video",
    "sam3_tracker_video",
    "sam3_video",
    "xcodec",
)


def call_of(model):
    """Give what takes a batch: for most types, the model itself."""
    if call := SPECIAL_CALLS.get(model.config.model_type):
        return functools.partial(call, model)
    return main_part(model)


def main_part(model):
    """Qwen's Omni models have no `forward`. The parts that speak are model types of their own."""
    return model.thinker if model.config.model_type in ("qwen2_5_omni", "qwen3_omni_moe") else model


def with_causal_mask(model, inputs_embeds, **batch):
    """A part of BLT gets its mask from the whole."""
    mask = create_causal_mask(model.config, inputs_embeds, None, None)
    return model(inputs_embeds=inputs_embeds, attention_mask=mask, **batch)


def encode_and_decode(model, pixel_values, codes):
    sizes = torch.tensor([pixel_values.shape[-2:]] * len(pixel_values))
    return model.encode(pixel_values, sizes).last_hidden_state, model.decode(codes)


def semantic_features(model, input_values):
    """Give them before they are rounded to codes, which would hide a small fault."""
    with _recording(model.semantic_model) as features:
        model(input_values)
    return features


def denoise(model, **batch):
    """Give each step of the diffusion. With random weights, the sound is all clipped."""
    with _recording(model.code2wav_dit_model) as steps:
        model(**batch)
    return steps


def text_features(model, **batch):
    """Only the text tower calls us, and the boxes' large values would swamp its share."""
    # These would keep the features of a text from the last call, without their gradients.
    for name in ("language_cache_class", "language_cache_prompt"):
        setattr(model, name, _module_of(model).OmDetTurboLRUCache(model.config.cache_size))
    with _recording(model.language_backbone.model) as features:
        model(**batch)
    return features


def fold(model, atoms, distogram_atom_idx, **batch):
    """`forward` is only the trunk, and the diffusion after it has no gradients."""
    batch["attention_mask"] = batch.pop("real_tokens")
    trunk = model(**batch, atom_inputs=_module_of(model).EsmFold2AtomInputs(**atoms))
    folded = model.fold(**batch, **atoms, distogram_atom_idx=distogram_atom_idx)
    positions = folded.sample_atom_coords[atoms["atom_attention_mask"]]
    return trunk.distogram_logits, trunk.single_inputs, positions


def track_a_point(model, video, point):
    session = _session(model, video)
    click = {"point_coords": point, "point_labels": torch.ones(1, 1, 1, dtype=torch.int32)}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, click)
    session.obj_with_new_inputs = [1]
    return _track(model, session, model.memory_attention, model.mask_decoder)


def track_a_phrase(model, video, phrase):
    session = _session(model, video)
    prompt = session.add_prompt("phrase")
    session.prompt_input_ids[prompt] = phrase
    session.prompt_attention_masks[prompt] = torch.ones_like(phrase)
    tracker = model.tracker_model
    parts = model.detector_model, tracker.memory_attention, tracker.mask_decoder
    return _track(model, session, *parts)


def _session(model, video):
    name = type(model).__name__.removesuffix("Model") + "InferenceSession"
    return getattr(_module_of(model), name)(video, *video.shape[-2:], dtype=video.dtype)


def _track(model, session, *parts):
    """Give the outputs of the parts. The model's own are a constant if it sees no object."""
    with _recording(*parts) as outputs:
        for frame in range(session.num_frames):
            model(session, frame_idx=frame)
    return outputs


@contextlib.contextmanager
def _recording(*parts):
    outputs, called = [], set()

    def record(part, _arguments, result):
        called.add(part)
        if isinstance(result, torch.Tensor):
            result = [result]
        outputs.extend(result.values() if isinstance(result, dict) else result)

    with contextlib.ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_hook(record))
        yield outputs
    assert called == set(parts), "a part did not run"


def _module_of(model):
    return importlib.import_module(type(model).__module__)


# Each takes the model and a batch.
SPECIAL_CALLS = {
    "blt_local_decoder": with_causal_mask,
    "blt_local_encoder": with_causal_mask,
    "edgetam_video": track_a_point,
    "emu3_vqgan": encode_and_decode,
    "esmfold2": fold,
    "omdet-turbo": text_features,
    "qwen2_5_omni_token2wav": denoise,
    "sam2_video": track_a_point,
    "sam3_tracker_video": track_a_point,
    "sam3_video": track_a_phrase,
    "xcodec": semantic_features,
}
