"""A machine as the planner sees it. Bandwidths are in 10^9 bytes a second."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    name: str
    cores: int  # usable: the least of affinity, container quota and physical cores
    instruction_sets: tuple[str, ...]  # of "avx2", "avx_vnni", "avx512_vnni", "neon_dot"
    read_gbps: tuple[tuple[int, float], ...]  # (threads, RAM read bandwidth), ascending in threads
    core_gflops: float  # float32 matrix throughput of one core
    ram_total_bytes: int
    ram_available_bytes: int


@dataclass(frozen=True)
class Gpu:
    device: str  # torch's name for it, such as "cuda:0"
    name: str
    total_bytes: int
    free_bytes: int
    read_gbps: float
    half_gflops: float  # float16 matrix throughput
    upload_gbps: float  # from pinned RAM
    download_gbps: float
    latency_us: float  # one small transfer, waited for


@dataclass(frozen=True)
class Hardware:
    name: str
    cpu: Cpu
    gpus: tuple[Gpu, ...] = ()
    estimated: bool = False  # figures come from data sheets, not from a probe
