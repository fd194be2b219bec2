"""Real shapes: their sizes against public figures, and their plans."""

import numpy as np
import pytest

import offload
from offload.shapes import shape_spec
from placement.memory import allocate
from placement.plan import CPU, Limits
from placement.spec import Part, tensors_of
from placement.work import work_of

MIB = 1 << 20
# MiB logged by llama.cpp and ik_llama.cpp in public reports. With a sliding window, the chunk is the one that
# gives the engine's own cell count.
LOGGED_KV = {
    # r/LocalLLaMA, post 1krr7hn, "How to get the most from llama.cpp's iSWA support"
    "gemma-3-27b": (5120.0 + 1248.0, Limits(65536, chunk=2048)),
    # github.com/ggml-org/llama.cpp at 982d2ec, docs/backend/hexagon/developer.md
    "gpt-oss-20b": (102.0 + 3.19, Limits(8192, chunk=128, kv_type="q8")),
    # github.com/ikawrakow/ik_llama.cpp/discussions/258
    "deepseek-v3": (2196.0, Limits(32768)),
}
# As the makers give them, less any encoder of images and block for multi-token prediction.
BILLIONS = {
    "mixtral-8x7b": 46.7,
    "phi-4": 14.7,
    "qwen3.5-27b": 27,
    "qwen3.5-122b-a10b": 122,
    "gemma-4-26b-a4b": 25.2,
    "gemma-4-31b": 30.7,
    "glm-4.7-flash": 30,
    "deepseek-v2-lite": 15.7,
    "deepseek-v3": 671,
}


def in_ram(name, limits):
    spec = shape_spec(name, None)
    return allocate(spec, limits, dict.fromkeys(spec.parts, CPU), {CPU: 1 << 40}).cpu


@pytest.mark.parametrize("name", LOGGED_KV)
def test_kv_equals_what_other_engines_logged(name):
    logged_mib, limits = LOGGED_KV[name]
    assert in_ram(name, limits).bytes_of("kv") / MIB == pytest.approx(logged_mib, abs=0.005)


@pytest.mark.parametrize("name", BILLIONS)
def test_parameters_add_up_to_the_published_count(name):
    tensors = {tensor for block in shape_spec(name, None).parts.values() for tensor in tensors_of(block)}
    assert sum(tensor.elements for tensor in tensors) / 1e9 == pytest.approx(BILLIONS[name], rel=0.005)


def test_recurrent_state_is_in_the_budget_for_each_slot():
    one_layer_bytes = 4 * (32 * 128 * 128 + 3 * 8192)
    cpu = in_ram("qwen3.5-35b-a3b", Limits(8192, parallel=2, snapshots=1))
    assert cpu.bytes_of("state") == 3 * 30 * one_layer_bytes
    assert cpu.bytes_of("kv") == 2 * 10 * 8192 * 2 * 2 * 256 * 2


def test_the_delta_rule_costs_the_same_at_any_depth_and_latent_attention_reads_its_latents():
    rule, latent = (shape_spec(name, None).layers[0].attention for name in ("qwen3.5-9b", "glm-4.7-flash"))
    assert work_of(rule, 1, 0, "f16") == work_of(rule, 1, 100_000, "f16")
    near, far = (np.sum([it[1] for it in work_of(latent, 1, depth, "f16").kernels]) for depth in (0, 1000))
    assert far - near == 1000 * (512 + 64) * 2


@pytest.mark.parametrize("options", [{"vram": "1.5GiB"}, {"vram": "3GiB"}, {"gpu_layers": 19}])
def test_layers_that_share_kv_are_planned_on_one_device(options):
    plan = offload.plan("gemma-4-e4b", hardware="rtx3060", **options)
    homes = [plan.placement[Part(layer, "attention")] for layer in range(42)]
    assert homes[24:] == [homes[23] if layer % 6 == 5 else homes[22] for layer in range(24, 42)]
    assert len(set(plan.placement.values())) == 2
