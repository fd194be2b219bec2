"""Finds the fastest placement that fits, by dynamic programming over the cuts of `splits`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from placement import splits
from placement.cost import CostModel, PartValues
from placement.gpu_scratch import HOST_LIBRARIES
from placement.memory import part_buffers, scratch_buffers
from placement.plan import ALIGNMENT, CPU, Limits
from placement.spec import EMBEDDING, Block, Part
from placement.splits import Cuts, Indices, Lanes
from placement.workload import Workload

# A device's scratch depends on which kinds of part it holds. A set of kinds is the sum of their bits.
KIND_BITS = {"attention": 1, "feed_forward": 2, "experts": 2, "head": 4, "embedding": 0}
KIND_SETS = 8
LAYER_KINDS = 3


@dataclass(frozen=True, order=True)
class Choice:
    """Ordered from best to worst."""

    missing_ram_bytes: int
    seconds: float
    limits: Limits = field(compare=False)
    placement: Mapping[Part, str] = field(compare=False)


def search(
    costs: CostModel,
    budgets: Mapping[str, int],
    settings: Sequence[Limits],
    workload: Workload,
    gpu_layers: int | None = None,
) -> Choice | None:
    """The best pair of a setting and a placement. In a setting with an expert cache, it takes the spare VRAM.

    No GPU's budget is exceeded, and RAM's by as little as can be. Only `gpu_layers` can leave no choice.
    """
    spec = costs.spec
    tables = [_Tables(costs, limits, workload) for limits in settings]
    choices = [] if gpu_layers else [t.cpu_alone(budgets[CPU]) for t in tables if not t.helper]
    gpus = sorted(costs.gpus, key=lambda name: -costs.gpus[name].read_gbps)
    if gpus and gpu_layers != 0:
        least_bytes = np.min([table.part_bytes for table in tables], axis=0)
        most_bytes = max(budgets[name] for name in gpus)
        for count in sorted({1, len(gpus)}):
            # Beyond three cards the orders are too many, and the fastest card leads.
            orders = list(permutations(gpus, count)) if count <= 3 else [tuple(gpus)]
            for lanes in (
                [splits.last_layers(spec, gpu_layers)] if gpu_layers else splits.arrangements(spec, count)
            ):
                family = _Family(
                    costs, lanes, count, least_bytes, most_bytes, cpu_takes_none=bool(gpu_layers)
                )
                for order in orders:
                    for table in tables:
                        if table.helper in (None, order[0]):
                            choices += family.best(table, order, budgets)
    return min(choices, default=None)


class _Tables:
    """The bytes and seconds of every part, and the scratch of every device, under one setting."""

    def __init__(self, costs: CostModel, limits: Limits, workload: Workload):
        self.costs, self.limits = costs, limits
        self.helper = limits.stream_device or limits.expert_cache_device  # they are never two cards
        steps = workload.steps(limits.chunk)
        self.part_bytes = costs.each_part(self._own_bytes)
        self.part_seconds = {name: costs.part_seconds(name, limits, steps) for name in costs.rates}
        self.visit_seconds = {name: costs.visit_seconds(name, limits, steps) for name in costs.gpus}
        self.fixed_seconds = costs.fixed_seconds(limits, steps)
        if cache_device := limits.expert_cache_device:
            cpu_seconds, gpu_seconds = costs.cache_seconds(cache_device, limits, steps)
            self.hit_saving_seconds = cpu_seconds - gpu_seconds
            self.cache_toll_seconds = costs.cache_toll_seconds(cache_device, steps) * (costs.expert_bytes > 0)
        self._scratch: dict[tuple[str, int], int] = {}

    def scratch_bytes(self, device: str, kinds: Indices, cpu_kinds: Indices | int = 0) -> NDArray[np.float64]:
        """Scratch for each set of kinds, sized for the largest parts of those kinds. No cache slots."""
        codes = kinds + KIND_SETS * (cpu_kinds & LAYER_KINDS) if device == self.helper else kinds
        sizes = np.bincount(codes).astype(np.float64)
        for code in np.flatnonzero(sizes).tolist():
            if (device, code) not in self._scratch:
                self._scratch[device, code] = self._count_scratch(device, *divmod(code, KIND_SETS))
            sizes[code] = self._scratch[device, code]
        return sizes[codes]

    def cpu_alone(self, ram_bytes: int) -> Choice:
        needed_bytes = self.part_bytes.sum() + self.scratch_bytes(CPU, np.array([KIND_SETS - 1]))[0]
        seconds = self.fixed_seconds + self.part_seconds[CPU].sum()
        placement = dict.fromkeys(self.costs.spec.parts, CPU)
        return Choice(int(max(needed_bytes - ram_bytes, 0)), seconds, self.limits, placement)

    def _own_bytes(self, part: Part, block: Block) -> int:
        if part == EMBEDDING and self.costs.spec.tied:
            return 0
        return sum(buffer.aligned_bytes for buffer in part_buffers(part, block, self.limits))

    def _count_scratch(self, device: str, cpu_kinds: int, kinds: int) -> int:
        spec, examples = self.costs.spec, self.costs.examples
        blocks = [block for part, block in examples.items() if KIND_BITS[part.kind] & kinds]
        if bool(kinds & KIND_BITS["head"]) if spec.tied else device == CPU:
            blocks.append(spec.embedding)
        in_ram = {part: block for part, block in examples.items() if KIND_BITS[part.kind] & cpu_kinds}
        limits, slot_bytes, padding_bytes = self.limits, 0, 0
        if device == limits.expert_cache_device:
            # What a cache needs besides its slots is what a full one needs, less the experts themselves.
            sizes = dict(zip(spec.parts, self.costs.expert_bytes.tolist(), strict=True))
            slot_bytes = int(sum(sizes[part] for part in in_ram))
            limits, padding_bytes = replace(limits, expert_cache_bytes=slot_bytes), 6 * ALIGNMENT * len(sizes)
        buffers = scratch_buffers(spec, device, blocks, limits, in_ram.values())
        return sum(buffer.aligned_bytes for buffer in buffers) - slot_bytes + padding_bytes


class _Family:
    """The placements of one arrangement of lanes. Arrays have an entry for each stretch."""

    def __init__(
        self,
        costs: CostModel,
        lanes: Lanes,
        gpus: int,
        least_bytes: PartValues,
        most_bytes: int,
        cpu_takes_none: bool,
    ):
        self.costs, self.cpu_takes_none = costs, cpu_takes_none
        self.cuts = Cuts(lanes, len(costs.spec.parts))
        self.start, self.end, self.runs = self.cuts.stretches(gpus, least_bytes, most_bytes)
        bits = np.array([KIND_BITS[part.kind] for part in costs.spec.parts])
        self.kinds = np.sum([bit * (self.on_gpu(bits == bit) > 0) for bit in (1, 2, 4)], axis=0)
        self.cpu_kinds = np.sum([bit * (self.on_cpu(bits == bit) > 0) for bit in (1, 2, 4)], axis=0)

    def on_gpu(self, values: NDArray) -> NDArray[np.float64]:
        """The sum of `values` over each stretch."""
        before = self.cuts.sum_before(values.astype(np.float64))
        return before[self.end] - before[self.start]

    def on_cpu(self, values: NDArray) -> NDArray[np.float64]:
        """The sum of `values` over what the CPU holds if the first GPU takes each stretch."""
        return self.cuts.sum_before(values.astype(np.float64))[self.start] + values[self.cuts.unlaned].sum()

    def best(self, tables: _Tables, order: Sequence[str], budgets: Mapping[str, int]) -> Iterator[Choice]:
        """The best placement, if any, in which the CPU and then the GPUs of `order` take their stretches."""
        limits, own_bytes = tables.limits, self.on_gpu(tables.part_bytes)
        after = np.full(self.cuts.count, np.inf)  # the least time in which later GPUs do all past a cut
        after[-1] = 0
        totals: dict[str, NDArray[np.float64]] = {}
        for device in reversed(order):
            spare_bytes = (
                budgets[device] - own_bytes - tables.scratch_bytes(device, self.kinds, self.cpu_kinds)
            )
            seconds = self.on_gpu(tables.part_seconds[device]) + self.runs * tables.visit_seconds[device]
            totals[device] = np.where(spare_bytes >= 0, seconds + after[self.end], np.inf)
            if device != order[0]:
                after = np.full(self.cuts.count, np.inf)
                np.minimum.at(after, self.start, totals[device])

        seconds = totals[order[0]] + self.on_cpu(tables.part_seconds[CPU])
        if self.cpu_takes_none:
            seconds[self.start != 0] = np.inf
        if limits.expert_cache_device:
            expert_bytes = self.on_cpu(self.costs.expert_bytes)
            cache_bytes = spare_bytes.clip(0, expert_bytes)
            hit_rate = self.costs.hit_rate(cache_bytes / expert_bytes.clip(1))
            seconds += self.on_cpu(tables.cache_toll_seconds) - hit_rate * self.on_cpu(
                tables.hit_saving_seconds
            )
            seconds[cache_bytes == 0] = np.inf
        possible = np.isfinite(seconds)
        if not possible.any():
            return
        ram_bytes = self.on_cpu(tables.part_bytes) + tables.scratch_bytes(CPU, self.cpu_kinds)
        ram_bytes += HOST_LIBRARIES.size_bytes
        missing_bytes = np.where(possible, (ram_bytes - budgets[CPU]).clip(0), np.inf)
        first = int(np.where(missing_bytes == missing_bytes.min(), seconds, np.inf).argmin())
        if limits.expert_cache_device:
            limits = replace(limits, expert_cache_bytes=int(cache_bytes[first]))
        placement = self._placement(first, order, totals)
        if not any(self.costs.can_stream(part) for part, home in placement.items() if home == CPU):
            limits = replace(limits, stream_from=None, stream_device=None)  # only its longer chunk is of use
        yield Choice(int(missing_bytes[first]), seconds[first] + tables.fixed_seconds, limits, placement)

    def _placement(self, first: int, order: Sequence[str], totals: Mapping[str, NDArray]) -> dict[Part, str]:
        homes, stretch = np.full(len(self.cuts.unlaned), CPU, object), first
        for device in order:
            if device != order[0]:
                stretch = int(np.where(self.start == self.end[stretch], totals[device], np.inf).argmin())
            start, end = (self.cuts.parts_before(cut[stretch]) for cut in (self.start, self.end))
            homes[end & ~start] = device
        return dict(zip(self.costs.spec.parts, homes, strict=True))
