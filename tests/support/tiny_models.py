"""Small seeded random models: saved by transformers, and converted to GGUF as llama.cpp's converter would."""

import json
import re
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
}
RUNNABLE = ("llama", "granite", "granitemoe", "qwen2", "qwen3", "qwen3_moe")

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
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            values = 1 + 0.3 * noise
        elif name.endswith(("bias", "sinks")):
            values = 0.3 * noise
        else:  # a product keeps the size of its input, so that no term drowns the others
            values = noise * parameter.shape[-1] ** -0.5
        parameter.data = values.to(dtype)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size="200KB" if sharded else "5GB")
    save_tokenizer(folder)
    return model.float()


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
    architecture = FAMILIES[model.config.model_type][0]
    writer = gguf.GGUFWriter(target, architecture, split_max_tensors=shard_tensors)
    tensors = dict(_gguf_tensors(model, architecture))
    _add_settings(writer, model.config)
    _add_rope(writer, tensors, model)
    _add_tokenizer(writer, Path(folder), model.config.vocab_size)
    if edit:
        edit(writer, tensors)
    for name, values in tensors.items():
        is_matrix = values.ndim > 1 and name.endswith(".weight") and "ffn_gate_inp" not in name
        kind = gguf.GGMLQuantizationType[type if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    return finish_gguf(writer)


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def _gguf_tensors(model, architecture):
    config = model.config
    arch_id = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch_id, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # which lists a tied head only as the embedding
        values = parameter.detach().numpy()
        if found := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.(gate_up|down)_proj(_bias)?", name):
            layer, role, kind = found[1], found[2], "bias" if found[3] else "weight"
            if architecture == "gpt-oss":
                values = values if found[3] else values.swapaxes(1, 2)
                halves = values[:, 0::2], values[:, 1::2]
            else:
                halves = np.split(values, 2, axis=1)
            for part, stack in zip(role.split("_"), [values] if role == "down" else halves, strict=True):
                yield f"blk.{layer}.ffn_{part}_exps.{kind}", stack
            continue
        if architecture in ("llama", "granite", "granitemoe") and re.search(r"\.[qk]_proj\.", name):
            pairs = config.hidden_size // config.num_attention_heads // 2
            pairs = getattr(config, "head_dim", 2 * pairs) // 2
            values = values.reshape(-1, 2, pairs, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and "norm" in name:
            values = values + 1
        name = name.replace("moe.router.weight", "moe.router.layer.weight").replace("sinks", "sinks.weight")
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), values


def _add_settings(writer, config):
    adders = {
        "num_hidden_layers": [writer.add_block_count],
        "max_position_embeddings": [writer.add_context_length],
        "hidden_size": [writer.add_embedding_length],
        "intermediate_size": [writer.add_feed_forward_length],
        "num_attention_heads": [writer.add_head_count],
        "num_key_value_heads": [writer.add_head_count_kv],
        "head_dim": [writer.add_key_length, writer.add_value_length],
        "rms_norm_eps": [writer.add_layer_norm_rms_eps],
        "num_local_experts": [writer.add_expert_count],
        "num_experts_per_tok": [writer.add_expert_used_count],
        "moe_intermediate_size": [writer.add_expert_feed_forward_length],
        "sliding_window": [writer.add_sliding_window],
        "attention_multiplier": [writer.add_attention_scale],
        "embedding_multiplier": [writer.add_embedding_scale],
        "residual_multiplier": [writer.add_residual_scale],
        "logits_scaling": [writer.add_logit_scale],
    }
    for key, functions in adders.items():
        for add in functions if getattr(config, key, None) else ():
            add(getattr(config, key))
    if config.model_type == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)


def _add_rope(writer, tensors, model):
    rope = model.config.rope_parameters.get("full_attention", model.config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        plain = rope["rope_theta"] ** (-np.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).astype(np.float32)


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
