"""Inputs for the models whose `forward` takes more than tokens, an image or a sound."""

import torch


def tokens(length):
    return torch.randint(110, 149, (2, length))


def lengths(*real):
    return (torch.arange(max(real)) < torch.tensor(real)[:, None]).long()


def image(config):
    return torch.randn(2, 3, config.image_size, config.image_size)


def tiles(config):
    return {
        "pixel_values": torch.randn(2, 1, 4, 3, config.image_size, config.image_size),
        "aspect_ratio_ids": torch.tensor([[6], [2]]),
        "aspect_ratio_mask": lengths(4, 2)[:, None],
    }


def instructed(config, is_video):
    placeholders = torch.full((2, config.num_query_tokens), 200)
    pixels = image(config.vision_config)
    return {
        "pixel_values": pixels[:, None] if is_video else pixels,
        "input_ids": torch.cat([tokens(8), placeholders, tokens(5)], 1),
        "qformer_input_ids": tokens(5),
    }


def patches(width):
    cells = torch.cartesian_prod(torch.arange(1, 4), torch.arange(1, 4)).expand(2, -1, -1)
    return {"flattened_patches": torch.cat([cells, torch.randn(2, 9, width)], -1)}


def frames(config, count):
    side = config.image_size
    return {"pixel_values_videos": torch.randn(2, count, 3, side, side)}


def weather(config):
    """The 42 nodes of the mesh are 3 blocks of 16. A block has its neighbours' keys too."""
    queries = torch.arange(48).view(3, 1, 16, 1)
    keys = queries[:, :, :1] + torch.arange(-16, 32)
    is_near = ((queries - keys).abs() < 16) & ((queries + keys) % 3 != 1)
    spatial = config.num_node_spatial_features
    return {
        "grid_features": torch.randn(2, config.num_grid_input_channels - spatial, 3, 4),
        "global_features": torch.randn(2, config.num_mesh_input_channels - spatial),
        "noise": torch.randn(2, config.noise_channels),
        "attention_mask": is_near & (queries < 42) & (keys >= 0) & (keys < 42),
    }


def proteins(config):
    """Two chains in each row, and three atoms in each residue."""
    index = torch.arange(7).repeat(2, 1)
    chain, residue = (index > 2).long(), index.repeat_interleave(3, 1)
    return {
        "input_ids": tokens(7) - 105,
        "real_tokens": lengths(7, 5).bool(),
        "token_index": index,
        "residue_index": index,
        "asym_id": chain,
        "entity_id": chain,
        "sym_id": torch.zeros_like(index),
        "mol_type": torch.zeros_like(index),
        "res_type": tokens(7) % config.num_res_types,
        "token_bonds": torch.zeros(2, 7, 7, 1),
        "distogram_atom_idx": 3 * index,
        "atoms": {
            "ref_pos": torch.randn(2, 21, 3),
            "ref_charge": torch.zeros(2, 21),
            "atom_attention_mask": lengths(21, 15).bool(),
            "ref_element": tokens(21) - 110,
            "ref_atom_name_chars": tokens(84).view(2, 21, 4) - 110,
            "ref_space_uid": residue,
            "atom_to_token": residue,
        },
    }


def clicked_video(side):
    return {"video": torch.randn(3, 3, side, side), "point": torch.rand(1, 1, 1, 2) * side}


def padded_video():
    return {
        "pixel_values_videos": torch.randn(2, 4, 3, 64, 64),
        "padding_mask_videos": lengths(4, 3),
    }


def padded_audio():
    return {"input_values": torch.randn(2, 1, 7680), "padding_mask": lengths(7680, 5760)}


