import pytest

from placement.bottlenecks import find_bottlenecks
from placement.planner import best_plan, cost_model
from placement.request import Request
from tests.support.specs import LLAMA3_8B, QWEN3_30B_A3B, make_gpu, make_hardware


@pytest.mark.parametrize(
    ("spec", "cards", "prefill", "decode"),
    [
        (LLAMA3_8B, [], "CPU compute", "RAM bandwidth"),
        (LLAMA3_8B, [make_gpu(24)], "GPU compute", "VRAM bandwidth"),
        (QWEN3_30B_A3B, [make_gpu(4, link_gbps=6.0)], "PCIe", "RAM bandwidth"),
    ],
)
def test_the_bound_is_the_textbook_one_and_shares_add_up(spec, cards, prefill, decode):
    hardware = make_hardware(*cards)
    plan = best_plan(spec, hardware, Request(2048))
    found = find_bottlenecks(plan, cost_model(spec, hardware, plan.limits.threads))
    assert [next(iter(shares)) for shares in found] == [prefill, decode]
    assert [sum(shares.values()) for shares in found] == pytest.approx([1, 1], abs=0.02)
