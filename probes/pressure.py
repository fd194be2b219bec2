"""What else the machine was doing during a stretch of time."""

import time
from typing import NamedTuple

import psutil


class Counters(NamedTuple):
    """Totals since some moment; only their differences mean anything."""

    seconds: float
    swapped_in_bytes: int
    others_cpu_seconds: float  # of other programs, and of other machines on the same host


class Pressure(NamedTuple):
    swapped_in_mbps: float = 0.0
    others_cores: float = 0.0
    clock_share: float | None = None  # of the CPU's top frequency, where the system tells it
    on_battery: bool = False


def read_counters() -> Counters:
    times = psutil.cpu_times()._asdict()
    busy_seconds = sum(times.get(name, 0) for name in ("user", "nice", "system", "steal"))
    return Counters(time.monotonic(), psutil.swap_memory().sin, busy_seconds - time.process_time())


def pressure_since(start: Counters) -> Pressure:
    seconds, swapped_in_bytes, others_seconds = (
        now - then for now, then in zip(read_counters(), start, strict=True)
    )
    # psutil has these two only on some systems. Idle cores slow down, so the fastest core is the one to ask.
    clocks = psutil.cpu_freq(percpu=True) if hasattr(psutil, "cpu_freq") else []
    battery = psutil.sensors_battery() if hasattr(psutil, "sensors_battery") else None
    return Pressure(
        swapped_in_bytes / seconds / 1e6,
        others_seconds / seconds,
        max((clock.current / clock.max for clock in clocks if clock.max), default=None),
        battery is not None and battery.power_plugged is False,
    )
