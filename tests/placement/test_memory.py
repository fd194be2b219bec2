"""KV sizes, against what other engines logged."""

import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from placement.kv_types import KV_TYPES
from placement.memory import allocate
from placement.plan import CPU, Limits
from tests.support.specs import GIB, make_spec

MIB = 1 << 20


def kv_bytes(limits, layers, kv_heads, head_size=128, **window):
    spec = make_spec(layers, heads=kv_heads, kv_heads=kv_heads, head_size=head_size, **window)
    (cpu,) = allocate(spec, limits, dict.fromkeys(spec.parts, CPU), {CPU: GIB}).devices
    return cpu.bytes_of("kv")


# MiB logged by llama.cpp and ik_llama.cpp in public reports; nothing here was measured again. With a sliding
# window, the chunk is the one that gives the engine's own cell count.
LOGGED = {
    # github.com/ikawrakow/ik_llama.cpp/pull/328
    "llama2-13b": (400.0, Limits(512), {"layers": 40, "kv_heads": 40}),
    # github.com/XiongjieDai/GPU-Benchmarks-on-LLM-Inference, LLaMA 3/Gaming GPUs/4090_2_v3.ipynb
    "llama3-8b": (1024.0, Limits(8192), {"layers": 32, "kv_heads": 8}),
    # github.com/ikawrakow/ik_llama.cpp/issues/514
    "qwen3-30b-a3b": (1536.0, Limits(16384), {"layers": 48, "kv_heads": 4}),
    # github.com/ikawrakow/ik_llama.cpp/issues/503
    "qwen3-32b": (2244.0, Limits(16896, kv_type="q8"), {"layers": 64, "kv_heads": 8}),
    # github.com/ikawrakow/ik_llama.cpp/issues/425
    "qwen3-235b": (1692.0, Limits(32768, kv_type="q4"), {"layers": 94, "kv_heads": 4}),
    # r/LocalLLaMA, post 1krr7hn, "How to get the most from llama.cpp's iSWA support"
    "gemma3-27b": (
        5120.0 + 1248.0,
        Limits(65536, chunk=2048),
        {"layers": 62, "kv_heads": 16, "window": 1024, "full_every": 6},
    ),
    # github.com/ggml-org/llama.cpp at 982d2ec, docs/backend/hexagon/developer.md
    "gpt-oss-20b": (
        102.0 + 3.19,
        Limits(8192, chunk=128, kv_type="q8"),
        {"layers": 24, "kv_heads": 8, "head_size": 64, "window": 128, "full_every": 2},
    ),
}


@pytest.mark.parametrize("model", LOGGED)
def test_kv_bytes_equal_what_other_engines_logged(model):
    logged_mib, limits, shape = LOGGED[model]
    assert kv_bytes(limits, **shape) / MIB == pytest.approx(logged_mib, abs=0.005)


def test_8192_tokens_of_32_layers_and_32_heads_take_exactly_4096_mib():
    assert kv_bytes(Limits(8192), layers=32, kv_heads=32) == 4096 * MIB
    assert kv_bytes(Limits(8192, kv_type="fp8"), layers=32, kv_heads=32) == 2048 * MIB


@pytest.mark.parametrize("name", ["q8", "q4"])
def test_quantized_kv_has_the_blocks_of_ggml(name):
    assert KV_TYPES[name] == GGML_QUANT_SIZES[GGMLQuantizationType[f"{name.upper()}_0"]]


def test_a_window_wider_than_the_context_costs_only_the_context():
    assert kv_bytes(Limits(512), 4, 8, window=4096) == kv_bytes(Limits(512), 4, 8)


def test_a_gpu_that_only_streams_is_in_the_plan_and_an_idle_one_is_not():
    spec, budgets = make_spec(), {"cuda:0": GIB, "cuda:1": GIB, CPU: GIB}
    limits = Limits(512, stream_from=32, stream_device="cuda:1")
    helper, cpu = allocate(spec, limits, dict.fromkeys(spec.parts, CPU), budgets).devices
    assert (helper.name, cpu.name) == ("cuda:1", CPU)
    assert helper.bytes_of("weights", "kv") == 0
    assert {"step", "hidden", "staging.0", "staging.1"} <= {buffer.name for buffer in helper.buffers}
