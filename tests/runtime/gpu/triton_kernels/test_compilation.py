"""Compiles for cards that are not here. OFFLOAD_FULL_MATRIX=1 adds every type and family on every target."""

import pytest

from offload.shapes import shape_spec
from placement.kv_types import KV_TYPES
from placement.weight_types import WEIGHT_TYPES
from runtime.operations import Activate, AddProduct, Attend, Embed, Gate, Norm, ProjectHeads, Recur, Route
from tests.support.specs import QWEN3_30B_A3B, make_spec
from tests.support.triton_compiler import (
    SHARED_BYTES,
    compile_launches,
    longest_loop,
    operations_of,
    registers_and_spill_bytes,
)
from tests.support.triton_matrix import full_matrix

TARGETS = list(SHARED_BYTES)
TILINGS = (1, 8, 512)  # a count of tokens for each
TUNED = (
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "MXFP4", "F16", "BF16", "F32",
)  # fmt: skip
FAMILIES = (
    "qwen3.5-27b", "qwen3.5-35b-a3b", "gpt-oss-20b", "gemma-3-27b", "gemma-4-e4b", "gemma-4-26b-a4b",
    "gemma-4-31b", "glm-4.7-flash", "deepseek-v3",
)  # fmt: skip
THREAD_WEIGHTS = 128  # in one pass of a quantized product's loop


def assert_compiles(spec, operations, token_counts, arch, kv_type="f16"):
    kernels = compile_launches(spec, operations, token_counts, arch, kv_type)
    assert kernels
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_BYTES[arch], kernel.name
        if isinstance(arch, int):
            registers, spill_bytes = registers_and_spill_bytes(kernel)
            assert registers * 32 * kernel.metadata.num_warps <= 1 << 16, kernel.name
            assert spill_bytes <= 256, kernel.name
    return kernels


def product_loop(name, tokens):
    spec = make_spec(1, heads=16, weight_type=name)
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


@pytest.mark.parametrize(("index", "name"), list(enumerate(TUNED)))
def test_each_tuned_type_on_some_target(index, name):
    spec, arch = make_spec(1, heads=16, weight_type=name), TARGETS[index % len(TARGETS)]
    tokens = TILINGS[(index + index // len(TARGETS)) % len(TILINGS)]
    assert_compiles(spec, operations_of(spec, AddProduct)[:1], [tokens], arch)


@pytest.mark.parametrize(
    ("shape", "kinds", "tokens", "kv_type", "arch"),
    [
        ("qwen3.5-27b", (Recur, Attend, Activate), 512, "f16", 86),
        ("qwen3.5-35b-a3b", (Recur, Norm), 1, "f16", 120),
        ("gpt-oss-20b", (Attend, Gate), 1, "fp8", 80),
        ("gemma-4-31b", (Attend,), 512, "f16", 89),
        ("gemma-3-27b", (Attend,), 1, "q4", "gfx1100"),
        ("glm-4.7-flash", (Attend,), 512, "q4", 86),
        ("deepseek-v3", (Attend, Route, ProjectHeads), 1, "q8", 90),
    ],
)
def test_each_mechanism_at_real_size_on_some_target(shape, kinds, tokens, kv_type, arch):
    spec = shape_spec(shape, None)
    for kernel in assert_compiles(spec, operations_of(spec, *kinds), [tokens], arch, kv_type):
        if kernel.name in ("attend", "recur") and kv_type == "f16":
            assert not any(opcode.startswith(("LDL", "STL")) for opcode in longest_loop(kernel))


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
    spec = make_spec(1, hidden=1024, weight_type=name)
    assert_compiles(spec, operations_of(spec, Embed, Gate), TILINGS, arch)
    assert_compiles(spec, operations_of(spec, AddProduct), [1], arch)  # of few columns


@full_matrix
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("size", [16, 64, 80, 100, 128, 256])
def test_every_kernel_on_every_target(size, arch):
    spec = make_spec(1, head_size=size, experts=8, weight_type="BF16")
    assert_compiles(spec, operations_of(spec), TILINGS, arch)


@full_matrix
@pytest.mark.parametrize("arch", [it for it in TARGETS if isinstance(it, int)])
@pytest.mark.parametrize("kv_type", KV_TYPES)
@pytest.mark.parametrize("shape", FAMILIES)
def test_every_family_on_every_card(shape, kv_type, arch):
    spec = shape_spec(shape, None)
    operations = operations_of(spec) if kv_type == "f16" else operations_of(spec, Attend)
    assert_compiles(spec, operations, TILINGS, arch, kv_type)