# Each takes the model's config.
SPECIAL_INPUTS = {
    "mllama": lambda c: tiles(c.vision_config) | {"input_ids": tokens(13)},
    "mllama_vision_model": tiles,
    "mllama_text_model": lambda c: {
        "input_ids": tokens(13),
        "cross_attention_states": torch.randn(2, 9, 64),
    },
    "instructblip": lambda c: instructed(c, is_video=False),
    "instructblipvideo": lambda c: instructed(c, is_video=True),
    "blip-2": lambda c: {k: v for k, v in instructed(c, False).items() if "qformer" not in k},
    "blip_2_qformer": lambda c: {
        "query_embeds": torch.randn(2, 13, 64),
        "encoder_hidden_states": torch.randn(2, 9, 64),
    },
    "idefics": lambda c: {
        "input_ids": tokens(13),
        "pixel_values": image(c.vision_config)[:, None],
        "image_attention_mask": torch.ones(2, 13, 1, dtype=torch.long),
    },
    "idefics2_perceiver": lambda c: {
        "context": torch.randn(2, 13, 64),
        "attention_mask": lengths(13, 9),
    },
    "kosmos-2": lambda c: {
        "input_ids": tokens(13),
        "image_embeds": torch.randn(2, 2, 64),
        "image_embeds_position_mask": lengths(2, 2, 13)[:2].roll(5, 1),
    },
    "pix2struct": lambda c: (
        patches(c.vision_config.patch_embed_hidden_size) | {"decoder_input_ids": tokens(7)}
    ),
    "pix2struct_vision_model kosmos_2_5_vision_model": lambda c: patches(c.patch_embed_hidden_size),
    "udop": lambda c: {
        "input_ids": tokens(13),
        "bbox": torch.rand(2, 13, 4),
        "pixel_values": image(c),
        "decoder_input_ids": tokens(7),
    },
    "clap": lambda c: {"input_ids": tokens(13), "input_features": torch.randn(2, 1, 64, 64)},
    "decision_transformer": lambda c: {
        "states": torch.randn(2, 5, c.state_dim),
        "actions": torch.randn(2, 5, c.act_dim),
        "returns_to_go": torch.randn(2, 5, 1),
        "timesteps": tokens(5),
        "attention_mask": lengths(5, 5),
    },
    "dia": lambda c: {"input_ids": tokens(13), "decoder_input_ids": tokens(63).view(2, 7, 9)},
    "dia_decoder": lambda c: {
        "input_ids": tokens(117).view(2, 13, 9),
        "encoder_hidden_states": torch.randn(2, 9, 64),
    },
    "florence_vision": lambda c: {"hidden_states": torch.randn(2, 3, 64, 64)},
    "gemma4_vision": lambda c: {
        "pixel_values": torch.rand(2, 36, 3 * c.patch_size**2),
        "pixel_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(
            2, -1, -1
        ),
    },
    "minicpm_ocr_vision minicpmv4_6_vision minicpmv4_7_vision": lambda c: {
        "pixel_values": torch.randn(1, 3, c.patch_size, 48 * c.patch_size),
        "target_sizes": torch.tensor([[4, 4], [4, 8]], dtype=torch.int32),
    },
    "molmo2_vision molmo3_vision": lambda c: {
        "pixel_values": torch.randn(2, 16, 3 * c.patch_size**2)
    },
    "video_llama_3_vision": lambda c: {
        "pixel_values": torch.randn(24, 3 * c.patch_size**2),
        "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]]),
        "merge_sizes": torch.tensor([1, 1]),
    },
    "videoprism": lambda c: frames(c.vision_config, 2) | {"input_ids": tokens(13)},
    "muse_glimmer_assistant": lambda c: {
        "noise_embeds": torch.randn(2, 5, 64),
        "attention_mask": lengths(14, 14),
        "context_hidden_states": torch.randn(2, 9, 64 * len(c.target_layer_ids)),
    },
    "deepseek_ocr2_encoder": lambda c: {"inputs_embeds": torch.randn(2, 12, 64), "num_patches": 6},
    "audioflamingo3_encoder": lambda c: {
        "input_features": torch.randn(2, c.num_mel_bins, 32),
        "input_features_mask": lengths(32, 20),
    },
    "qwen3_asr_encoder": lambda c: {
        "input_features": torch.randn(2, c.num_mel_bins, 100),
        "input_features_mask": lengths(100, 60),
    },
    "qwen2_5_omni_audio_encoder qwen3_omni_moe_audio_encoder": lambda c: {
        "input_features": torch.randn(c.num_mel_bins, 100),
        "feature_lens": torch.tensor([60, 40]),
        "aftercnn_lens": torch.tensor([30, 20]),
    },
    "fun_asr_nano_encoder": lambda c: {
        "input_features": torch.randn(2, 13, c.input_size),
        "input_features_mask": lengths(13, 9),
    },
    "granite_speech5_ctc granite_speech5_encoder": lambda c: {
        "input_features": torch.randn(2, 64, 320)
    },
    "nemotron3_5_transcribe_audio": lambda c: {"input_features": torch.randn(2, 64, 128)},
    "liquid_codec liquid_codec_encoder": lambda c: {"input_features": torch.randn(2, 1923, 16)},
    "phi4_multimodal_audio": lambda c: {
        "hidden_states": torch.randn(2, 64, c.input_size),
        "mask": lengths(64, 40),
    },
    "voxtral_realtime_encoder": lambda c: {"inputs_embeds": torch.randn(2, 13, 64)},
    "voxtral_realtime_text": lambda c: {"input_ids": tokens(13), "t_cond": torch.randn(1, 64)},
    "voxtral_realtime": lambda c: {
        "input_ids": tokens(8),
        "input_features": torch.randn(2, 128, 64),
    },
    "moshi_depth": lambda c: {
        "input_ids": tokens(8),
        "last_hidden_state": torch.randn(2, 8, c.input_size),
    },
    "molmo2_adapter molmo3_adapter": lambda c: {
        "image_features": torch.randn(2, 16, 128),
        "pooled_patches_idx": torch.arange(32).view(8, 4),
    },
    "gemma3n nemo_speechlm": lambda c: {"input_ids": tokens(13)},
    "t5gemma2_decoder": lambda c: {
        "input_ids": tokens(13),
        "encoder_hidden_states": torch.randn(2, 9, 64),
    },
    "unlimited_ocr_vision_encoder": lambda c: {
        "pixel_values": image(c),
        "patch_embeds": torch.randn(2, 64, 4, 4),
    },
    "gemma4_assistant gemma4_unified_assistant": lambda c: {
        "inputs_embeds": torch.randn(2, 1, 128),
        "position_ids": torch.tensor([[9], [9]]),
        "attention_mask": lengths(9, 9),
        "shared_kv_states": {
            "sliding_attention": tuple(torch.randn(2, 2, 2, 9, 16)),
            "full_attention": tuple(torch.randn(2, 2, 2, 9, 32)),
        },
    },
    "neucodec xcodec2": lambda c: {
        "input_values": torch.randn(2, 1, 2560),
        "input_features": torch.randn(2, 8, 64),
    },
    "sam3_mask_decoder sam3_lite_text_mask_decoder": lambda c: {
        "decoder_queries": torch.randn(2, 5, 64),
        "backbone_features": [torch.randn(2, 64, side, side) for side in (16, 8, 4)],
        "encoder_hidden_states": torch.randn(2, 16, 64),
        "prompt_features": torch.randn(2, 7, 64),
        "prompt_mask": lengths(7, 4).bool(),
    },
    "pi05": lambda c: {
        "actions": torch.randn(2, c.chunk_size, c.max_action_dim),
        "input_ids": torch.cat([tokens(8), torch.full((2, 16), c.vlm_config.image_token_id)], 1),
        "attention_mask": lengths(24, 24),
        "pixel_values": image(c.vlm_config.vision_config)[:, None],
        "pixel_attention_mask": torch.ones(2, 1, dtype=torch.bool),
    },
    "pe_audio": lambda c: {"input_ids": tokens(13), "input_values": torch.randn(2, 1, 6000)},
    "timesfm": lambda c: {
        "past_values": torch.randn(2, 128),
        "past_values_padding": 1 - lengths(128, 128),
        "freq": torch.zeros(2, 1, dtype=torch.long),
    },
    "efficientloftr lightglue": lambda c: {"pixel_values": torch.rand(1, 2, 3, 64, 64)},
    "oneformer": lambda c: {
        "pixel_values": torch.randn(2, 3, 64, 64),
        "task_inputs": tokens(c.task_seq_len),
    },
    "pi0": lambda c: {
        "state": torch.randn(2, c.max_state_dim),
        "actions": torch.randn(2, c.chunk_size, c.max_action_dim),
        "input_ids": torch.cat([tokens(8), torch.full((2, 16), c.vlm_config.image_token_id)], 1),
        "attention_mask": lengths(24, 24),
        "pixel_values": image(c.vlm_config.vision_config)[:, None],
        "pixel_attention_mask": torch.ones(2, 1, dtype=torch.bool),
    },
    "sam3_detr_decoder sam3_lite_text_detr_decoder": lambda c: {
        "vision_features": torch.randn(2, 16, 64),
        "text_features": torch.randn(2, 5, 64),
        "vision_pos_encoding": torch.randn(2, 16, 64),
        "spatial_shapes": torch.tensor([[4, 4]]),
    },
    "sam3_detr_encoder sam3_lite_text_detr_encoder": lambda c: {
        "vision_features": [torch.randn(2, 64, 4, 4)],
        "text_features": torch.randn(2, 5, 64),
        "vision_pos_embeds": [torch.randn(2, 64, 4, 4)],
    },
    "qwen2_5_omni_dit": lambda c: {
        "hidden_states": torch.randn(2, 6 * c.repeats, c.mel_dim),
        "condition_vector": torch.randn(2, 20, c.mel_dim),
        "speaker_embedding": torch.randn(2, 6 * c.repeats, c.enc_emb_dim),
        "quantized_code": tokens(6),
        "time_step": torch.tensor(0.5),
        "apply_cfg": False,
    },
    "blt_local_decoder": lambda c: {
        "inputs_embeds": torch.randn(2, 13, 64),
        "patch_embeds": torch.randn(2, 5, c.hidden_size_global),
    },
    "blt_local_encoder": lambda c: {
        "inputs_embeds": torch.randn(2, 13, 64),
        "patch_ids": torch.arange(13).repeat(2, 1) // 3,
        "num_patches": 5,
    },
    "depth_pro": lambda c: {"pixel_values": torch.randn(1, 3, 128, 128)},
    "dots3_note_audio_encoder": lambda c: {
        "input_features": torch.randn(2, c.feature_size, 64),
        "chunk_sample_lengths": torch.tensor([64, 40]) * c.hop_length,
    },
    "emu3_vqgan": lambda c: {
        "pixel_values": torch.randn(1, 3, 8, 8),
        "codes": tokens(8).view(1, 4, 4),
    },
    "inkling2_vision": lambda c: {
        "pixel_values": torch.randn(6, 2 * c.patch_size, 2 * c.patch_size, 3),
        "image_grid_thw": torch.tensor([[1, 2, 2], [1, 1, 2]]),
    },
    "jev": lambda c: {
        "input_ids": tokens(13)[:1],
        "marks": torch.tensor([[5, 9, 13]]),
        "num_options": torch.tensor([[2, 2, 2]]),
        "question_type_ids": torch.tensor([[0, 1, 2]]),
    },
    "liquid_codec_decoder": lambda c: {
        "latents": torch.randn(2, c.num_codebooks * c.codebook_dim, 5)
    },
    "mimi_decoder": lambda c: {"latents": torch.randn(2, 64, 5)},
    "pocket_tts_audio_tokenizer_decoder": lambda c: {"latents": torch.randn(2, 64, 1)},
    "qwen2_5_omni_token2wav": lambda c: {
        "code": tokens(6),
        "conditioning": torch.randn(2, c.dit_config.enc_emb_dim),
        "reference_mel": torch.randn(2, 20, c.dit_config.mel_dim),
        "num_steps": 2,
    },
    "rag": lambda c: {
        "context_input_ids": tokens(26).view(4, 13),
        "context_attention_mask": lengths(13, 9, 11, 13),
        "doc_scores": torch.randn(2, 2),
        "decoder_input_ids": tokens(7),
    },
    "edgetam_video sam2_video sam3_tracker_video": lambda c: clicked_video(c.image_size),
    "sam3_video": lambda c: {"video": torch.randn(2, 3, 56, 56), "phrase": tokens(5)[:1]},
    "weathernext2": weather,
    "esmfold2": proteins,
    "xcodec": lambda c: {"input_values": torch.randn(2, 1, 2560)},
    "omdet-turbo": lambda c: {
        "pixel_values": torch.randn(2, 3, c.image_size, c.image_size),
        "classes_input_ids": tokens(5),
        "classes_attention_mask": lengths(5, 5),
        "tasks_input_ids": tokens(7),
        "tasks_attention_mask": lengths(7, 5),
        "classes_structure": torch.tensor([1, 1]),
    },
    "pe_video_encoder": lambda c: padded_video(),
    "pe_video": lambda c: padded_video() | {"input_ids": tokens(13)},
    "pe_audio_video_encoder": lambda c: padded_video() | padded_audio(),
    "pe_audio_video": lambda c: padded_video() | padded_audio() | {"input_ids": tokens(13)},
}
