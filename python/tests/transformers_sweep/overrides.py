"""Fields that shrinking by name gets wrong, or whose default leaves a kind of layer out.

Each entry has model types and their changes, which also apply to a part of another model. `...`
removes a field, so that the config derives it again.
"""

from transformers import ViTConfig


def mrope(*section):
    return {"rope_parameters": {"mrope_section": list(section)}}


RESNET = {
    "model_type": "resnet",
    "embedding_size": 16,
    "hidden_sizes": [16] * 4,
    "depths": [1] * 4,
    "out_indices": [2, 3, 4],
}
BERT = {
    "model_type": "bert",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
BERT_DECODER = BERT | {"is_decoder": True, "add_cross_attention": True}
VIT = BERT | {"model_type": "vit", "image_size": 64}
WAV2VEC2 = BERT | {"model_type": "wav2vec2", "conv_dim": [16] * 7, "num_conv_pos_embeddings": 16}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
LOCAL_AND_GLOBAL = ["sliding_attention", "full_attention"]
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": LOCAL_AND_GLOBAL * 2,
    "num_kv_shared_layers": 2,
}
FOUR_STAGES = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}
SAM_FEATURES = {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}
HIERA = {
    "embed_dim_per_stage": [8, 16, 32, 64],
    "hidden_size": 8,
    "num_attention_heads_per_stage": [1] * 4,
}
SAM2_VISION = SAM_FEATURES | {
    "model_type": "sam2_vision_model",
    "backbone_config": HIERA | {"model_type": "sam2_hiera_det_model", "image_size": [64, 64]},
    "backbone_channel_list": [64, 32, 16, 8],
    "fpn_hidden_size": 64,
}
# A tracker's memory is always 64 wide, and the rest of the model must be wider.
WIDE = {"hidden_size": 128}
WIDE_TRACKER = {
    "vision_config": {"fpn_hidden_size": 128},
    "prompt_encoder_config": WIDE,
    "mask_decoder_config": WIDE,
    "memory_attention_hidden_size": 128,
    "memory_encoder_hidden_size": 128,
    "mask_downsampler_embed_dim": 128,
    "memory_fuser_embed_dim": 128,
}
WIDE_DETECTOR = {
    "vision_config": {"fpn_hidden_size": 128},
    "geometry_encoder_config": WIDE,
    "detr_encoder_config": WIDE,
    "detr_decoder_config": WIDE,
    "mask_decoder_config": WIDE,
}
ATOM_ENCODER = {
    "hidden_size": 64,
    "output_dim": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "head_dim": 32,
}
# The kernel, stride and padding of each convolution in a block of PP-OCR's text detector.
INTRACLASS_BLOCK = {
    name: [1, 1, 0]
    for ratio in ("long", "mid", "short")
    for name in (
        "reduce_channel",
        "return_channel",
        f"vertical_long_to_small_conv_{ratio}ratio",
        f"horizontal_small_to_long_conv_{ratio}ratio",
        f"symmetric_conv_long_{ratio}ratio",
    )
}

