"""The tensors and settings that llama.cpp's converter would write for a model of transformers."""

import re

import gguf
import numpy as np

_PERMUTED = ("llama", "granite", "granitemoe")
_RENAMED = {
    r"moe\.router\.weight": "moe.router.layer.weight",
    r"(sinks|layer_scalar)$": r"\1.weight",
    r"dt_bias$": "dt_proj.bias",
    r"correction_bias$": "correction.bias",
}
_OWN_NAMES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
_PREDICTOR_MODULES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
_SETTINGS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length attention.value_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length_mla",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}


def converted_tensors(weights, config, architecture):
    """`weights` are float32 arrays under the names of transformers, and `config` is a config.json."""
    layers = config["num_hidden_layers"]
    arch_id = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch_id, layers + 1)
    for stored, values in weights.items():
        name = stored.replace("mtp.layers.0", f"model.layers.{layers}")
        if name.startswith("mtp."):
            name = f"model.layers.{layers}.{_PREDICTOR_MODULES[name.split('.')[1]]}.weight"
        _, layer, module = re.fullmatch(r"(model\.layers\.(\d+)\.)?(.*)", name).groups()
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if found := re.fullmatch(r"(?:\w+\.)?experts\.(gate_up|down)_proj(_bias)?", module):
            yield from _experts(values, layer, found[1], "bias" if found[2] else "weight", architecture)
        elif "kv_b_proj" in name:
            heads = values.reshape(config["num_attention_heads"], -1, values.shape[1])
            keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
            yield from {
                f"blk.{layer}.attn_k_b.weight": keys.swapaxes(1, 2),
                f"blk.{layer}.attn_v_b.weight": values,
            }.items()
        elif module in _OWN_NAMES:
            yield f"blk.{layer}.{_OWN_NAMES[module]}", values
        elif found := re.fullmatch(r"(eh_proj|enorm|hnorm|embed_tokens|shared_head\.\w+)\.weight", module):
            yield (
                f"blk.{layer}.nextn.{found[1].replace('.', '_')}.weight",
                _values(name, values, config, architecture),
            )
        else:
            yield (
                names.get_name(name, try_suffixes=(".weight", ".bias")),
                _values(name, values, config, architecture),
            )


def _experts(values, layer, role, kind, architecture):
    if architecture == "gemma4":
        return [(f"blk.{layer}.ffn_{role}_exps.weight", values)]
    halves = np.split(values, 2, axis=1)
    if architecture == "gpt-oss":
        values = values if kind == "bias" else values.swapaxes(1, 2)
        halves = values[:, 0::2], values[:, 1::2]
    stacks = zip(role.split("_"), [values] if role == "down" else halves, strict=True)
    return [(f"blk.{layer}.ffn_{part}_exps.{kind}", stack) for part, stack in stacks]


def _values(name, values, config, architecture):
    if architecture in _PERMUTED and re.search(r"\.[qk]_proj\.", name):
        pairs = (config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]) // 2
        return values.reshape(-1, 2, pairs, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if "linear_attn" in name:
        return _with_tiled_heads(name, -np.exp(values) if "A_log" in name else values.squeeze(), config)
    if architecture in ("gemma3", "qwen35", "qwen35moe") and "norm" in name:
        return values + 1
    return values.squeeze() if "shared_expert_gate" in name else values


def _with_tiled_heads(name, values, config):
    """The value heads of a key head are neighbours in transformers, and lie key_heads apart in GGUF."""
    if "norm" in name:
        return values
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    axis = 1 if "out_proj" in name else 0
    fixed = 2 * key_heads * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    order = np.arange(fixed, values.shape[axis]).reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1)
    return values.take([*range(fixed), *order.ravel()], axis)


def converted_settings(config, architecture, has_predictor):
    """The settings under the architecture's name, and the tensors that stand for others."""
    settings = {
        key: config[own] for own, keys in _SETTINGS.items() if config.get(own) for key in keys.split()
    }
    settings["block_count"] = config["num_hidden_layers"] + has_predictor
    if has_predictor:
        settings["nextn_predict_layers"] = 1
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    match architecture:
        case "llama":
            settings.pop("attention.sliding_window", None)
        case "gpt-oss":
            settings["expert_feed_forward_length"] = config["intermediate_size"]
        case "phi3" | "qwen35" | "qwen35moe":
            head_size = settings["rope.dimension_count"] = int(
                head_size * config["rope_parameters"]["partial_rotary_factor"]
            )
        case "gemma4":
            settings |= _gemma4_settings(config)
            head_size = settings["attention.key_length"]
        case "deepseek2":
            settings |= _latent_settings(config)
    if architecture.startswith("qwen35"):
        settings["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        settings["attention.recurrent_layers"] = [
            kind == "linear_attention" for kind in config["layer_types"]
        ] + [False] * has_predictor
        settings["rope.dimension_sections"] = [*config["rope_parameters"]["mrope_section"], 0]
    rope_settings, tensors = _rope(config, head_size // 2)
    return settings | rope_settings, {name: np.float32(values) for name, values in tensors.items()}


def _gemma4_settings(config):
    full, shared = next(iter(config["per_layer_config"].values())), config["num_kv_shared_layers"]
    sliding, size = (
        [kind == "sliding_attention" for kind in config["layer_types"]],
        config["intermediate_size"],
    )
    kv_heads = config["num_key_value_heads"]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(sizes, full["head_dim"]),
        **{f"{key}_swa": config["head_dim"] for key in sizes},
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": shared,
        "attention.head_count_kv": [
            kv_heads if it else full.get("num_key_value_heads", kv_heads) for it in sliding
        ],
        "feed_forward_length": [size] * (len(sliding) - shared)
        + [size * (1 + config["use_double_wide_mlp"])] * shared,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
    }


def _latent_settings(config):
    rank, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": config["qk_nope_head_dim"] + rotated,
        "attention.q_lora_rank": config["q_lora_rank"] or 0,
        "leading_dense_block_count": config.get("first_k_dense_replace", 1),
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_gating_func": 1 if config["model_type"] == "deepseek_v2" else 2,
    }


def _rope(config, pairs):
    by_kind = config["rope_parameters"]
    rope = by_kind.get("full_attention", by_kind)
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    settings, tensors = {"rope.freq_base": float(rope["rope_theta"])}, {}
    if "sliding_attention" in by_kind:
        settings["rope.freq_base_swa"] = float(by_kind["sliding_attention"]["rope_theta"])
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = original
    if "mscale_all_dim" in rope:
        settings["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    if kind == "longrope":
        stretch = np.log(config["max_position_embeddings"] / original) / np.log(original)
        settings["rope.scaling.attn_factor"] = float(np.sqrt(1 + stretch))
        tensors = {f"rope_factors_{it}.weight": rope[f"{it}_factor"] for it in ("long", "short")}
    if kind == "proportional":
        tensors["rope_freqs.weight"] = np.where(
            np.arange(pairs) < pairs * rope["partial_rotary_factor"], 1, 1e30
        )
    if kind == "llama3":
        turns = original * rope["rope_theta"] ** (-np.arange(pairs) / pairs) / (2 * np.pi)
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        tensors["rope_freqs.weight"] = 1 / (kept + (1 - kept) / rope["factor"])
    return settings, tensors
