"""Runs steps over the devices of a plan. Python runs once for each crossing, not for each operation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from placement.plan import CPU, Plan
from placement.step_layout import Rows
from runtime.decoder import STREAMS, Stage, stages
from runtime.device import Accelerator, Device
from runtime.step import Span, Step

if TYPE_CHECKING:
    from runtime.cpu.device import CpuDevice


@dataclass(frozen=True)
class Segment:
    """A run of consecutive parts on one device."""

    device: str
    program: Any
    leaves: Rows


class Executor:
    def __init__(self, plan: Plan, cpu: "CpuDevice", accelerators: Mapping[str, Accelerator], step: Step):
        self._plan, self._cpu, self._accelerators, self._step = plan, cpu, accelerators, step
        self._devices: dict[str, Device] = {CPU: cpu, **accelerators}
        *body, head = stages(plan.spec)
        runs = groupby(body, key=lambda stage: plan.placement[stage.part])
        self._body = [self._record(list(run)) for _, run in runs]
        self._head = self._record([head])

    def run(self, spans: Sequence[Span]) -> Iterator[np.ndarray]:
        """Run one step, and yield its outputs' logits in slices. Each slice overwrites the one before."""
        step, head = self._step, self._head
        step.describe(spans)
        try:
            for accelerator in self._accelerators.values():
                accelerator.upload("step", step.words[: step.used_words])
            for segment, following in zip(self._body, [*self._body[1:], head], strict=True):
                self._devices[segment.device].submit(segment.program, step)
                self._cross(segment, following.device)
            self._wait()
            outputs, slice_rows = int(step.counts[Rows.OUTPUTS]), self._plan.limits.logit_rows
            for first in range(0, outputs, slice_rows):
                step.select_logits(first, min(slice_rows, outputs - first))
                if head.device != CPU:
                    self._accelerators[head.device].upload("step", step.words[: step.layout.logit_rows.end])
                self._devices[head.device].submit(head.program, step)
                self._cross(head, CPU)
                self._wait()
                yield self._stream(Rows.LOGITS)
        finally:
            self._wait()  # after an interrupt, nothing may still read the descriptor

    def close(self) -> None:
        for device in reversed(self._devices.values()):
            device.close()

    def _record(self, run: Sequence[Stage]) -> Segment:
        device = self._plan.placement[run[0].part]
        operations = [operation for stage in run for operation in stage.operations]
        return Segment(device, self._devices[device].record(operations), run[-1].leaves)

    def _cross(self, segment: Segment, target: str) -> None:
        """Hand a segment's result to the next device, through RAM."""
        if segment.device == target:
            return
        name, rows = STREAMS[segment.leaves], self._stream(segment.leaves)
        if segment.device != CPU:
            self._accelerators[segment.device].download(name, rows)
        self._devices[segment.device].wait()
        if target != CPU:
            self._accelerators[target].upload(name, rows)

    def _stream(self, rows: Rows) -> np.ndarray:
        return self._cpu.array(STREAMS[rows])[: self._step.counts[rows]]

    def _wait(self) -> None:
        for device in self._devices.values():
            device.wait()
