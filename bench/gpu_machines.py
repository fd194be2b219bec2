"""Where bench.gpu runs: this machine with models of real shapes, or the virtual GPU with toys."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from offload.shapes import shape_spec
from placement.gpu_scratch import DRIVER_BYTES
from placement.spec import ModelSpec, tensors_of
from probes import machine
from probes.hardware import Hardware
from probes.units import parse_bytes
from runtime.checkpoint import Checkpoint
from runtime.files import open_checkpoint
from runtime.gpu.triton_support import with_triton_faults
from runtime.loading import OpenAccelerator

MOST_MODEL_BYTES = 32 << 30  # more could not be written and loaded several times within one part


@dataclass(frozen=True)
class Machine:
    hardware: Hardware  # with one GPU at most
    checkpoint: Callable[[str, str, int | None], Checkpoint]  # of a shape, a quant and at most so many layers
    cap_bytes: Callable[[str, ModelSpec], int | None]
    used_vram_bytes: Callable[[], int]  # since the start, as the driver counts
    sweep_model: tuple[str, str]
    prompt_tokens: int
    new_tokens: int
    depth: int
    open_accelerator: OpenAccelerator | None = None  # None for a real GPU


def weight_bytes(spec: ModelSpec) -> int:
    return sum({t.name: t.packed_bytes for block in spec.parts.values() for t in tensors_of(block)}.values())


def this_machine(folder: Path) -> Machine:
    from bench.generated import write_model

    hardware = with_triton_faults(machine.probe())

    def checkpoint(shape: str, quant: str, layers: int | None) -> Checkpoint:
        """With fewer layers where the whole would not fit the disk or the RAM. Only one file is kept."""
        spec, path = shape_spec(shape, quant), folder / f"{shape}-{quant}-{layers}.gguf"
        if not path.exists():
            for earlier in folder.iterdir():
                earlier.unlink()
            room_bytes = 0.8 * min(shutil.disk_usage(folder).free, hardware.cpu.ram_available_bytes)
            count = layers or len(spec.layers)
            while count > 1 and weight_bytes(replace(spec, layers=spec.layers[:count])) > min(
                room_bytes, MOST_MODEL_BYTES
            ):
                count -= 1
            write_model(shape, quant, folder / "unfinished", count)
            (folder / "unfinished").rename(path)
        return open_checkpoint(path)

    return Machine(
        replace(hardware, gpus=hardware.gpus[:1]),
        checkpoint,
        lambda cap, _spec: None if cap == "uncapped" else parse_bytes(cap),
        lambda: hardware.gpus[0].free_bytes - machine.probe().gpus[0].free_bytes,
        ("llama-3.1-8b", "Q4_K_M"),
        prompt_tokens=4096,
        new_tokens=32,
        depth=16384,
    )


def toy_machine() -> Machine:
    import torch

    from tests.support.specs import make_gpu, make_hardware, make_spec
    from tests.support.split_models import RandomModel
    from tests.support.virtual_gpu import VirtualGpus

    torch.set_num_threads(1)  # its threads would spin against the CPU device's
    models = {
        "dense": RandomModel(make_spec(4, width=2048, weight_type="Q8_0")),
        "experts": RandomModel(make_spec(8, width=64, experts=16, weight_type="F32")),
    }
    gpus = VirtualGpus(watched=False)
    return Machine(
        make_hardware(make_gpu(latency_us=0.1), cores=2, read_gbps=2.0, core_gflops=0.02),
        lambda shape, _quant, _layers: models[shape].checkpoint,
        lambda _cap, spec: DRIVER_BYTES + (6 << 20) + weight_bytes(spec) // 2,
        lambda: DRIVER_BYTES + gpus.opened[-1].memory.used_bytes,
        ("dense", "Q8_0"),
        prompt_tokens=64,
        new_tokens=4,
        depth=64,
        open_accelerator=gpus,
    )
