"""This machine as `Hardware`: speeds are measured once and remembered, free memory is read every time."""

import logging
import math
import time
from typing import Any

from probes import cgroups, cpu, ram
from probes.cache import cache_folder, read_cached, write_cached
from probes.cpu import usable_cores
from probes.disk import measure_disk_gbps
from probes.gpus import probe_gpus
from probes.hardware import Cpu, Hardware

__all__ = ["describe", "probe", "usable_cores"]

log = logging.getLogger("offload")

_METHOD = 1  # raised when a change to the measurements makes remembered figures wrong


def probe(refresh: bool = False) -> Hardware:
    """Describe this machine, and warn of any card that goes unused. `refresh` measures everything again."""
    hardware = describe(refresh)
    for reason in hardware.unused_gpus:
        log.warning("%s", reason)
    return hardware


def describe(refresh: bool) -> Hardware:
    """As `probe`, for a caller that shows `unused_gpus` itself."""
    processor = _probe_cpu(refresh)
    gpus, unused_gpus = probe_gpus(refresh, processor.ram_available_bytes)
    return Hardware(
        name=" + ".join([*(gpu.name for gpu in gpus), processor.name]),
        cpu=processor,
        gpus=tuple(gpus),
        disk_read_gbps=measure_disk_gbps(cache_folder()) if refresh else 0.0,
        unused_gpus=tuple(unused_gpus),
    )


def _probe_cpu(refresh: bool) -> Cpu:
    name, cores, sets = cpu.cpu_name(), usable_cores(), cpu.instruction_sets()
    modules = ram.read_modules()
    key = [_METHOD, name, cores, sets, modules.channels, modules.mts]
    speeds = None if refresh else read_cached("cpu", key)
    if speeds is None or time.time() > speeds.get("expires_at", math.inf):
        speeds = _measure_cpu(cores)
        write_cached("cpu", key, speeds)
    memory = ram.read_ram()
    return Cpu(
        name=name,
        cores=cores,
        instruction_sets=sets,
        read_gbps=tuple((threads, gbps) for threads, gbps in speeds["read_gbps"]),
        core_gflops=speeds["core_gflops"],
        ram_total_bytes=memory.total_bytes,
        ram_available_bytes=memory.available_bytes,
        physical_cores=cpu.physical_cores(),
        efficiency_cores=cpu.efficiency_cores(),
        quota_cpus=cgroups.cpu_quota() or 0.0,
        numa_nodes=cpu.numa_nodes(),
        ram_installed_bytes=memory.installed_bytes,
        ram_channels=modules.channels,
        ram_mts=modules.mts,
        ram_rated_mts=modules.rated_mts,
    )


def _measure_cpu(cores: int) -> dict[str, Any]:
    log.info("Measuring the CPU and RAM; the result is remembered.")
    from probes import cpu_speed

    meter = cpu_speed.ReadMeter()
    speeds: dict[str, Any] = {
        "read_gbps": meter.read_curve(cores),
        "core_gflops": round(cpu_speed.measure_core_gflops(), 1),
    }
    if meter.is_short or meter.was_disturbed:
        cause = "Little RAM was free" if meter.is_short else "Other programs were busy"
        log.info("%s, so these speeds may be off; they will be measured again after an hour.", cause)
        speeds["expires_at"] = time.time() + 3600
    return speeds
