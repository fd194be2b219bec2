"""What the user asks of a plan, and the memory budgets that follow from it."""

from dataclasses import dataclass

from placement.gpu_scratch import DRIVER_BYTES
from placement.plan import CPU
from placement.spec import ModelSpec
from placement.workload import Workload
from probes.hardware import Gpu, Hardware

# Free memory moves between planning and use: a desktop redraws, another program grows.
RAM_MARGIN_BYTES = 256 << 20
LEAST_VRAM_MARGIN_BYTES = 256 << 20
VRAM_MARGIN_SHARE = 0.02
UNIFIED_CPU_BYTES = 2 << 30  # where a GPU's memory is the RAM, what the CPU keeps of the one pool


@dataclass(frozen=True)
class Drafting:
    """What may guess tokens, besides lookup."""

    predictor: bool = False  # the model's own, if it has one
    model: ModelSpec | None = None
    required: bool = False  # the user named the model, so it is not weighed


@dataclass(frozen=True)
class Request:
    """What is None is the planner's choice. `vram_bytes` and `reserve_bytes` hold for each card."""

    context: int | None = None
    vram_bytes: int | None = None
    ram_bytes: int | None = None
    reserve_bytes: int = 0
    gpu_layers: int | None = None
    kv_type: str = "f16"
    parallel: int = 1
    threads: int | None = None
    workload: Workload | None = None
    kv_tokens: int | None = None
    drafting: Drafting | None = None  # None is no speculation
    granted_bytes: tuple[tuple[str, int], ...] = ()  # of cards that gave less than they seemed to have

    def budgets(self, hardware: Hardware) -> dict[str, int]:
        """The most that a plan may put on each device."""
        ram_bytes, budgets = hardware.cpu.ram_available_bytes - RAM_MARGIN_BYTES, {}
        for gpu in hardware.gpus:
            free_bytes = gpu.free_bytes - self.reserve_bytes - vram_margin_bytes(gpu)
            if gpu.unified_memory:
                free_bytes = min(free_bytes, ram_bytes - min(UNIFIED_CPU_BYTES, ram_bytes // 2))
            free_bytes = _capped(free_bytes, dict(self.granted_bytes).get(gpu.device))
            budgets[gpu.device] = _capped(free_bytes, self.vram_bytes)
            if gpu.unified_memory:
                ram_bytes -= budgets[gpu.device]
        return budgets | {CPU: _capped(ram_bytes, self.ram_bytes)}


def vram_margin_bytes(gpu: Gpu) -> int:
    """Includes whatever this card's context was measured to take beyond the plan's allowance for it."""
    margin_bytes = max(LEAST_VRAM_MARGIN_BYTES, int(VRAM_MARGIN_SHARE * gpu.total_bytes))
    return margin_bytes + max(gpu.context_bytes - DRIVER_BYTES, 0)


def _capped(free_bytes: int, cap_bytes: int | None) -> int:
    return max(free_bytes if cap_bytes is None else min(free_bytes, cap_bytes), 0)
