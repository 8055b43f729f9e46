"""One model type with `hip_attention` beside eager attention."""

import contextlib
import copy
import inspect
from unittest import mock

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from flash_attn_hip.transformers import _attention, _masks

from . import inputs
from .shrink import is_also_a_decoder, model_class, tiny_config, tiny_model
from .special_calls import WITHOUT_GRADIENTS, call_of, main_part

# Of the norm of the difference, relative to the norm of eager's result.
TOLERANCES = {"outputs": 1e-4, "gradients": 1e-3}
TEXT = "input_ids", "attention_mask"
# Eager attention gives these NaN or an error.
WITHOUT_EAGER = (
    "nemotron_asr_streaming",
    "nemotron_asr_streaming_encoder",
    "nemotron3_5_asr",
    "qwen2_5_omni_dit",
)
OWN_ATTENTION = "has attention code of its own"
CANNOT_FOLLOW = "does not follow packed sequences"


def outcome(model_type, seed, log=print):
    """Name the checks that passed, or why there were none. A wrong result raises.

    Only a failure of eager attention leaves a check out, and `log` then gets the cause.
    """
    try:
        cls, config = model_class(model_type), tiny_config(model_type)
        if cls is None:
            return "no model"
        eager = tiny_model(cls, config, "sdpa" if model_type in WITHOUT_EAGER else "eager", seed)
    except Exception as error:
        log(f"building: {error!r}")
        return "not shrinkable"
    if not any(map(_takes_any_attention, eager.modules())):
        return _without_the_interface(cls, config)
    batch = _first_that_runs(eager, log)
    if batch is None:
        return "no inputs"
    ours = tiny_model(cls, config, "hip_attention", seed)

    passed = []
    with watching() as watch:
        for name, (run, *arguments) in _checks(eager, batch).items():
            if name == "dynamic" and is_also_a_decoder(model_type):
                config = tiny_config(model_type, is_decoder=True)
                cls = AutoModelForCausalLM._model_mapping[type(config)]
                eager, ours = (tiny_model(cls, config, x, seed) for x in ("eager", "hip_attention"))
            try:
                with _reference(is_packed=name in ("packed", "flattened")):
                    expected = run(eager, *arguments)
                assert all(x.isfinite().all() and x.any() for x in expected.values())
            except Exception as error:
                log(f"{name}: {error!r}")
                continue
            watch.calls = 0
            try:
                got = run(ours, *arguments)
            except ValueError as error:
                if OWN_ATTENTION in str(error):
                    return "own attention"
                if name not in ("packed", "flattened") or CANNOT_FOLLOW not in str(error):
                    raise
                passed.append(f"{name}-refused")
                continue
            assert watch.calls, f"{name}: our kernels did not run"
            assert not (wrong := differences(got, expected)), f"{name}: {wrong}"
            if not passed:
                with watch.hiding_one_key():
                    assert differences(run(ours, *arguments), expected), "a wrong mask goes unseen"
            passed.append(name)
    return " ".join(passed + ["square-mask"] * bool(watch.square_masks)) or "no inputs"


def differences(got, expected):
    errors = {key: float((got[key] - x).norm() / x.norm()) for key, x in expected.items()}
    return {key: error for key, error in errors.items() if not error < TOLERANCES[key]}


def train(model, batch):
    """Give the outputs without those of the padding, and their gradients."""
    outputs = _outputs(model, batch)
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(outputs @ weights, parameters, materialize_grads=True)
    return {"outputs": outputs.detach(), "gradients": torch.cat([x.flatten() for x in gradients])}


def infer(model, batch):
    with torch.no_grad():
        return {"outputs": _outputs(model, batch)}


