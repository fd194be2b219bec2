"""A layer of experts that lives in RAM and has copies of some in VRAM.

The CPU routes. Then the GPU computes the experts that it holds while the CPU computes all the others,
and one absent expert may start its way to the GPU for later tokens.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from placement.gpu_scratch import expert_bytes, slot_contents, slots_name
from placement.memory import weight_buffer
from placement.plan import ITEM_BYTES, Plan
from placement.spec import FeedForward, Part
from placement.step_layout import Rows
from runtime.decoder import Stage
from runtime.device import Accelerator, Guest, Lane
from runtime.gpu.expert_policy import ExpertPolicy
from runtime.operations import AddProduct, Gate, Route
from runtime.step import Step

if TYPE_CHECKING:
    from runtime.cpu.device import CpuDevice


def cached_slots(plan: Plan) -> dict[Part, int]:
    """How many slots the plan gives to each layer of experts that has any."""
    sizes = {buffer.name: buffer.size_bytes for device in plan.devices for buffer in device.buffers}
    return {
        part: sizes[slots_name(block.gate.weight)] // expert_bytes(block.gate.weight)
        for part, block in plan.spec.parts.items()
        if isinstance(block, FeedForward) and slots_name(block.gate.weight) in sizes
    }


class CachedExperts:
    def __init__(self, plan: Plan, stage: Stage, slots: int, cpu: "CpuDevice", gpu: Accelerator):
        start = next(index for index, it in enumerate(stage.operations) if isinstance(it, Route))
        before, (route, gate, down, *after) = stage.operations[:start], stage.operations[start:]
        block = plan.spec.parts[stage.part]
        assert isinstance(block, FeedForward) and isinstance(route, Route)
        assert isinstance(gate, Gate) and isinstance(down, AddProduct)
        self.hits = self.misses = 0
        self._slot_count = slots
        self._cpu, self._gpu, self._rows, self._routing = cpu, gpu, stage.leaves, route.routing
        self._policy = ExpertPolicy(block.gate.weight.experts, slots)
        self._arrival: tuple[Any, tuple[int, int]] | None = None  # a mark, and the (expert, slot) it brings

        # The GPU's sum comes back in the stream that this stage does not use.
        self._x, self._sum = gate.x, "outputs" if stage.leaves == Rows.TOKENS else "hidden"
        contents, guests = slot_contents(block), []
        for tensor, size_bytes in contents.items():
            whole = weight_buffer(tensor)
            items = slots * size_bytes // ITEM_BYTES[whole.dtype]
            guests.append(Guest(replace(whole, shape=(items,)), slots_name(tensor)))
        self._route = cpu.record([*before, route])
        self._on_cpu = cpu.record([gate, down])
        self._after = cpu.record(after) if after else None
        self._on_gpu = gpu.record([gate, replace(down, out=self._sum)], guests)

        def rows(name: str, width: int) -> np.ndarray:
            return cpu.array(name).reshape(-1)[: plan.limits.chunk * width].reshape(-1, width)

        used, hidden = route.routing.router.used, plan.spec.hidden_size
        self._inputs, self._out, self._sums = (rows(name, hidden) for name in (gate.x, down.out, self._sum))
        self._ids, self._weights = rows(route.routing.ids, used), rows(route.routing.weights, used)
        self._slots = rows(route.scores, used).view(np.int32)  # routing is done with the scores by then
        self._stacks = {
            slots_name(tensor): cpu.array(tensor.name).view(np.uint8).reshape(-1, size_bytes)
            for tensor, size_bytes in contents.items()
        }

    def fill(self) -> None:
        """Start with the first experts, once the CPU has its weights. Any expert beats an empty slot."""
        for name, experts in self._stacks.items():
            self._gpu.upload(name, experts[: self._slot_count])

    def run(self, step: Step) -> None:
        """Add the layer's result to its stream in RAM."""
        cpu, gpu, policy, count = self._cpu, self._gpu, self._policy, step.counts[self._rows]
        if not count:
            return
        cpu.submit(self._route, step)
        if self._arrival and gpu.reached(self._arrival[0]):
            policy.admit(*self._arrival[1])
            self._arrival = None
        cpu.wait()
        ids, slots, sums = self._ids[:count], self._slots[:count], self._sums[:count]
        chosen = ids.copy()
        slots[:] = policy.slot_of[chosen]
        held = slots >= 0
        hits = int(np.count_nonzero(held))
        if hits < ids.size:
            ids[held] = -1
            cpu.submit(self._on_cpu, step)
        if hits:
            sums.fill(0)
            gpu.upload(self._x, self._inputs[:count])
            gpu.upload(self._routing.ids, slots)
            gpu.upload(self._routing.weights, self._weights[:count])
            gpu.upload(self._sum, sums)
            gpu.submit(self._on_gpu, step)
            gpu.download(self._sum, sums)
        self._learn(chosen)
        cpu.wait()
        if hits:
            gpu.wait()
            self._out[:count] += sums
        if self._after:
            cpu.submit(self._after, step)
            cpu.wait()
        self.hits += hits
        self.misses += ids.size - hits

    def _learn(self, ids: np.ndarray) -> None:
        """With one upload at a time for each layer, a slow link makes the cache change more slowly."""
        uses = self._policy.observe(ids)
        if not self._arrival and (change := self._policy.evict(uses)):
            expert, slot = change
            for name, experts in self._stacks.items():
                self._gpu.upload(name, experts[expert], slot * experts.shape[1], Lane.WEIGHTS)
            self._arrival = self._gpu.mark(Lane.WEIGHTS), change
