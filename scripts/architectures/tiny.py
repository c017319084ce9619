"""A tiny random model of any type that transformers has, made by shrinking its default config."""

import copy
import re

import torch
import transformers as tf

MAX_PARAMETERS = 20e6

# Shrinking. The first pattern that matches a whole key gives its greatest value.
VOCAB = 256
DEPTH = r"depth|(.*_)?(num_hidden|num|n|encoder|decoder|input|output)_layers?|layers|num_blocks|num_layers_per_stack"
SIZES = {
    r"(?!type_).*vocab(_size.*)?|codebook_size|num_embeddings": VOCAB,
    r"(.*_)?(key_value|kv)_heads|num_query_groups|linear_num_key_heads": 2,
    r"(?!.*d_head|dim_head)(.*_)?heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_?(dim|size)|d_kv|d_head|dim_head|kv_channels|.*_d_head|.*state_size|.*d_state|.*_rank|hc_lowrank": 16,
    r"(moe|share|expert).*(intermediate_size|hidden_size|dim)": 24,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|dff|dim_ff|d_inner|feed_forward_size": 96,
    r".*(hidden_size.*|hidden_dim|embed_dim|embedding_(size|dim)|projection_dim|_channels?|proj_dim|(in|out)_dim)": 64,
    r"d_model|n_embd|emb_dim|lru_width|projector_(in|out)put_dim|(vision_)?output_dim|codebook_dim": 64,
    r"(.*_)?experts_per_tok(en)?|moe_k|moe_topk|top_k": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|mamba_n_groups": 1,
    r"num_kv_shared_layers": 0,
    r"max_(.*_)?position_embeddings|n_positions|max_seq_len": 512,
    r"(mamba_)?chunk_size": 64,
}


def of_text(**values):
    return {"text_config": values}


# What no rule can guess, by type. Nested dicts are merged.
ROUTED = {"num_experts_per_tok": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
COMPASS = {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}}
INDEXER = dict(indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=8, indexer_compress_ratio=4)
IMAGE_TOKENS = {"vocabulary_map": {"<image>": 200, "<|extra_200|>": 201, "IMGIMGAZ": 202}}
FIXES = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"vision_start_token_id": 250} for name in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")},
    **{name: {"image_token_index": 250} for name in ("blip-2", "instructblip")},
    "instructblipvideo": {"video_token_index": 250},
    "apertus1p5": {"image_token_offset": 256, "audio_token_offset": 512} | of_text(vocab_size=768),
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": IMAGE_TOKENS,
    "cohere_compass": of_text(**COMPASS),
    "cohere_compass_text": COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_ocr2": of_text(**ROUTED, mlp_layer_types=["dense", "sparse"]),
    "deepseek_v2": ROUTED,
    "diffusion_gemma": of_text(num_experts=4, top_k_experts=2, moe_intermediate_size=24),
    "dots1": ROUTED | {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note": {"audio_config": {"adapter_input_size": 64, "conv_output_size": 1024}},
    "emu3": IMAGE_TOKENS,
    "ernie4_5_vl_moe": of_text(rope_parameters={"mrope_section": [3, 3, 2]}),
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/7"},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_vl": of_text(head_dim=16),
    "hy_v4_vl": of_text(rope_parameters={"mrope_section": [2, 1, 1]}),
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": of_text(**INDEXER),
    "qwen4_exp_text": INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [16, 48], "attn_layers": ["local", "local"]},
    "step3p7": of_text(sliding_window=8),
    "vibevoice_asr": {f"{part}_tokenizer_encoder_config": {"num_filters": 2} for part in ("acoustic", "semantic")},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # loading zeroes that row
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
    | {"attention_hidden_size": 128, "attention_head_dim": 32, "hybrid_layer_ids": [1, 3], "mamba_headdim": 32},
}


def inside(token):
    """An id that the small vocabulary has."""
    return 130 + token % 113 if type(token) is int and token >= VOCAB else token


