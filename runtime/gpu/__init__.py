"""Runs a plan's share on a GPU. A plan without one never imports torch."""

import numpy as np

from placement.plan import DevicePlan, Plan
from runtime.device import Accelerator


def open_accelerator(plan: Plan, device_plan: DevicePlan, host_arena: np.ndarray) -> Accelerator:
    """Allocate a GPU's buffers, and pin the part of the CPU's arena that crosses to it."""
    from runtime.gpu.cuda import CudaDriver
    from runtime.gpu.device import GpuDevice
    from runtime.gpu.driver import Driver

    driver = CudaDriver if device_plan.name.startswith("cuda") else Driver
    return GpuDevice(plan, device_plan, host_arena, driver(device_plan.name))
