"""The cost model against placement sweeps that users measured with llama.cpp. None was measured again."""

import numpy as np
import pytest

from placement.plan import CPU, Limits
from placement.planner import cost_model
from placement.workload import Workload
from probes.profiles import load_profile
from tests.support.specs import GPT_OSS_20B, QWEN3_30B_A3B, QWEN25_14B, make_gpu, make_hardware

GPU = "cuda:0"

# Qwen2.5-Coder-14B Q4_K_M on an RTX 5060 Ti and an i7-8700: (--n-gpu-layers, decode tok/s). By InventiveHQ,
# CC BY 4.0: github.com/InventiveHQ/speculative-decoding-consumer-gpus at 451748f, vram-offload-cliff.
LAYER_SWEEP = [(0, 2.89), (8, 3.58), (16, 4.24), (24, 5.61), (32, 7.26), (40, 12.5), (99, 43.18)]

# An RTX 3070 Ti and a Ryzen 5 5600X: (--n-cpu-moe, decode tok/s, prefill tok/s), without the runs that
# overfilled the card. From github.com/yassinebkr/beyondvram at 57d153a, results/moe-locality and gpt-oss.
EXPERT_SWEEPS = {
    "qwen3-30b-a3b": (
        QWEN3_30B_A3B,
        [(31, 32.76, 153.0), (32, 33.68, 175.3), (33, 34.71, 155.9), (33, 33.47, 172.0), (34, 30.66, 147.8),
         (35, 29.16, 144.0)],
    ),
    "gpt-oss-20b": (
        GPT_OSS_20B,
        [(10, 44.79, 340.6), (12, 42.62, 295.53), (12, 38.45, 299.87), (14, 32.73, 263.09),
         (16, 33.83, 241.94), (24, 21.0, 164.28)],
    ),
}  # fmt: skip
GPT_OSS_CPU_ONLY_TPS = 15.57
RTX_3070_TI = make_hardware(make_gpu(8, 550, link_gbps=26.06), cores=6, read_gbps=25.85)
LAYER_WORKLOAD, EXPERT_WORKLOAD = Workload(32, 256, 0), Workload(128, 32, 0)


def by_gpu_layers(spec, count):
    """llama.cpp counts the head as the last layer."""
    layers = len(spec.layers)
    order = {part: layers if part.kind == "head" else part.layer for part in spec.parts}
    return {part: GPU if at is not None and at > layers - count else CPU for part, at in order.items()}


def by_cpu_experts(spec, count):
    in_ram = [part for part in spec.parts if part.kind == "experts"][:count]
    return {part: CPU if part in in_ram or part.kind == "embedding" else GPU for part in spec.parts}


def fitted_errors(costs, placements, measured_tps, workload, phase):
    """Scale the time of the parts in RAM, and all the rest, to meet the ends; give the errors between."""
    limits = Limits(4096) if phase == "decode" else Limits(4096, stream_from=32, stream_device=GPU)
    steps = workload.decode() if phase == "decode" else workload.prefill(limits.chunk)
    rows = []
    for placement in placements:
        total = sum(getattr(costs.predict(limits, placement, workload), f"{phase}_seconds").values())
        in_ram = costs.part_seconds(CPU, limits, steps)[[home == CPU for home in placement.values()]].sum()
        rows.append((in_ram, total - in_ram))
    modelled, measured = np.array(rows), 1 / np.array(measured_tps)
    scales = np.linalg.solve(modelled[[0, -1]], measured[[0, -1]])
    assert (scales > 0).all()
    return (measured / (modelled @ scales) - 1)[1:-1]


def layer_sweep_errors():
    costs = cost_model(QWEN25_14B, load_profile("rtx5060ti-i7-8700"), threads=6)
    placements = [by_gpu_layers(QWEN25_14B, count) for count, _ in LAYER_SWEEP]
    measured = np.array([tps for _, tps in LAYER_SWEEP])
    unfitted = [costs.predict(Limits(4096), placement, LAYER_WORKLOAD).decode_tps for placement in placements]
    return fitted_errors(costs, placements, measured, LAYER_WORKLOAD, "decode"), unfitted / measured - 1


def expert_sweep_errors(name, phase):
    spec, points = EXPERT_SWEEPS[name]
    placements = [by_cpu_experts(spec, point[0]) for point in points]
    measured = [point[1 if phase == "decode" else 2] for point in points]
    return fitted_errors(
        cost_model(spec, RTX_3070_TI, threads=6), placements, measured, EXPERT_WORKLOAD, phase
    )


def test_a_layer_sweep_follows_from_its_ends():
    assert abs(layer_sweep_errors()[0]).max() < 0.15


def test_a_layer_sweep_follows_from_the_description_of_its_machine():
    assert abs(layer_sweep_errors()[1]).max() < 0.20


@pytest.mark.parametrize("phase", ["decode", "prefill"])
@pytest.mark.parametrize("name", EXPERT_SWEEPS)
def test_an_expert_sweep_follows_from_its_ends(name, phase):
    assert abs(expert_sweep_errors(name, phase)).max() < 0.15


def test_an_expert_sweep_follows_from_its_fastest_point_and_the_cpu_alone():
    spec, points = EXPERT_SWEEPS["gpt-oss-20b"]
    placements = [*(by_cpu_experts(spec, point[0]) for point in points), dict.fromkeys(spec.parts, CPU)]
    measured = [*(point[1] for point in points), GPT_OSS_CPU_ONLY_TPS]
    errors = fitted_errors(
        cost_model(spec, RTX_3070_TI, threads=6), placements, measured, EXPERT_WORKLOAD, "decode"
    )
    assert abs(errors).max() < 0.15
