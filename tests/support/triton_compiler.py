"""Compiles what TritonKernels would launch, for a card that is not here, and reads the machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from placement.memory import allocate
from placement.plan import CPU, Limits
from runtime.decoder import stages
from runtime.gpu.operands import signature
from runtime.gpu.triton_kernels import TritonKernels

# The most that one block may have: "Technical Specifications per Compute Capability", CUDA Programming Guide.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10, "gfx1100": 64 << 10}
LIMITS = Limits(context=4096, chunk=512)


def operations_of(spec, *kinds):
    """One of each that differ in more than their layer."""
    wanted = (op for stage in stages(spec) for op in stage.operations if not kinds or isinstance(op, kinds))
    return list({signature(op): op for op in wanted}.values())


def compile_launches(spec, operations, token_counts, arch, kv_type="f16"):
    """The distinct kernels that these operations need. Nothing runs."""
    limits = replace(LIMITS, kv_type=kv_type)
    plan = allocate(spec, limits, dict.fromkeys(spec.parts, "cuda:0"), {CPU: 0, "cuda:0": 0})
    buffers = plan.devices[1].buffers
    tensors = {b.name: torch.empty(b.shape, dtype=getattr(torch, b.dtype), device="meta") for b in buffers}
    target = GPUTarget("cuda" if isinstance(arch, int) else "hip", arch, 32)
    card = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: arch,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", card),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        kernels = TritonKernels(plan)
        for tokens in token_counts:
            for operation in operations:
                kernels.launch(operation, tensors, None, tokens)
    return list(compiled.values())


def _dump(kernel, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def registers_and_spill_bytes(kernel):
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", _dump(kernel, "-res-usage")).groups()))


def longest_loop(kernel):
    """How often each opcode occurs in the longest loop of the SASS that holds no other."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(\S+)([^;]*);", _dump(kernel, "-sass"))
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    jumps = [(int(operands.split()[-1], 16), at) for at, opcode, operands in code if opcode.startswith("BRA")]
    loops = [(start, end) for start, end in jumps if start < end]
    inner = [(start, end) for start, end in loops if not any(start <= a and b < end for a, b in loops)]
    start, end = max(inner, key=lambda loop: loop[1] - loop[0])
    return Counter(opcode for at, opcode, _ in code if start <= at <= end)
