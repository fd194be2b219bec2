"""The measured rates of the CPU's kernels, remembered for each machine. Reading them needs no numba."""

from collections import Counter
from dataclasses import replace

from placement.rates import ATTENTION, Rates, Roofline
from placement.spec import ModelSpec, tensors_of
from probes.cache import read_cached, write_cached
from probes.hardware import Cpu
from runtime.fingerprint import kernel_fingerprint

MINOR_SHARE = 0.01  # a type with fewer of the model's weights, such as a router's, is left to the estimate


def remembered_rates(spec: ModelSpec, cpu: Cpu, threads: int) -> Rates | None:
    """Whatever is known of the kernels that `spec` uses."""
    if not (entry := read_cached("rates", machine_key(cpu, threads))):
        return None
    known = entry["kernels"]
    kernels = {name: Roofline(*known[key]) for name, key in _entry_keys(spec).items() if key in known}
    return Rates(kernels, entry["value_ns"], entry["operation_us"])


def covers(rates: Rates | None, spec: ModelSpec) -> bool:
    return rates is not None and rates.kernels.keys() >= _entry_keys(spec).keys()


def measure_rates(spec: ModelSpec, threads: int, spare_bytes: int) -> Rates:
    """Takes about a second once the kernels are compiled, and less than half of `spare_bytes`."""
    from runtime.rate_trials import run_trials

    return run_trials(main_types(spec), spec.layers[0].attention, threads, spare_bytes)


def remember_rates(rates: Rates, spec: ModelSpec, cpu: Cpu, threads: int) -> None:
    key, names = machine_key(cpu, threads), _entry_keys(spec)
    earlier = read_cached("rates", key) or {"kernels": {}}
    kernels = earlier["kernels"] | {names[name]: roofline for name, roofline in rates.kernels.items()}
    write_cached("rates", key, vars(replace(rates, kernels=kernels)))


def machine_key(cpu: Cpu, threads: int) -> list[object]:
    """Everything that would change how fast the kernels run."""
    return [
        kernel_fingerprint(),
        cpu.name,
        cpu.cores,
        cpu.instruction_sets,
        cpu.ram_channels,
        cpu.ram_mts,
        threads,
    ]


def main_types(spec: ModelSpec) -> list[str]:
    """The types that products read, commonest first."""
    weights: Counter[str] = Counter()
    for part, block in spec.parts.items():
        for tensor in tensors_of(block):
            if part.kind != "embedding" and not tensor.is_vector:
                weights[tensor.type] += tensor.elements
    return [name for name, count in weights.most_common() if count >= MINOR_SHARE * weights.total()]


def _entry_keys(spec: ModelSpec) -> dict[str, str]:
    """Attention's rate depends on the size of a head and on how many share a KV head."""
    attention = spec.layers[0].attention
    shape = f"{ATTENTION} {attention.heads}/{attention.kv_heads}x{attention.head_size}"
    return {name: name for name in main_types(spec)} | {ATTENTION: shape}
