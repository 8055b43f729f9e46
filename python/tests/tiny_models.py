"""Real libraries' models with tiny configs. Each function returns a model and a way to run it."""

import torch
import transformers


def vit():
    import timm

    model = timm.create_model("vit_tiny_patch16_224", img_size=48, depth=2)
    image = torch.randn(2, 3, 48, 48)
    return model, lambda: model(image)


def unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    latents, text = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 16)
    return model, lambda: model(latents.to(model.dtype), 10, text.to(model.dtype)).sample


def flux():
    import diffusers

    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    floats = torch.randn(2, 16, 4), torch.randn(2, 7, 32), torch.randn(2, 32), torch.ones(2)
    positions = torch.randn(16, 3), torch.randn(7, 3)
    return model, lambda: model(*(x.to(model.dtype) for x in floats), *positions).sample


def wan():
    import diffusers

    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        ffn_dim=32,
        num_layers=2,
        rope_max_seq_len=32,
    )
    video, text, time = torch.randn(1, 4, 2, 8, 8), torch.randn(1, 7, 16), torch.tensor([10])
    return model, lambda: model(video.to(model.dtype), time, text.to(model.dtype)).sample


def image_vae():
    """Its one head is as wide as that of Stable Diffusion's."""
    import diffusers

    model = diffusers.AutoencoderKL(block_out_channels=(512,), layers_per_block=1)
    image = torch.randn(1, 3, 6, 6)
    return model, lambda: model(image).sample


def video_vae():
    """Its one head is as wide as that of Wan's."""
    import diffusers

    model = diffusers.AutoencoderKLWan(
        base_dim=384, dim_mult=[1], num_res_blocks=1, temperal_downsample=[]
    )
    # They start at zero, which would hide the attention.
    for layer in model.modules():
        if hasattr(layer, "to_qkv"):
            layer.proj.weight.data.normal_(0, 0.05)
    video = torch.randn(1, 3, 1, 4, 4)
    return model, lambda: model(video).sample


def both_passes(model, run):
    out = run()
    weights = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(out.float().square().mean(), weights, allow_unused=True)
    return out, torch.cat([x.flatten() for x in gradients if x is not None])


def assert_alike(got, expected, tolerance=1e-4):
    for result, wanted in zip(got, expected, strict=True):
        assert (result.float() - wanted).norm() <= tolerance * wanted.norm()


_SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    # Large enough for attention to decide the result.
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
LANGUAGE_MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 2.0},
    "gpt_oss": _EXPERTS | {"sliding_window": 8},
    "gpt_oss without windows": _EXPERTS | {"layer_types": ["full_attention"] * 2},
}


def language_model(name, implementation):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.split()[0], **_SIZES | LANGUAGE_MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    for layer in model.modules():
        if hasattr(layer, "sinks"):
            layer.sinks.data.normal_(3)
    return model.eval()


PROMPTS = [[(7 * n + length) % 120 + 2 for n in range(length)] for length in (3, 40, 17, 30)]


def one_at_a_time(model):
    runs = (model.generate(torch.tensor([x]), max_new_tokens=12, do_sample=False) for x in PROMPTS)
    return [run[0, -12:].tolist() for run in runs]


def in_one_batch(model, **options):
    """The longest prompts are cut into chunks, so some steps mix them with decoding."""
    options = {"page_size": 16, "num_blocks": 64, "max_batch_tokens": 32} | options
    results = model.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**options),
        progress_bar=False,
    )
    assert [result.error for result in results.values()] == [None] * len(PROMPTS)
    return [result.generated_tokens for result in results.values()]
