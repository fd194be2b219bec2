"""What bounds a plan's speed: each resource's share of the time, found by making it a little faster."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from placement.capacity import speeds
from placement.cost import CostModel
from placement.plan import CPU, Plan
from placement.rates import Rates

NUDGE = 1.01
OVERHEADS = "overheads"  # launches, crossings and Python: what no faster resource shortens


class Bottlenecks(NamedTuple):
    """Shares that add up to 1, largest first."""

    prefill: dict[str, float]
    decode: dict[str, float]


def find_bottlenecks(plan: Plan, costs: CostModel) -> Bottlenecks:
    def seconds(model: CostModel) -> tuple[float, float]:
        predicted = model.predict(plan.limits, plan.placement, speeds(plan).workload)
        return sum(predicted.prefill_seconds.values()), sum(predicted.decode_seconds.values())

    before, after = seconds(costs), {name: seconds(faster) for name, faster in _nudged(costs)}
    phases = []
    for phase in range(2):
        shares = {name: (1 - after[name][phase] / before[phase]) / (1 - 1 / NUDGE) for name in after}
        shares[OVERHEADS] = max(1 - sum(shares.values()), 0)
        phases.append(dict(sorted(shares.items(), key=lambda share: -share[1])))
    return Bottlenecks(*phases)


def _nudged(costs: CostModel) -> Iterator[tuple[str, CostModel]]:
    def with_rates(on_cpu: bool, faster: Callable[[Rates], Rates]) -> CostModel:
        model = copy(costs)
        model.rates = {
            name: faster(it) if (name == CPU) == on_cpu else it for name, it in costs.rates.items()
        }
        return model

    # A CPU's activations stay in its caches; a GPU's pass through VRAM.
    yield "RAM bandwidth", with_rates(True, _reading)
    yield "CPU compute", with_rates(True, lambda rates: _activations(_arithmetic(rates)))
    if costs.gpus:
        yield "VRAM bandwidth", with_rates(False, lambda rates: _activations(_reading(rates)))
        yield "GPU compute", with_rates(False, _arithmetic)
        linked = copy(costs)
        linked.gpus = {
            name: replace(gpu, upload_gbps=NUDGE * gpu.upload_gbps, download_gbps=NUDGE * gpu.download_gbps)
            for name, gpu in costs.gpus.items()
        }
        yield "PCIe", linked


def _reading(rates: Rates) -> Rates:
    kernels = {name: it._replace(read_gbps=NUDGE * it.read_gbps) for name, it in rates.kernels.items()}
    return replace(rates, kernels=kernels, expert_tile_ns=rates.expert_tile_ns / NUDGE)


def _arithmetic(rates: Rates) -> Rates:
    kernels = {name: it._replace(gflops=NUDGE * it.gflops) for name, it in rates.kernels.items()}
    return replace(rates, kernels=kernels)


def _activations(rates: Rates) -> Rates:
    return replace(rates, value_ns=rates.value_ns / NUDGE)
