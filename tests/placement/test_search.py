"""Properties of the search, over seeded random models and machines."""

from dataclasses import replace
from itertools import combinations_with_replacement, pairwise, permutations, product

import pytest

from placement import splits
from placement.memory import allocate
from placement.plan import CPU, Limits
from placement.planner import best_plan, candidate_settings, cost_model
from placement.request import Request
from placement.spec import EMBEDDING, HEAD, tensors_of
from tests.support.random_cases import random_case
from tests.support.specs import GIB, QWEN3_30B_A3B, QWEN3_32B, make_gpu, make_hardware

ROUNDING = 1 + 1e-9


def placed(spec, layer_homes, head_home):
    embedding_home = head_home if spec.tied else CPU
    return dict(zip(spec.parts, (embedding_home, *layer_homes, head_home), strict=True))


def least_seconds(plan, placements, settings):
    """The best of these by brute force: each is allocated and priced whole, as the search never does."""
    costs, budgets, best = (
        cost_model(plan.spec, plan.hardware, plan.limits.threads),
        plan.request.budgets(plan.hardware),
        float("inf"),
    )
    for placement, limits in product(placements, settings):
        tried = allocate(plan.spec, limits, placement, budgets)
        if tried.fits and (helper := limits.expert_cache_device):
            all_cached = allocate(
                plan.spec, replace(limits, expert_cache_bytes=GIB << 10), placement, budgets
            )
            slots = [b for d in all_cached.devices for b in d.buffers if b.name.startswith("slots.")]
            if not slots:
                continue
            (device,) = (device for device in all_cached.devices if device.name == helper)
            room = device.budget_bytes - device.total_bytes + sum(buffer.size_bytes for buffer in slots)
            limits = replace(limits, expert_cache_bytes=max(room, 0))
        if tried.fits:
            best = min(best, costs.predict(limits, placement, plan.predicted.workload).seconds)
    return best


@pytest.mark.parametrize("seed", range(36))
def test_every_part_is_placed_once_and_no_budget_is_exceeded(seed):
    spec, hardware, request = random_case(seed, layers=1 + seed * 7 % 40, gpus=(1, 1, 2, 1, 3, 0)[seed % 6])
    plan, budgets = best_plan(spec, hardware, request), request.budgets(hardware)

    assert list(plan.placement) == list(spec.parts)
    held = [(b.name, device.name) for device in plan.devices for b in device.buffers if b.kind == "weights"]
    wanted = {(t.name, plan.placement[part]) for part, block in spec.parts.items() for t in tensors_of(block)}
    assert sorted(held) == sorted(wanted)
    assert len({name for name, _ in held}) == len(held)
    assert plan.placement[EMBEDDING] == (plan.placement[HEAD] if spec.tied else CPU)
    for device in plan.devices:
        assert device.total_bytes <= budgets[device.name] or (device.name == CPU and not plan.fits)
    assert plan.fits or hardware.cpu.ram_available_bytes < 1024 * GIB
    assert plan.context == request.context


@pytest.mark.parametrize("seed", range(8))
def test_more_vram_never_predicts_a_slower_plan(seed):
    spec, hardware, request = random_case(seed, layers=(3, 12, 30)[seed % 3], gpus=1 + (seed % 4 == 0))
    most_bytes = 2 * max(gpu.free_bytes for gpu in hardware.gpus)
    roomy = replace(hardware, gpus=tuple(replace(gpu, free_bytes=2 * most_bytes) for gpu in hardware.gpus))
    plans = [best_plan(spec, roomy, replace(request, vram_bytes=most_bytes * i // 9)) for i in range(10)]
    seconds = [plan.predicted.seconds if plan.fits else float("inf") for plan in plans]
    assert all(later <= earlier * ROUNDING for earlier, later in pairwise(seconds))
    assert seconds[-1] < seconds[0]


@pytest.mark.parametrize("seed", range(100, 112))
def test_equals_exhaustive_search_on_small_cases(seed):
    layers, gpus = (2, 2) if seed % 4 == 0 else (3, 1) if seed % 4 == 1 else (2, 1)
    spec, hardware, request = random_case(seed, layers, gpus)
    plan = best_plan(spec, hardware, request)
    homes = product(request.budgets(hardware), repeat=2 * layers + 1)
    placements = [placed(spec, layer_homes, head_home) for *layer_homes, head_home in homes]
    limits = Limits(plan.context, threads=plan.limits.threads, kv_type=request.kv_type)
    settings = list(
        candidate_settings(
            cost_model(plan.spec, plan.hardware, plan.limits.threads), limits, plan.predicted.workload
        )
    )
    seconds = plan.predicted.seconds if plan.fits else float("inf")
    assert seconds == pytest.approx(least_seconds(plan, placements, settings), rel=0.01)


@pytest.mark.parametrize("seed", range(6))
def test_the_lanes_of_a_large_model_lose_little_to_trying_everything(seed, monkeypatch):
    case = random_case(seed, layers=7, gpus=1)
    exact = best_plan(*case)
    monkeypatch.setattr(splits, "MOST_STRETCHES", 5000)
    coarse = best_plan(*case)
    assert coarse.fits == exact.fits
    assert not exact.fits or exact.predicted.seconds / ROUNDING <= coarse.predicted.seconds
    assert not exact.fits or coarse.predicted.seconds <= 1.03 * exact.predicted.seconds


@pytest.mark.parametrize("seed", range(200, 212))
def test_never_slower_than_the_best_whole_layer_split(seed, monkeypatch):
    layers, gpus = (7, 2) if seed % 3 == 0 else (20, 1)
    monkeypatch.setattr(splits, "MOST_STRETCHES", 500)  # as coarse as the search for a large model is
    spec, hardware, request = random_case(seed, layers, gpus)
    plan, names = best_plan(spec, hardware, request), [gpu.device for gpu in hardware.gpus]
    placements = [
        placed(spec, [home for home in homes for _ in range(2)], head_home)
        for order in permutations(names)
        for homes in combinations_with_replacement([CPU, *order], layers)
        for head_home in (CPU, order[-1])
    ]
    limits = Limits(plan.context, threads=plan.limits.threads, kv_type=request.kv_type)
    seconds = plan.predicted.seconds if plan.fits else float("inf")
    assert seconds <= least_seconds(plan, placements, [limits]) * ROUNDING


@pytest.mark.parametrize("spec", [QWEN3_32B, QWEN3_30B_A3B], ids=["dense", "moe"])
def test_a_second_card_never_hurts_and_a_useless_one_stays_idle(spec):
    first = make_gpu(10)
    alone = best_plan(spec, make_hardware(first), Request())
    helped = best_plan(spec, make_hardware(first, make_gpu(6, 250, index=1)), Request())
    hindered = best_plan(spec, make_hardware(first, make_gpu(24, 5, index=1, link_gbps=1)), Request())
    assert helped.predicted.seconds < alone.predicted.seconds
    assert hindered.placement == alone.placement
    assert [device.name for device in hindered.devices] == ["cuda:0", CPU]


def test_eight_cards_hold_a_model_that_needs_all_of_them():
    cards = [make_gpu(3.5, 300 + 10 * index, index) for index in range(8)]
    plan = best_plan(QWEN3_32B, make_hardware(*cards, ram_gib=1.5), Request(context=1024))
    assert plan.fits
    assert len(plan.devices) == 9
