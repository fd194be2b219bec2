"""What `offload bench` found on this machine: measured speed over predicted, kept to correct later plans."""

from statistics import median
from typing import NamedTuple

from placement.plan import Plan
from probes.cache import read_cached, write_cached
from probes.hardware import Hardware
from runtime.rates import machine_key

REMEMBERED_RUNS = 5


class Correction(NamedTuple):
    prefill: float
    decode: float


def remembered_correction(plan: Plan, hardware: Hardware) -> Correction | None:
    runs = read_cached("correction", _key(plan, hardware))
    return Correction(*map(median, zip(*runs, strict=True))) if runs else None


def remember_correction(plan: Plan, hardware: Hardware, correction: Correction) -> None:
    runs = [*(read_cached("correction", _key(plan, hardware)) or ()), correction]
    write_cached("correction", _key(plan, hardware), runs[-REMEMBERED_RUNS:])


def _key(plan: Plan, hardware: Hardware) -> list[object]:
    """An error found with one use of the devices says little about another, so each keeps its own."""
    holders = sorted({device for part, device in plan.placement.items() if part.kind != "embedding"})
    helpers = [plan.limits.stream_device, plan.limits.expert_cache_device]
    cards = [gpu.name for gpu in hardware.gpus]
    return [*machine_key(hardware.cpu, plan.limits.threads), cards, holders, helpers]
