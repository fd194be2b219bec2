"""Decides when a model is far slower than predicted, and names the likely cause."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from placement.plan import CPU, Plan
from probes.pressure import Pressure

# A shared machine halves its speed now and then, and one stall or Ctrl-Z spoils only one stretch.
ALARMING_SHARE = 1 / 3
STRETCH_SECONDS = 2.0
SLOW_STRETCHES = 3

SWAPPING_MBPS = 1.0
BUSY_CORES = 0.5
THROTTLED_CLOCK_SHARE = 0.5


class Stretch(NamedTuple):
    """Some seconds of waiting for the model, and by device where they went and where they should have."""

    seconds: float
    measured: Mapping[str, float]
    predicted: Mapping[str, float]

    @property
    def share(self) -> float:
        """Of the predicted speed."""
        return sum(self.predicted.values()) / self.seconds


class Slowness:
    def __init__(self) -> None:
        self._slow: list[Stretch] = []

    @property
    def suspected(self) -> bool:
        return bool(self._slow)

    def add(self, stretch: Stretch) -> Stretch | None:
        """The slow stretches as one, at the moment when there are enough of them in a row."""
        self._slow = [*self._slow[-SLOW_STRETCHES:], stretch] if stretch.share < ALARMING_SHARE else []
        if len(self._slow) != SLOW_STRETCHES:
            return None
        measured, predicted = Counter[str](), Counter[str]()
        for each in self._slow:
            measured.update(each.measured)
            predicted.update(each.predicted)
        return Stretch(sum(each.seconds for each in self._slow), measured, predicted)


def describe_slowness(plan: Plan, slow: Stretch, pressure: Pressure, hit_rate: float | None) -> str:
    cause = _likely_cause(plan, slow, pressure, hit_rate)
    return f"the model runs at {slow.share:.0%} of its predicted speed. Likely cause: {cause}"


def _likely_cause(plan: Plan, slow: Stretch, pressure: Pressure, hit_rate: float | None) -> str:
    lost = {name: seconds - slow.predicted.get(name, 0) for name, seconds in slow.measured.items()}
    worst = max(lost, key=lambda name: lost[name], default=CPU)
    if worst != CPU and lost[worst] > (slow.seconds - sum(slow.predicted.values())) / 2:
        power = " The machine is on battery, which also slows it." * pressure.on_battery
        return (
            f"{worst} lost most of the time, so its VRAM has spilled into RAM or another program uses it; "
            f"close that program, or raise --reserve.{power}"
        )
    if pressure.swapped_in_mbps >= SWAPPING_MBPS:
        return (
            f"swapping, at {pressure.swapped_in_mbps:.0f} MB/s from disk; close other programs, "
            "or use a shorter context or a smaller model."
        )
    cpu, threads = plan.hardware and plan.hardware.cpu, plan.limits.threads
    if cpu and threads > cpu.cores:
        return f"{threads} threads share {cpu.cores} usable cores; leave out --threads."
    idle_cores = max(cpu.physical_cores - threads, 0) if cpu else 0
    if pressure.others_cores >= idle_cores + BUSY_CORES:
        return f"other programs keep {pressure.others_cores:.1f} cores busy; close them, or lower --threads."
    if pressure.on_battery:
        return "the CPU is throttled on battery; plug the machine in."
    if pressure.clock_share is not None and pressure.clock_share < THROTTLED_CLOCK_SHARE:
        return (
            f"the CPU is throttled to {pressure.clock_share:.0%} of its clock; check cooling and power mode."
        )
    assumed = plan.predicted.expert_hit_rate if plan.predicted else 0
    if hit_rate is not None and hit_rate < assumed / 2:
        return f"the expert cache hits {hit_rate:.0%} of the time, and the plan assumed {assumed:.0%}."
    return (
        "the CPU is throttled, or something else is using the RAM's bandwidth; "
        "offload bench measures the machine again."
    )
