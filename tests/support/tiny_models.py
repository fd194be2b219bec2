"""Small seeded random models: saved by transformers, and converted to GGUF as llama.cpp's converter would."""

import json
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench.generated_settings import add_settings
from tests.support.gguf_conversion import converted_settings, converted_tensors

_COMMON = {
    "vocab_size": 330,  # more rows than the tokenizer has tokens, and no whole number of tiles
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_GRANITE = {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_DELTA = {
    "head_dim": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
}
_GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 8,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 330,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 96,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
# By model_type: the GGUF architecture, and the config beyond _COMMON.
FAMILIES = {
    "llama": ("llama", {}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS | {"intermediate_size": 64}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3_moe": (
        "qwen3moe",
        _EXPERTS | {"head_dim": 64, "moe_intermediate_size": 96, "norm_topk_prob": True},
    ),
    "gemma3_text": (
        "gemma3",
        {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8, "num_hidden_layers": 7},
    ),
    "gpt_oss": (
        "gpt-oss",
        _EXPERTS | {"head_dim": 64, "sliding_window": 8, "max_position_embeddings": 131072},
    ),
    "mistral": ("llama", {"head_dim": 64, "sliding_window": None}),
    "mixtral": ("llama", _EXPERTS),
    "phi3": ("phi3", {"original_max_position_embeddings": 512}),
    "qwen3_5_text": ("qwen35", _DELTA),
    "qwen3_5_moe_text": (
        "qwen35moe",
        _DELTA
        | {
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "gemma4_text": ("gemma4", _GEMMA4),
    "deepseek_v2": ("deepseek2", _LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1}),
    "deepseek_v3": ("deepseek2", _LATENT | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}),
    "glm4_moe_lite": ("deepseek2", _LATENT),
}
GEMMA4_MOE = {  # overrides for gemma4_text
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WORDS = ("Ġthe", "Ġand", "Ġof", "Ġis", "ĠĠ", "Hello", "Ġworld", "user", "assistant", "system", "ing")


def save_checkpoint(
    folder, family="llama", *, dtype=torch.float32, sharded=False, seed=0, **config_overrides
):
    """Write a Hugging Face folder. Returns the model in float32, with the saved weights."""
    settings = _COMMON | FAMILIES[family][1] | config_overrides
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    model.requires_grad_(False)
    for name, weights in _weights(model).items():
        weights.data = _random(name, weights.shape, generator, FAMILIES[family][0]).to(dtype)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size="200KB" if sharded else "5GB")
    save_tokenizer(folder)
    return model.float()


def _weights(model):
    """Parameters and saved buffers. A tied head appears only as the embedding."""
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in model.state_dict()}
    return dict(model.named_parameters()) | buffers


def _random(name, shape, generator, architecture):
    noise = torch.randn(shape, generator=generator)
    if architecture == "gemma4" and name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.4 + 0.1 * noise  # its scores have no other scale
    if architecture.startswith(("gemma3", "qwen35")) and "norm" in name and "linear_attn" not in name:
        return 0.3 * noise  # one is added
    if "norm" in name or name.endswith(("scale", "scalar")):
        return 1 + 0.3 * noise
    if name.endswith("A_log"):
        return noise - 2  # some heads remember for dozens of tokens
    if name.endswith(("bias", "sinks")):
        return 0.3 * noise
    return noise * shape[-1] ** -0.5  # a product keeps the size of its input, so no term drowns the others


def add_predictor(folder, model):
    """Add a random block for multi-token prediction, which transformers does not build, as published."""
    config, generator = model.config, torch.Generator().manual_seed(1)
    architecture, hidden = FAMILIES[config.model_type][0], config.hidden_size
    own, shapes = f"model.layers.{config.num_hidden_layers}.", {}
    modules = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    if architecture == "deepseek2":
        layer = own
        shapes = {
            f"{own}{it}.weight": (config.vocab_size, hidden) for it in ("embed_tokens", "shared_head.head")
        }
    else:
        own, layer, modules = (
            "mtp.",
            "mtp.layers.0.",
            ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"),
        )
    shapes |= {f"{own}{it}.weight": (hidden,) if "norm" in it else (hidden, 2 * hidden) for it in modules}
    shapes |= {layer + name: weights.shape for name, weights in model.model.layers[-1].state_dict().items()}
    added = {name: _random(name, shape, generator, architecture) for name, shape in shapes.items()}
    path = Path(folder) / "model.safetensors"
    save_file({name: it.clone() for name, it in load_file(path).items()} | added, path, {"format": "pt"})


def reference_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].numpy()


def save_tokenizer(folder):
    """A byte-level BPE of about 300 tokens with a ChatML template."""
    merges = list(dict.fromkeys((word[:end], word[end]) for word in _WORDS for end in range(1, len(word))))
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    settings = {
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[2],
        "chat_template": CHAT_TEMPLATE,
    }
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(settings))


def write_gguf(folder, target, type="F32", *, shard_tensors=0, edit=None):
    """Convert a folder of save_checkpoint, with matrices in `type`. Returns the file, or its first shard.

    `edit(writer, tensors)` may change the metadata and the dict of float32 tensors before they are written.
    """
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = json.loads(model.config.to_json_string(use_diff=False))
    architecture, own = (
        FAMILIES[config["model_type"]][0],
        ("mtp.", f"model.layers.{config['num_hidden_layers']}."),
    )
    saved = (item for path in Path(folder).glob("*.safetensors") for item in load_file(path).items())
    predictor = {name: values.float() for name, values in saved if name.startswith(own)}
    weights = {name: values.detach().numpy() for name, values in (_weights(model) | predictor).items()}
    settings, tensors = converted_settings(config, architecture, bool(predictor))
    tensors = dict(converted_tensors(weights, config, architecture)) | tensors
    writer = gguf.GGUFWriter(target, architecture, split_max_tensors=shard_tensors)
    add_settings(writer, settings)
    _add_tokenizer(writer, Path(folder), model.config.vocab_size)
    if edit:
        edit(writer, tensors)
    for name, values in tensors.items():
        is_matrix = values.ndim > 1 and name.endswith(".weight")
        stays = "ffn_gate_inp" in name or "conv1d" in name
        kind = gguf.GGMLQuantizationType[type if is_matrix and not stays else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    return finish_gguf(writer)


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def _add_tokenizer(writer, folder, rows):
    model = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)[:rows]
    ends = (0, len(SPECIAL_TOKENS), len(tokens), rows)
    kinds = (gguf.TokenType.CONTROL, gguf.TokenType.NORMAL, gguf.TokenType.UNUSED)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[PAD{index}]" for index in range(len(tokens), rows)])
    writer.add_token_types([k for k, span in zip(kinds, pairwise(ends), strict=True) for _ in range(*span)])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)
