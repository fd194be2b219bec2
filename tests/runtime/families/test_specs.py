"""Each family's spec and extents against the model that transformers builds."""

import json
from contextlib import suppress

import pytest
import torch
import transformers

from placement.spec import DeltaRule, tensors_of
from probes.errors import ModelError
from runtime.files import entry_file, open_checkpoint
from runtime.files.formats import read_spec
from tests.support.tiny_models import FAMILIES, GEMMA4_MOE, save_checkpoint

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def tensors(spec):
    return {tensor.name: tensor for block in spec.parts.values() for tensor in tensors_of(block)}


def assert_describes(spec, model):
    """Sizes, windows, scales and rotations, read from the modules and not from the config."""
    text_model = model.get_decoder()
    saved = {*text_model.state_dict(keep_vars=True).values(), *model.lm_head.parameters()}
    repeated = (":ones", *(f"proj_norm.weight:{layer}" for layer in range(1, len(spec.layers))))
    own = (tensor for name, tensor in tensors(spec).items() if not name.endswith(repeated))
    assert sum(tensor.elements for tensor in own) == sum(weights.numel() for weights in saved)
    assert spec.norm_epsilon == pytest.approx(text_model.config.rms_norm_eps)
    rotary = type(text_model.rotary_emb)(text_model.config)
    for layer, module in zip(spec.layers, text_model.layers, strict=True):
        attention, reference = layer.attention, getattr(module, "self_attn", None)
        assert isinstance(attention, DeltaRule) == (reference is None)
        if reference is None:
            continue
        assert attention.scale == pytest.approx(reference.scaling)
        assert attention.head_size == (getattr(reference, "qk_rope_head_dim", None) or reference.head_dim)
        owner = reference if hasattr(reference, "sliding_window") else text_model.config
        assert attention.window == getattr(owner, "sliding_window", None)
        kind = f"{reference.layer_type}_" if spec.architecture.startswith("gemma") else ""
        if not attention.rope.divisors:
            assert attention.rope.frequencies == pytest.approx(
                getattr(rotary, f"{kind}inv_freq").tolist(), rel=1e-5
            )
        assert attention.rope.magnitude == pytest.approx(getattr(rotary, f"{kind}attention_scaling"))


def assert_config_is_read_as_by_transformers(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    assert_describes(read_spec(entry_file(folder)), model)


@pytest.mark.parametrize("family", [*FAMILIES, "gemma4_unified_text"])
def test_a_bare_config_gets_the_defaults_of_transformers(tmp_path, family):
    lacking = {"num_experts_per_tok": 6} if family == "deepseek_v2" else {}
    assert_config_is_read_as_by_transformers(tmp_path, {"model_type": family} | lacking)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"model_type": "llama", "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
        {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4.0}, "mlp_bias": True},
        {
            "model_type": "qwen2",
            "use_sliding_window": True,
            "max_window_layers": 1,
            "num_key_value_heads": None,
        },
        {
            "model_type": "qwen3",
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192},
        },
        {"model_type": "qwen3_moe", "num_experts": 9, "mlp_only_layers": [1], "decoder_sparse_step": 2},
        {"model_type": "gpt_oss", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {
            "model_type": "qwen3_5_text",
            "full_attention_interval": 2,
            "rope_scaling": {"type": "yarn", "factor": 4.0},
        },
        {
            "model_type": "gemma4_text",
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "global_head_dim": 128,
        },
        {
            "model_type": "deepseek_v3",
            "rope_scaling": {"type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7},
        },
        {
            "model_type": "phi3",
            "max_position_embeddings": 131072,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {"type": "longrope", "short_factor": [1] + [1.5] * 35, "long_factor": [4.0] * 36},
        },
        {
            "model_type": "gemma3",
            "vision_config": {"num_hidden_layers": 1},
            "text_config": {
                "num_hidden_layers": 7,
                "query_pre_attn_scalar": 168,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "rope_local_base_freq": 2e4,
            },
        },
    ],
)
def test_settings_are_read_as_by_transformers(tmp_path, config):
    assert_config_is_read_as_by_transformers(tmp_path, {"num_hidden_layers": 4} | config)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in ("qwen3_5_moe_text", "gemma4_text", "deepseek_v3")),
        ("gemma4_text", GEMMA4_MOE),
    ],
)
def test_wrong_config_values_raise_only_model_errors(tmp_path, family, config):
    save_checkpoint(tmp_path, family, **config)
    original, refused = json.loads((tmp_path / "config.json").read_text()), 0
    for key in original:
        for value in (None, True, 0, 1, 0.5, 2**31, "x", [], {"1": 1}):
            (tmp_path / "config.json").write_text(json.dumps(original | {key: value}))
            refused += 1
            with suppress(ModelError):
                open_checkpoint(tmp_path)
                refused -= 1
    assert refused > 100


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"model_type": "deepseek_v2", "num_experts_per_tok": 6, "topk_method": "group_limited_greedy"},
            "topk_method",
        ),
        ({"model_type": "deepseek_v3", "n_group": 7}, "7 groups"),
        ({"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}, "ministral3"),
        ({"model_type": "qwen3_5_text", "num_hidden_layers": 3}, "no layer of full attention"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 28}, "no layer of its kind"),
        ({"model_type": "gemma4_text", "per_layer_config": {"0": {"head_dim": 64}}}, "per_layer_config"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
    ],
)
def test_variants_that_would_give_wrong_logits_are_refused(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=cause):
        read_spec(entry_file(tmp_path))
