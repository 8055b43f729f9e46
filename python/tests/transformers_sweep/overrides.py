"""Fields that shrinking by name gets wrong, or whose default leaves a kind of layer out.

Each entry has model types and their changes, which also apply to a part of another model. `...`
removes a field, so that the config derives it again.
"""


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

OVERRIDES = [
    # Features that the defaults turn off, or that would need long sequences to matter.
    ("gemma2 vaultgemma t5_gemma_module", {"attn_logit_softcapping": 2.0}),
    ("videoprism_text_model videoprism_vision_model", {"attn_logit_softcapping": 2.0}),
    (
        "gemma4_text gemma4_unified_text",
        SHARED_KEYS | {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}},
    ),
    ("gemma3n_text", SHARED_KEYS),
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
    # Defaults from which no model can be built.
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
    # The default backbone needs `timm`.
    ("conditional_detr dab-detr deformable_detr detr table-transformer", {"backbone_config": ...}),
    (
        "conditional_detr dab-detr deformable_detr detr table-transformer",
        {"backbone_config": RESNET},
    ),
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
            "vision_config": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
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
    ("dots3_note_audio_encoder", {"adapter_input_size": 64}),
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
    ("efficientloftr", {"out_features": [64] * 4}),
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
    (
        "sam2_hiera_det_model",
        {
            "embed_dim_per_stage": [8, 16, 32, 64],
            "hidden_size": 8,
            "num_attention_heads_per_stage": [1] * 4,
        },
    ),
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
]
