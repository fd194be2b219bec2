"""Each family's spec and extents against the model that transformers builds."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers

from placement.spec import tensors_of
from runtime.files import entry_file, open_checkpoint
from runtime.files.formats import read_spec
from tests.support.tiny_models import FAMILIES, save_checkpoint, write_gguf

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def tensors(spec):
    return {tensor.name: tensor for block in spec.parts.values() for tensor in tensors_of(block)}


def stored_values(checkpoint, tensor):
    pieces = []
    for extent in checkpoint.extents[tensor.name]:
        size = extent.rows * tensor.weight_type.file_row_bytes(tensor.columns)
        content = np.fromfile(extent.path, np.uint8, size, offset=extent.offset)
        pieces.append(gguf.dequantize(content, gguf.GGMLQuantizationType[extent.type]))
    return np.concatenate(pieces).reshape(tensor.shape)


def assert_describes(spec, model):
    """Sizes, windows, scales and rotations, read from the modules and not from the config."""
    text_model = model.get_decoder()
    assert sum(t.elements for t in tensors(spec).values()) == sum(
        p.numel() for p in {*text_model.parameters(), *model.lm_head.parameters()}
    )
    assert spec.norm_epsilon == pytest.approx(model.config.get_text_config().rms_norm_eps)
    for layer, module in zip(spec.layers, text_model.layers, strict=True):
        attention, reference = layer.attention, module.self_attn
        assert attention.scale == pytest.approx(reference.scaling)
        assert attention.head_size == reference.head_dim
        assert attention.window == getattr(reference, "sliding_window", None)
        kind = f"{reference.layer_type}_" if spec.architecture == "gemma3" else ""
        rotary = type(text_model.rotary_emb)(text_model.config)
        assert attention.rope.frequencies == pytest.approx(
            getattr(rotary, f"{kind}inv_freq").tolist(), rel=1e-5
        )
        assert attention.rope.magnitude == pytest.approx(getattr(rotary, f"{kind}attention_scaling"))


def assert_config_is_read_as_by_transformers(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    assert_describes(read_spec(entry_file(folder)), model)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_formats_describe_the_model(tmp_path, family):
    model = save_checkpoint(tmp_path / "m", family)
    from_gguf = open_checkpoint(write_gguf(tmp_path / "m", tmp_path / "m.gguf")).spec
    from_folder = read_spec(entry_file(tmp_path / "m"))

    assert_describes(from_gguf, model)
    assert_describes(from_folder, model)
    assert tensors(from_gguf) == tensors(from_folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bare_config_gets_the_defaults_of_transformers(tmp_path, family):
    assert_config_is_read_as_by_transformers(tmp_path, {"model_type": family})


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


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "gemma3_text"])
def test_extents_hold_the_values_of_the_gguf_conversion(tmp_path, family, original_format):
    """Experts lie fused or one by one, depending on who saved them."""
    folder = tmp_path / "m"
    model = save_checkpoint(folder, family, dtype=torch.bfloat16)
    converted = open_checkpoint(write_gguf(folder, tmp_path / "m.gguf"))
    (folder / "model.safetensors").unlink()
    model.bfloat16().save_pretrained(folder, max_shard_size="100KB", save_original_format=original_format)

    checkpoint = open_checkpoint(folder)

    for name, tensor in tensors(checkpoint.spec).items():
        if not (family == "granitemoe" and name.split(".")[-2] in ("attn_q", "attn_k")):  # GGUF permutes them
            offset = checkpoint.spec.norm_offset if "norm" in name else 0
            expected = stored_values(converted, replace(tensor, type="F32"))
            assert np.array_equal(stored_values(checkpoint, tensor) + offset, expected), name


@pytest.mark.parametrize("original_format", [True, False])
def test_a_multimodal_checkpoint_opens_as_its_text_model(tmp_path, original_format):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.Gemma3Config(text_config=small | {"vocab_size": 64}, vision_config=small)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.save_pretrained(tmp_path, save_original_format=original_format)

    assert_describes(open_checkpoint(tmp_path).spec, model)