def shrink(config, layers, sizes):
    """`layers` is None to keep the depth."""
    small = {key: shrink(value, layers, sizes) if isinstance(value, dict) else value for key, value in config.items()}
    depths = [key for key, value in config.items() if re.fullmatch(DEPTH, str(key)) and type(value) is int]
    depth = max((config[key] for key in depths), default=0)
    per_layer = [key for key, value in config.items() if isinstance(value, list | tuple) and len(value) == depth]
    if layers and depth > layers:
        kinds = [str([config[key][i] for key in per_layer if "type" in key]) for i in range(depth)]
        firsts = sorted({kinds.index(kind) for kind in kinds})  # one layer of each kind
        kept = sorted((firsts + [i for i in range(depth) if i not in firsts])[: max(len(firsts), layers)])
        small |= {key: min(config[key], len(kept)) for key in depths}
        for key, value in config.items():
            if key in per_layer and value != list(range(depth)):
                small[key] = [value[i] for i in kept]
            elif isinstance(value, list | tuple) and re.search(r"layers$|index|idx|indices|layer_ids", key):
                is_indices = value and all(type(i) is int for i in value)
                small[key] = (
                    ([kept.index(i) for i in value if i in kept] or [len(kept) - 1]) if is_indices else small[key]
                )
            elif key == "per_layer_config" and value:
                by_layer = {int(i): part for i, part in small[key].items()}
                small[key] = {new: by_layer[old] for new, old in enumerate(kept) if old in by_layer}
    for key, value in small.items():
        if key in depths or not isinstance(key, str):
            continue
        if re.search(r"token_(ids?|index)$", key):
            small[key] = [inside(i) for i in value] if isinstance(value, list) else inside(value)
        elif (most := next((size for name, size in sizes.items() if re.fullmatch(name, key)), None)) is not None:
            if type(value) is int:
                small[key] = min(value, most)
            elif isinstance(value, list) and all(type(i) is int for i in value):
                small[key] = [min(i, most) for i in value]
    if small.get("kv_lora_rank") and "qk_rope_head_dim" in small:  # latent attention
        small["num_key_value_heads"] = small["num_attention_heads"]
        if config.get("head_dim") == config["qk_rope_head_dim"]:
            small["head_dim"] = small["qk_rope_head_dim"]
    if "num_key_value_heads" in config and config["num_key_value_heads"] == config.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if small.get("mamba_n_heads"):
        small |= {"mamba_n_heads": 8, "mamba_d_head": 16} | ({"mamba_d_ssm": 128} if "mamba_d_ssm" in small else {})
    if isinstance(rope := small.get("rope_parameters"), dict) and small.get("model_type"):
        has_axes = "mrope_section" in rope or re.search(r"_vl|omni|glm4v|glm_ocr|qwen3_5|qwen4", small["model_type"])
        if has_axes and "rope_type" in rope and "vision" not in small["model_type"]:
            pairs = int(8 * (rope.get("partial_rotary_factor") or 1))
            rope["mrope_section"] = [pairs - 2 * (pairs // 4), pairs // 4, pairs // 4]
    for key, value in {"pad_token_id": 0, "decoder_start_token_id": 0}.items():
        if key in small and small[key] is None:
            small[key] = value
    return small | ({"is_decoder": True} if small.get("is_decoder") is False and "type_vocab_size" in small else {})


def updated(config, changes):
    return config | {
        key: updated(config[key], value) if isinstance(value, dict) and isinstance(config.get(key), dict) else value
        for key, value in changes.items()
    }


def tiny_model(name, auto, layers, sizes=SIZES, fixes=None):
    kind = tf.CONFIG_MAPPING[name]
    try:
        defaults = kind().to_dict()
    except Exception:
        if name not in FIXES:
            raise
        defaults = {}
    values = updated(updated(shrink(defaults, layers, sizes), FIXES.get(name, {})), fixes or {})
    with torch.device("meta"):
        count = auto.from_config(kind.from_dict(copy.deepcopy(values))).num_parameters()
    if count > MAX_PARAMETERS:
        raise Unbuildable(f"{count / 1e6:.0f}M parameters")
    torch.manual_seed(0)
    model = auto.from_config(kind.from_dict(values), dtype=torch.float32)
    for parameter in model.parameters():  # no gate may stay shut, and no two experts alike
        if parameter.requires_grad:
            start, noise = parameter.data.nan_to_num(0, 0, 0).clamp(-2, 2), 0.08 * torch.randn_like(parameter)
            parameter.data.copy_(noise if parameter.ndim > 1 else torch.where(start == 0, noise, start * (1 + noise)))
    return model.eval()


class Unbuildable(Exception):
    """The script's problem, or transformers' or PEFT's, before the product has run."""
