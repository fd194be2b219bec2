"""Compiles for cards that are not here. OFFLOAD_FULL_MATRIX=1 adds every type on every target."""

import os
from dataclasses import replace

import pytest

from placement.spec import Tensor
from placement.weight_types import WEIGHT_TYPES
from runtime.operations import AddProduct, Attend, Embed, Gate
from tests.support.specs import QWEN3_30B_A3B, make_spec
from tests.support.triton_compiler import (
    SHARED_BYTES,
    compile_launches,
    longest_loop,
    operations_of,
    registers_and_spill_bytes,
)

TARGETS = list(SHARED_BYTES)
TILINGS = (1, 8, 512)  # a count of tokens for each
THREAD_WEIGHTS = 128  # in one pass of a quantized product's loop

full_matrix = pytest.mark.skipif(not os.environ.get("OFFLOAD_FULL_MATRIX"), reason="takes about 15 minutes")


def assert_compiles(spec, operations, token_counts, arch):
    kernels = compile_launches(spec, operations, token_counts, arch)
    assert kernels
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_BYTES[arch], kernel.name
        if isinstance(arch, int):
            registers, spill_bytes = registers_and_spill_bytes(kernel)
            assert registers * 32 * kernel.metadata.num_warps <= 1 << 16, kernel.name
            assert spill_bytes <= 256, kernel.name
    return kernels


def product_loop(name, tokens):
    spec = make_spec(1, weight_type=name)
    product = compile_launches(spec, operations_of(spec, AddProduct)[:1], [tokens], 86)[0]
    return longest_loop(product)


@pytest.mark.parametrize(("name", "factor_loads", "most_per_weight"), [("Q4_K", 2, 4.2), ("Q6_K", 1, 4.6)])
def test_decode_has_wide_loads_and_few_instructions(name, factor_loads, most_per_weight):
    loop = product_loop(name, 1)
    loads = {opcode: count for opcode, count in loop.items() if opcode.startswith("LDG")}
    assert loads.pop("LDG.E.64") == factor_loads  # four rows of float16
    assert set(loads) == {"LDG.E.128"}
    assert not any(opcode.startswith(("LDS", "STS", "LDL", "BAR", "SHFL", "I2F")) for opcode in loop)
    assert loop.total() / THREAD_WEIGHTS < most_per_weight


@pytest.mark.parametrize(("tokens", "dots"), [(8, 32), (512, 64)])
def test_unpacked_weights_reach_the_tensor_cores_in_registers(tokens, dots):
    loop = product_loop("Q4_K", tokens)
    assert loop["HMMA.16816.F32.BF16"] == dots
    assert loop["PRMT"] < 1.2 * THREAD_WEIGHTS
    assert not any(opcode.startswith(("STS", "STL", "SHFL")) for opcode in loop)


@pytest.mark.parametrize(("index", "name"), list(enumerate(WEIGHT_TYPES)))
def test_each_type_on_some_target(index, name):
    spec, arch = make_spec(1, weight_type=name), TARGETS[index % len(TARGETS)]
    tokens = TILINGS[(index + index // len(TARGETS)) % len(TILINGS)]
    assert_compiles(spec, operations_of(spec, AddProduct)[:1], [tokens], arch)


@pytest.mark.parametrize(("arch", "size"), list(zip(TARGETS, (16, 256, 80, 64, 100, 128), strict=True)))
def test_attention_on_each_target(arch, size):
    spec = make_spec(1, heads=6, head_size=size, weight_type="F16")
    attend, norm = operations_of(spec, Attend)[0], Tensor("0.norm", "F32", (size,))
    normed = replace(attend, attention=replace(attend.attention, query_norm=norm, key_norm=norm))
    assert_compiles(spec, [normed], (1, 512), arch)


def test_a_whole_model_needs_few_variants():
    spec = QWEN3_30B_A3B
    kernels = assert_compiles(spec, operations_of(spec), [1 << power for power in range(10)], 86)
    assert {kernel.name for kernel in kernels} == {
        "embed", "gather", "norm", "route", "product", "combine", "group_by_expert",
        "rotate_and_append", "attend", "merge_shares",
    }  # fmt: skip
    assert len(kernels) <= 26


@full_matrix
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_every_type_on_every_target(name, arch):
    spec = make_spec(1, weight_type=name)
    assert_compiles(spec, operations_of(spec, Embed, Gate), TILINGS, arch)


@full_matrix
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("size", [16, 64, 80, 100, 128, 256])
def test_every_kernel_on_every_target(size, arch):
    spec = make_spec(1, head_size=size, experts=8, weight_type="BF16")
    assert_compiles(spec, operations_of(spec), TILINGS, arch)