OVERRIDES = [
    # Features that the defaults turn off, or that would need long sequences to matter.
    ("gemma2 vaultgemma t5_gemma_module", {"attn_logit_softcapping": 2.0}),
    ("videoprism_text_model videoprism_vision_model", {"attn_logit_softcapping": 2.0}),
    (
        "gemma4_text gemma4_unified_text",
        SHARED_KEYS | {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}},
    ),
    ("gemma3n_text", SHARED_KEYS | {"intermediate_size": 64}),
    ("deepseek_v4", {"compress_rates": {"heavily_compressed_attention": 6}, "index_topk": 2}),
    (
        "minimax_m3_vl_text",
        {"layer_types": ["full_attention", "indexed_attention"], "index_n_heads": 2},
    ),
    ("mllama_text_model", {"cross_attention_layers": [1]}),
    ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    ("recurrent_gemma", {"num_hidden_layers": 3}),
    ("bamba", {"attn_layer_indices": [1]}),
    ("granitemoehybrid", {"layer_types": ["linear_attention", "full_attention"]}),
    ("lfm2_moe", {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
    ("nllb-moe", {"encoder_sparse_step": 2, "decoder_sparse_step": 2}),
    ("pegasus_x", {"block_size": 4, "num_global_tokens": 2}),
    ("pp_doclayout_v3", {"mask_enhanced": False, "num_queries": 4}),
    ("patchtsmixer", {"self_attn": True}),
    ("sam3_lite_text_text_model", {"num_hidden_layers": 4}),
    (
        "qwen2 qwen3",
        {"use_sliding_window": True, "sliding_window": 4, "layer_types": LOCAL_AND_GLOBAL},
    ),
    ("step3p5", {"sliding_window": 4}),
    ("depth_pro", {"use_fov_model": True}),
    (
        "lw_detr",
        {
            "projector_scale_factors": [1.0],
            "num_feature_levels": ...,
            "projector_in_channels": ...,
            "backbone_config": {"window_block_indices": [0]},
        },
    ),
    (
        "sam3_video",
        {"score_threshold_detection": 0.0, "new_det_thresh": 0.0, "max_num_objects": 2},
    ),
    # Defaults from which no model can be built.
    (
        "pp_ocrv5_server_det pp_ocrv6_medium_det",
        {
            "intraclass_block_config": INTRACLASS_BLOCK,
            "scale_factor_list": [1, 2, 4, 8],
            "kernel_list": [3, 2, 2],
        },
    ),
    (
        "pp_doclayout_v2",
        {
            "class_thresholds": [0.0, 0.0],
            "class_order": [0, 1],
            "reading_order_config": {"max_2d_position_embeddings": 1024},
        },
    ),
    ("hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text ministral", {"head_dim": 16}),
    ("nemotron moonshine_streaming", {"num_key_value_heads": 4}),
    ("dots1 deepseek_v2", EXPERTS),
    ("deepseek_ocr2_text", EXPERTS | {"mlp_layer_types": ["dense", "sparse"]}),
    ("diffusion_gemma_text", {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}),
    ("esm", {"vocab_size": 256, "pad_token_id": 1}),
    ("dbrx", {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}}),
    ("chameleon", {"vocabulary_map": {"<image>": 200}}),
    ("emu3", {"vocabulary_map": {"<image>": 200, "<|extra_200|>": 201}}),
    (
        "autoformer informer time_series_transformer",
        {"prediction_length": 7, "context_length": 16, "num_time_features": 1, "feature_size": ...},
    ),
    (
        "cohere_compass_text",
        {
            "rope_parameters": {
                "full_attention": {
                    "rope_type": "default",
                    "rope_theta": 1e4,
                    "mrope_section": [4, 2, 2],
                }
            }
        },
    ),
    (
        "qwen4_exp_text",
        {
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 16,
            "indexer_budget": 8,
            "indexer_compress_ratio": 2,
        },
    ),
    ("qwen3_omni_moe_talker_text", {"shared_expert_intermediate_size": 64}),
    ("qwen3_omni_moe qwen2_5_omni", {"enable_audio_output": False}),
    ("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"vision_start_token_id": 200}),
    ("t5gemma2_decoder t5gemma2_text t5gemma2_encoder", {"dropout_rate": 0.0}),
    ("pix2struct_text_model", {"initializer_range": 0.02}),
    ("blip-2 instructblip", {"image_token_index": 200}),
    ("instructblipvideo", {"video_token_index": 200}),
    ("granite4_vision", {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "2/4"}),
    ("encoder-decoder", {"encoder": BERT, "decoder": BERT_DECODER}),
    ("vision-encoder-decoder", {"encoder": VIT, "decoder": BERT_DECODER}),
    ("speech-encoder-decoder", {"encoder": WAV2VEC2, "decoder": BERT_DECODER}),
    # The default backbone or image tower needs `timm`.
    ("conditional_detr dab-detr deformable_detr detr table-transformer", {"backbone_config": ...}),
    (
        "conditional_detr dab-detr deformable_detr detr table-transformer",
        {"backbone_config": RESNET},
    ),
    ("omdet-turbo", {"backbone_config": ...}),
    (
        "omdet-turbo",
        {
            "backbone_config": RESNET,
            "encoder_in_channels": [16] * 3,
            "image_size": 64,
            "apply_layernorm_after_vision_backbone": False,
        },
    ),
    ("edgetam fast_vlm perception_lm", {"vision_config": ...}),
    ("fast_vlm", {"vision_config": RESNET | {"hidden_size": 16}}),
    ("perception_lm", {"vision_config": VIT | {"model_args": {"embed_dim": 64}}}),
    # A dict would become a config for `timm`, whatever its `model_type`.
    ("pe_video_encoder", {"vision_config": ViTConfig(**VIT, num_labels=64)}),
    ("edgetam", {"vision_config": SAM2_VISION}),
    # Sizes that must agree with each other.
    ("qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text qwen2_5_omni_talker", mrope(2, 3, 3)),
    ("paddleocr_vl_text glm4v_text glm_image_text glm_ocr_text cosmos3_edge_text", mrope(2, 3, 3)),
    ("glm4v_moe_text hy_v4_vl_text", mrope(2, 1, 1)),
    ("ernie4_5_vl_moe_text", mrope(3, 3, 2)),
    ("hunyuan_vl_text", mrope(2, 2, 2, 2)),
    ("bamba granitemoehybrid falcon_h1", {"mamba_d_head": 32}),
    ("falcon_h1", {"mamba_d_ssm": 128}),
    ("mamba2", {"head_dim": 32}),
    (
        "zamba zamba2",
        {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    ),
    ("zamba", {"tie_word_embeddings": False}),
    ("zamba zamba2", {"attention_hidden_size": ..., "attention_head_dim": ..., "kv_channels": ...}),
    ("zamba2", {"hybrid_layer_ids": ..., "mamba_headdim": ...}),
    (
        "mllama_vision_model",
        {
            "supported_aspect_ratios": ...,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 128,
        },
    ),
    ("clap_audio_model", {"patch_embeds_hidden_size": 8}),
    ("vitpose_backbone", {"image_size": [64, 64]}),
    ("xclip_vision_model", {"num_frames": 2}),
    ("xmod", {"default_language": "en_XX"}),
    ("superpoint", {"keypoint_decoder_dim": 65}),
    ("blt", {"num_hidden_layers": 2, "use_cache": False}),
    ("sam2_vision_model", {"backbone_channel_list": [64, 32, 16, 8]}),
    ("dac", {"encoder_hidden_size": 2, "decoder_hidden_size": 32}),
    (
        "sam2",
        {
            "vision_config": SAM_FEATURES,
            "prompt_encoder_config": {"image_size": 64},
        },
    ),
    ("depth_anything", {"depth_estimation_type": "metric"}),
    ("gemma4_unified_assistant", {"text_config": {"num_kv_shared_layers": 4}}),
    ("bit", {"num_groups": 4}),
    ("cvt", {"depth": [1, 2, 3], "num_heads": [2, 2, 2]}),
    ("dory", {"num_hidden_layers": 6, "layer_types": ..., "initializer_range": 1.0}),
    (
        "kolibri1_1",
        {
            "layer_types": ["sliding_attention", *["indexed_attention"] * 3],
            "index_layers": [1, 2],
            "kv_source_layers": [0, 1, 2, 2],
            "index_num_heads": 2,
            "index_pool_size": 8,
            "index_compression": 2,
            "index_num_local_tokens": 2,
            "index_num_sink_tokens": 1,
        },
    ),
    ("hrm_text", {"num_hidden_layers": 16}),
    (
        "apertus1p5",
        {"image_token_offset": 256, "audio_token_offset": 512, "text_config": {"vocab_size": 768}},
    ),
    (
        "cohere_asr_v2",
        {"alignment_head_config": {"word_timestamp_layer": 0, "word_boundary_layer": 1}},
    ),
    ("fun_asr_nano", {"adaptor_config": {"intermediate_size": 16}}),
    ("dots3_note_audio_encoder", {"adapter_input_size": 64, "conv_output_size": ...}),
    ("molmo2_adapter molmo3_adapter", {"vision_feature_layer": [1, 0]}),
    ("molmo2_vision molmo3_vision", {"num_position_embeddings": 16}),
    (
        "muse_spark_audio",
        {
            "hidden_sizes": [64] * 4,
            "num_hidden_layers": ...,
            "depths": [1] * 4,
            "patch_sizes": [16, 6, 5, 4],
        },
    ),
    ("sam sam_hq", {"vision_config": {"num_pos_feats": 32}}),
    ("phi4_multimodal_audio", {"depthwise_separable_out_channel": 64, "ext_pw_out_channel": 64}),
    ("qwen2_5_omni_audio_encoder", {"max_source_positions": 64}),
    ("qwen2_5_omni_dit", {"enc_channels": [16, 16, 16, 16, 48]}),
    ("shieldgemma2", {"yes_token_index": 110, "no_token_index": 111}),
    ("zoedepth", {"bottleneck_features": 64}),
    ("videoprism_vision_model", {"num_frames": 2}),
    ("reformer", {"axial_pos_embds_dim": [32, 32]}),
    (
        "efficientloftr",
        {
            "out_features": [64] * 4,
            "rope_parameters": {"partial_rotary_factor": 2.0},
            "partial_rotary_factor": 2.0,
        },
    ),
    ("layoutlmv3", {"coordinate_size": 12, "shape_size": 8}),
    (
        "align",
        {
            "projection_dim": 64,
            "vision_config": {"width_coefficient": 1.0, "depth_coefficient": 0.2},
        },
    ),
    ("llama4_vision_model", {"intermediate_size": 256}),
    ("gemma3 shieldgemma2 t5gemma2_encoder", {"mm_tokens_per_image": 4}),
    (
        "depth_anything prompt_depth_anything chmv2 tipsv2_dpt zoedepth",
        {"backbone_config": FOUR_STAGES},
    ),
    ("sam sam_hq", {"prompt_encoder_config": {"image_size": 64, "image_embedding_size": 4}}),
    ("sam2_hiera_det_model", HIERA),
    ("sapiens2", {"num_key_value_heads_per_layer": [4, 2]}),
    ("musicgen_decoder musicgen_melody_decoder", {"num_codebooks": 1}),
    ("moshi_depth", {"num_codebooks": 16}),
    ("neucodec xcodec2", {"encoder_hidden_size": 4, "quantization_dim": 128}),
    (
        "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_encoder "
        "vibevoice_acoustic_tokenizer_decoder",
        {"num_filters": 2},
    ),
    ("vibevoice_asr", {"acoustic_tokenizer_chunk_size": 3200}),
    (
        "depth_pro",
        {
            "patch_size": 32,
            "intermediate_hook_ids": [1, 0],
            "merge_padding_value": 0,
            "num_fov_head_layers": 1,
        },
    ),
    ("emu3_vqgan", {"channel_multiplier": [1, 1], "attn_resolutions": [1], "num_res_blocks": 1}),
    ("edgetam_video sam2_video sam3_tracker sam3_tracker_video", {"vision_config": SAM_FEATURES}),
    ("edgetam_video sam2_video sam3_tracker_video", {"memory_attention_rope_feat_sizes": [4, 4]}),
    ("edgetam_video sam2_video", {"image_size": 64}),
    ("sam3_tracker_video", {"image_size": 56}),
    (
        "edgetam_video",
        {
            "memory_attention_rope_k_sizes": [2, 2],
            "perceiver_resampler_attention_head_dim": 64,
            "perceiver_resampler_num_latents": 4,
            "perceiver_resampler_num_latents_2d": 4,
        },
    ),
    ("edgetam_video sam2_video sam3_tracker_video", WIDE_TRACKER),
    ("sam3_video", {"low_res_mask_size": 16, "detector_config": WIDE_DETECTOR}),
    # Merging detections and filling holes would download a kernel.
    ("sam3_video", {"det_nms_thresh": 0.0, "fill_hole_area": 0}),
    (
        "qwen2_5_omni_token2wav",
        {
            "bigvgan_config": {
                "upsample_rates": [2],
                "upsample_kernel_sizes": [4],
                "resblock_kernel_sizes": [3],
                "resblock_dilation_sizes": [[1, 3, 5]],
            }
        },
    ),
    (
        "weathernext2",
        {
            "mesh_splits": 1,
            "attention_bandwidth": 16,
            "grid_latitudes": 3,
            "grid_longitudes": 4,
            "num_grid_to_mesh_edges": 12,
        },
    ),
    (
        "xcodec",
        {
            "codebook_dim": ...,
            "acoustic_model_config": {"hidden_size": 32},
            "semantic_model_config": {
                "conv_dim": [16] * 7,
                "num_feat_extract_layers": ...,
                "conv_stride": ...,
                "conv_kernel": ...,
            },
        },
    ),
    (
        "esmfold2",
        {
            "num_loops": 1,
            "single_inputs_size": 131,
            "atom_feature_dim": ...,
            "char_vocab_size": 64,
            "atom_encoder": ATOM_ENCODER,
            "confidence_head": {"num_hidden_layers": 1},
            "structure_head": {
                "num_diffusion_samples": 1,
                "inference_num_steps": 3,
                "diffusion_module": {
                    "hidden_size": 64,
                    "intermediate_size": 64,
                    "num_hidden_layers": 2,
                    "num_attention_heads": 4,
                    "head_dim": 16,
                    "atom_encoder": ATOM_ENCODER,
                },
            },
        },
    ),
    (
        "gemma4_assistant",
        {
            "backbone_hidden_size": 64,
            "text_config": BERT
            | SHARED_KEYS
            | {
                "model_type": "gemma4_text",
                "num_kv_shared_layers": 4,
                "num_key_value_heads": 2,
                "head_dim": 16,
                "per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}},
                "sliding_window": 4,
                "hidden_size_per_layer_input": 0,
                "vocab_size_per_layer_input": 0,
            },
        },
    ),
    (
        "omdet-turbo",
        {
            "text_config": {"hidden_size": 32},
            "text_projection_in_dim": 32,
            "text_projection_out_dim": 32,
            "class_embed_dim": 32,
        },
    ),
    ("rag", {"n_docs": 2}),
]
