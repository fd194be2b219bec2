"""Turns a checkpoint and a plan into an executor that is ready to run steps."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from placement.plan import CPU, DevicePlan, Plan
from placement.spec import Rope
from placement.step_layout import step_layout
from probes.errors import UsageError
from runtime.checkpoint import Checkpoint
from runtime.cpu.device import CpuDevice
from runtime.decoder import check_runnable
from runtime.device import Accelerator
from runtime.executor import Executor
from runtime.step import Step
from runtime.weights import load_weights, read_vector

OpenAccelerator = Callable[[Plan, DevicePlan, np.ndarray], Accelerator]
Progress = Callable[[str, float | None], None]  # what is going on, and the share done if that is known


def load(
    checkpoint: Checkpoint,
    plan: Plan,
    open_accelerator: OpenAccelerator | None = None,
    progress: Progress | None = None,
) -> Executor:
    check_runnable(plan.spec)
    if plan.limits.kv_type != "f16":
        raise UsageError(f"a {plan.limits.kv_type} KV cache can be planned but not run; use --kv-type f16")
    report = progress or (lambda _stage, _share: None)
    with ExitStack() as on_failure:
        report("Preparing kernels", None)
        cpu = CpuDevice(plan, next(device for device in plan.devices if device.name == CPU))
        on_failure.callback(cpu.close)
        accelerators = {}
        for device in plan.devices:
            if device.name != CPU:
                accelerators[device.name] = (open_accelerator or _open_gpu)(plan, device, cpu.arena)
                on_failure.callback(accelerators[device.name].close)
        ropes = [(_frequencies(checkpoint, rope), rope.magnitude) for rope in plan.spec.ropes]
        step = Step(step_layout(plan.spec, plan.limits), cpu.array("step"), ropes)
        executor = Executor(plan, cpu, accelerators, step)
        done_bytes, total_bytes = 0, sum(device.bytes_of("weights") for device in plan.devices)

        def on_bytes(size_bytes: int) -> None:
            nonlocal done_bytes
            done_bytes += size_bytes
            report("Loading weights", done_bytes / total_bytes)

        load_weights(checkpoint, plan, {CPU: cpu, **accelerators}, on_bytes)
        on_failure.pop_all()
    return executor


def _open_gpu(plan: Plan, device: DevicePlan, host_arena: np.ndarray) -> Accelerator:
    from runtime.gpu import open_accelerator  # imports torch

    return open_accelerator(plan, device, host_arena)


def _frequencies(checkpoint: Checkpoint, rope: Rope) -> np.ndarray:
    return np.array(rope.frequencies) / (read_vector(checkpoint, rope.divisors) if rope.divisors else 1)
