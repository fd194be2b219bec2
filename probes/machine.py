"""This machine as `Hardware`: speeds are measured once and remembered, free memory is read every time."""

import logging
from typing import Any

from probes import cgroups, cpu, ram
from probes.cache import read_cached, write_cached
from probes.cpu import usable_cores
from probes.hardware import Cpu, Hardware

__all__ = ["probe", "usable_cores"]

log = logging.getLogger("offload")

_METHOD = 1  # raised when a change to the measurements makes remembered figures wrong


def probe(refresh: bool = False) -> Hardware:
    """Describe this machine. `refresh` measures again whatever is remembered."""
    processor = _probe_cpu(refresh)
    return Hardware(name=processor.name, cpu=processor)


def _probe_cpu(refresh: bool) -> Cpu:
    name, cores, sets = cpu.cpu_name(), usable_cores(), cpu.instruction_sets()
    modules = ram.read_modules()
    key = [_METHOD, name, cores, sets, modules.channels, modules.mts]
    speeds = None if refresh else read_cached("cpu", key)
    if speeds is None:
        speeds = _measure_cpu(cores, key)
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


def _measure_cpu(cores: int, key: object) -> dict[str, Any]:
    log.info("Measuring the CPU and RAM; the result is remembered.")
    from probes import cpu_speed

    meter = cpu_speed.ReadMeter()
    speeds = {
        "read_gbps": [(count, round(meter.read_gbps(count), 2)) for count in cpu_speed.thread_counts(cores)],
        "core_gflops": round(cpu_speed.measure_core_gflops(), 1),
    }
    write_cached("cpu", key, speeds)
    return speeds
