"""The executor's own time for one token that crosses between CPU and GPU 96 times, with no kernels.

    python -m bench.gpu_dispatch

Needs no GPU. The devices are the real classes with empty programs, and torch's CPU device makes the copies,
so a card's driver adds its own time for each copy, replay and wait.
"""

import time
from contextlib import closing
from statistics import median

import numpy as np

from offload.shapes import shape_spec
from placement.memory import allocate
from placement.plan import CPU, Limits
from placement.step_layout import step_layout
from runtime.cpu.device import CpuDevice
from runtime.executor import Executor
from runtime.gpu.device import GpuDevice
from runtime.gpu.driver import Driver
from runtime.step import Span, Step

GPU = "cuda:0"


class IdleCpu(CpuDevice):
    def record(self, operations):
        return super().record([])


class IdleDriver(Driver):
    def run(self, work):
        pass


def main() -> None:
    spec = shape_spec("qwen3-30b-a3b", "Q2_K")  # 48 layers; memory that is never touched costs nothing
    placement = {part: GPU if part.kind == "attention" else CPU for part in spec.parts}
    plan = allocate(spec, Limits(context=1024, chunk=32), placement, {CPU: 0, GPU: 0})
    cpu = IdleCpu(plan, plan.devices[0])
    gpu = GpuDevice(plan, plan.devices[1], cpu.arena, IdleDriver("cpu"))
    ropes = [(np.array(rope.frequencies), rope.magnitude) for rope in spec.ropes]
    step = Step(step_layout(spec, plan.limits), cpu.array("step"), ropes)
    seconds = []
    with closing(Executor(plan, cpu, {GPU: gpu}, step)) as executor:
        for position in range(plan.context):
            start = time.perf_counter()
            list(executor.run([Span([0], position, range(plan.limits.pages))]))
            seconds.append(time.perf_counter() - start)
    print(f"{2 * len(spec.layers)} crossings: {1000 * median(seconds):.2f} ms a token (median)")


if __name__ == "__main__":
    main()
