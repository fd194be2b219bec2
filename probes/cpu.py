"""What the CPU is, and how much of it this process may use. Nothing here measures, so it is all quick."""

import functools
import os
import platform
import subprocess
import sys

import psutil

from probes import cgroups
from probes.kernel_files import matching, read_list, read_number, read_table, read_text

_CPUS = "/sys/devices/system/cpu"

# The flags of /proc/cpuinfo that each instruction set needs.
_LINUX_FLAGS = {
    "avx2": {"avx2", "fma", "f16c"},
    "avx_vnni": {"avx2", "avx_vnni"},
    "avx512_vnni": {"avx512f", "avx512bw", "avx512vl", "avx512_vnni"},
    "neon_dot": {"asimddp"},
}
_LLVM_TO_LINUX = {"avxvnni": "avx_vnni", "avx512vnni": "avx512_vnni", "dotprod": "asimddp"}
INSTRUCTION_SETS = tuple(_LINUX_FLAGS)


def usable_cores() -> int:
    """The least of affinity, container quota and physical cores. More threads than this stall each other."""
    quota = cgroups.cpu_quota()
    cores = _allowed_cores()
    return cores if quota is None else max(1, min(cores, int(quota)))


def physical_cores() -> int:
    return _count_cores(read_list(f"{_CPUS}/online")) or psutil.cpu_count(logical=False) or 1


def efficiency_cores() -> int:
    if sys.platform == "darwin":
        return int(_sysctl().get("hw.perflevel1.physicalcpu", 0))
    if intel := read_list("/sys/devices/cpu_atom/cpus"):
        return _count_cores(intel)
    # Arm and AMD rate each core against the fastest. Cores of one kind differ by a few percent.
    capacities = {cpu: read_number(f"{_CPUS}/cpu{cpu}/cpu_capacity") for cpu in read_list(f"{_CPUS}/online")}
    rated = {cpu: capacity for cpu, capacity in capacities.items() if capacity}
    return _count_cores(frozenset(cpu for cpu in rated if rated[cpu] < 0.75 * max(rated.values())))


def numa_nodes() -> int:
    return len(read_list("/sys/devices/system/node/has_cpu")) or 1


def last_level_cache_bytes() -> int:
    """All of the outermost caches together, or zero if the system does not say."""
    caches = {
        (read_number(cache / "level") or 0, read_text(cache / "shared_cpu_list")): read_text(cache / "size")
        for cache in matching(f"{_CPUS}/cpu[0-9]*/cache/index[2-9]")
    }
    outermost = max((level for level, _ in caches), default=0)
    sizes_kib = (size.removesuffix("K") for (level, _), size in caches.items() if level == outermost)
    return 1024 * sum(int(size) for size in sizes_kib if size)


def cpu_name() -> str:
    if sys.platform == "darwin":
        return _sysctl().get("machdep.cpu.brand_string", platform.machine())
    if sys.platform == "win32":
        import winreg

        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
    return read_table("/proc/cpuinfo", ":").get("model name") or platform.machine()


def instruction_sets() -> tuple[str, ...]:
    info = read_table("/proc/cpuinfo", ":")
    flags = set((info.get("flags") or info.get("Features") or "").split()) or _flags_from_llvm()
    return tuple(name for name, needed in _LINUX_FLAGS.items() if needed <= flags)


def _flags_from_llvm() -> set[str]:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return {"asimddp"}  # every Apple chip has it, and LLVM lists no features there
    from llvmlite import binding

    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:
        return set()
    return {_LLVM_TO_LINUX.get(name, name) for name, present in features.items() if present}


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return _count_cores(frozenset(os.sched_getaffinity(0)))
    process = psutil.Process()
    cores = physical_cores()
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores


def _count_cores(cpus: frozenset[int]) -> int:
    """Hyper-threads of one core count once."""
    return len({read_text(f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


@functools.cache
def _sysctl() -> dict[str, str]:
    command = ["/usr/sbin/sysctl", "machdep.cpu.brand_string", "hw.perflevel1.physicalcpu"]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    return {name: value for name, _, value in (line.partition(": ") for line in lines)}
