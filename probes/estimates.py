"""Turns data-sheet figures into what a probe would measure, for profiles that leave measurements out."""

# The share of the theoretical rate that a plain read or copy reaches.
RAM_EFFICIENCY = 0.8
VRAM_EFFICIENCY = 0.9
PCIE_EFFICIENCY = 0.82

THREAD_READ_GBPS = 12.0
CORE_GFLOPS = 80.0  # two 256-bit multiply-adds a cycle at 3.5 GHz, 70% used
HALF_FLOPS_PER_BYTE = 100.0  # float16 throughput over VRAM bandwidth, where only the second is given
LATENCY_US = 12.0
PCIE_LINK = (4, 16)

# Taken by the system and a desktop before any model loads.
RAM_IN_USE_BYTES = 3 * 2**30
VRAM_IN_USE_BYTES = 2**29


def read_curve(best_gbps: float, cores: int) -> tuple[tuple[int, float], ...]:
    """Bandwidth grows with each thread until the RAM is the limit."""
    thread_gbps = max(THREAD_READ_GBPS, best_gbps / cores)
    return tuple((count, round(min(best_gbps, count * thread_gbps), 2)) for count in range(1, cores + 1))


def left_free_bytes(total_bytes: int, in_use_bytes: int) -> int:
    return total_bytes - min(in_use_bytes, total_bytes // 4)