def generate(model, batch, cache):
    model = main_part(model)
    batch = {name: value for name, value in batch.items() if not name.startswith("decoder_")}
    settings = copy.deepcopy(model.generation_config)
    settings.update(
        max_new_tokens=3,
        do_sample=False,
        eos_token_id=None,
        forced_eos_token_id=None,
        pad_token_id=0,
        decoder_start_token_id=2,
        use_cache=True,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    torch.manual_seed(0)
    logits = model.generate(**copy.deepcopy(batch), generation_config=settings).logits
    return {"outputs": _flattened(logits)}


class Watch:
    """Counts the calls of our kernels, and the masks of several queries that were written out."""

    calls = square_masks = 0

    @contextlib.contextmanager
    def hiding_one_key(self):
        """Make the smallest of mistakes in a mask."""

        def visibility(layer, mask, q, k, arguments, original=_attention.visibility):
            seen = original(layer, mask, q, k, arguments)
            allowed = torch.arange(k.shape[1]).view(1, 1, 1, -1) != 1
            return seen._replace(
                allowed=allowed if seen.allowed is None else seen.allowed & allowed
            )

        with mock.patch.object(_attention, "visibility", visibility):
            yield


@contextlib.contextmanager
def watching():
    watch = Watch()

    def attend(*arguments, original=_attention._attend):
        watch.calls += 1
        return original(*arguments)

    def write_out(request, original=_masks.write_out):
        watch.square_masks += request["q_length"] > 1
        return original(request)

    with (
        mock.patch.object(_attention, "_attend", attend),
        mock.patch.object(_masks, "write_out", write_out),
    ):
        yield watch


def _checks(model, batch):
    if model.config.model_type in WITHOUT_GRADIENTS:
        return {"plain-inference": (infer, batch)}
    checks = {"plain": (train, batch)}
    takes = inputs.arguments_of(model)
    has_padding = "attention_mask" in takes and inputs.padded(batch, "left")
    if has_padding:
        checks |= {side: (train, inputs.padded(batch, side)) for side in ("left", "right")}
    if "input_ids" in batch and "position_ids" in takes and "decoder_input_ids" not in batch:
        # An image that the model cannot do without must not be cut by the lengths of the text.
        image = {} if model.can_generate() else {x: batch[x][:1] for x in batch if x not in TEXT}
        checks["packed"] = train, image | inputs.packed([5, 8]) | {"use_cache": False}
        # With a cache, `transformers` leaves the packing out of the mask. The first sequence is one
        # whole chunk of chunked attention, so that its chunks are the same either way.
        checks["flattened"] = train, image | inputs.packed([6, 7]) | inputs.boundaries([6, 7])
    if model.can_generate() or is_also_a_decoder(model.config.model_type):
        side = "right" if model.config.is_encoder_decoder else "left"
        prompt = inputs.padded(batch, side) if has_padding and "input_ids" in batch else batch
        checks |= {cache: (generate, prompt, cache) for cache in ("dynamic", "static")}
    return checks


def _first_that_runs(model, log):
    for make in inputs.candidates(model):
        try:
            batch = make()
            infer(model, batch)
        except Exception as error:
            log(f"inputs: {error!r}")
        else:
            return batch
    return None


def _outputs(model, batch):
    # Some models draw noise, or the patches to hide, even in evaluation.
    torch.manual_seed(0)
    result = call_of(model)(**copy.deepcopy(batch))
    if isinstance(result, torch.Tensor):
        result = [result]
    values = [x for x in (result.values() if isinstance(result, dict) else result)]
    values = [y for x in values for y in (x if isinstance(x, (list, tuple)) else [x])]
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()]
    for name in ("attention_mask", "decoder_attention_mask"):
        if (real := batch.get(name)) is not None:
            tensors = [_without_padding(x, real.bool()) for x in tensors]
    return _flattened(tensors)


def _without_padding(tensor, real):
    """A model may drop its first token, add one at the end, or give a row for each codebook."""
    if tensor.ndim > 1:
        real = real.repeat_interleave(max(len(tensor) // len(real), 1), 0)
    for rows in (real, real[:, 1:], torch.nn.functional.pad(real, (0, 1), value=True)):
        if tensor.shape[:2] == rows.shape:
            return tensor[rows]
    return tensor


def _flattened(tensors):
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    # A model rules a token out with a huge negative logit, which would swamp the norm.
    return flat.masked_fill(flat <= -1e4, 0)


def _takes_any_attention(layer):
    """Whether a layer looks its attention up by name. The adapter's answer is not trusted."""
    classes = [
        cls for cls in type(layer).__mro__ if cls.__module__.startswith("transformers.models.")
    ]
    methods = (x for cls in classes for x in vars(cls).values() if callable(x))
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods)
    return any(code and "ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def _without_the_interface(cls, config):
    try:
        model = tiny_model(cls, config, "hip_attention")
        # The refusal comes before `forward`, so it needs no inputs.
        with mock.patch.object(model, "forward", lambda: None):
            model()
    except ValueError as error:
        if OWN_ATTENTION not in str(error):
            raise
        return "own attention"
    return "no attention"


def _reference(is_packed):
    """Mend eager attention in the two places where it is not the truth.

    It adds a boolean mask to its scores, as ones and zeros. And it ignores the packing that
    `flash_attention_2` finds in a layer's arguments.
    """

    def get_interface(_interface, _name, eager):
        def attend(layer, query, key, value, attention_mask, *more, **options):
            mask, hidden = attention_mask, torch.finfo(query.dtype).min
            if mask is not None and mask.dtype == torch.bool:
                mask = torch.where(mask, 0.0, hidden)
            sequence = _sequences(layer, query.shape[2], options) if is_packed else None
            if sequence is not None and len(sequence) == key.shape[2]:
                mask = torch.where(
                    sequence[:, None] == sequence, 0.0 if mask is None else mask, hidden
                )
            return eager(layer, query, key, value, mask, *more, **options)

        return attend

    return mock.patch.object(AttentionInterface, "get_interface", get_interface)


def _sequences(layer, tokens, options):
    """Number each token's packed sequence, or give None if the layer is told of none."""
    positions, starts = options.get("position_ids"), options.get("cu_seq_lens_q")
    if starts is not None and starts[-1] == tokens:
        return torch.bucketize(torch.arange(tokens), starts, right=True)
    # A sparse layer has already chosen its keys from the whole row.
    is_sparse = options.get("indices") is not None or getattr(layer, "indexer", None) is not None
    if positions is not None and positions.shape == (1, tokens) and not is_sparse:
        return (positions[0] == 0).cumsum(0)
    return None
