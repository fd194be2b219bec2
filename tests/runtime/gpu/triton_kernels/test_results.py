"""Each comparison runs under Triton's interpreter, in a process of its own, and on a card if there is one."""

import pytest
import torch

from placement.step_layout import Rows
from placement.weight_types import WEIGHT_TYPES
from tests.support import triton_cases as cases
from tests.support import triton_mixer_cases as mixers
from tests.support import triton_model_cases as models
from tests.support.triton_interpreter import interpreted
from tests.support.triton_matrix import full_matrix

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(
    scope="module", params=["interpreter", pytest.param("card", marks=[pytest.mark.gpu, needs_card])]
)
def check(request):
    if request.param == "card":
        return lambda case, *arguments, **options: case("cuda", *arguments, **options)
    return lambda case, *arguments, **options: interpreted(case, "cpu", *arguments, **options)


def odd_columns(name):
    """No multiple of a loop's step, where the type allows that."""
    return {1: 301, 32: 160, 64: 192, 256: 512}[WEIGHT_TYPES[name].block]


@pytest.mark.parametrize("tokens", [1, 5, pytest.param(40, marks=full_matrix)])
@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_product_of_every_type(check, name, tokens):
    check(cases.add_product, name, 37, odd_columns(name), tokens)


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_embedding_of_every_type(check, name):
    check(cases.embed, name, 1280 if name in ("Q4_K", "F16") else odd_columns(name))


@pytest.mark.parametrize(
    ("name", "rows", "columns", "tokens", "padded"),
    [
        ("Q4_K", 20, 2304, 1, 2),  # three shares of the columns
        ("Q4_K", 130, 256, 70, 128),
        ("Q8_0", 5, 4384, 3, 16),  # more steps than shares
        ("Q8_0", 5, 33 * 1024 + 32, 1, 1),
        ("F16", 3, 2051, 2, 2),
        ("BF16", 161, 7, 17, 32),
        ("F32", 37, 70, 40, 40),
    ],
)
def test_product_shapes_and_padding(check, name, rows, columns, tokens, padded):
    check(cases.add_product, name, rows, columns, tokens, padded)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("name", ["Q4_0", "F16"])
def test_activations_beyond_float16(check, name, tokens):
    check(cases.add_product, name, 16, 128, tokens, size=1e9)


def test_the_order_of_columns_for_hopper(check):
    check(cases.hopper_order)


@pytest.mark.parametrize("name", ["F16", "BF16"])
def test_sixteen_bit_weights_are_not_rounded(check, name):
    check(cases.exact_weights, name, 20)


@pytest.mark.parametrize(
    ("names", "columns", "tokens"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), 256, 1),
        (("Q8_0",) * 3, 1056, 2),
        (("Q8_0",) * 3, 160, 7),
        (("F16",) * 4, 100, 40),
    ],
)
def test_several_targets(check, names, columns, tokens):
    check(cases.project, names, columns, tokens)


@pytest.mark.parametrize(("name", "tokens", "padded"), [("Q8_0", 1, 1), ("F16", 3, 4), ("Q5_0", 37, 64)])
def test_each_head_has_its_own_matrix(check, name, tokens, padded):
    check(cases.project_heads, name, tokens, padded)


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize(
    ("gate", "up", "columns", "activation"),
    [
        ("Q4_K", "Q5_K", 256, "gelu_tanh"),
        ("Q4_0", "F16", 128, "clamped_swiglu"),
        ("BF16", "BF16", 1030, "silu"),
    ],
)
def test_gate(check, gate, up, columns, activation, tokens):
    check(cases.gate, gate, up, columns, activation, tokens)


@pytest.mark.parametrize(
    ("name", "tokens", "held", "padded", "biased"),
    [
        ("Q4_0", 1, 8, 2, True),
        ("F16", 2, 3, 2, False),
        ("Q4_K", 2, 3, 4, False),
        ("MXFP4", 20, 4, 32, True),
        ("BF16", 70, 5, 70, True),
    ],
)
def test_experts(check, name, tokens, held, padded, biased):
    check(cases.experts, name, tokens, held, padded, biased)


def test_offsets_past_two_gibibytes(check):
    check(cases.far_offsets, 2)


@pytest.mark.parametrize(("rows", "width"), [(Rows.OUTPUTS, 1100), (Rows.LOGITS, 7)])
def test_gather_and_norm(check, rows, width):
    check(cases.gather_and_norm, rows, width)


@pytest.mark.parametrize(("heads", "size"), [(7, 50), (2, 1100)])
def test_a_norm_of_each_head_adds_to_its_output(check, heads, size):
    check(cases.norm_of_heads, heads, size)


@pytest.mark.parametrize(("times", "factor", "broadcast"), [(False, True, False), (True, False, True)])
@pytest.mark.parametrize("name", cases.FUNCTIONS)
def test_functions_from_tiny_to_huge_values(check, name, times, factor, broadcast):
    check(cases.activate, name, times, factor, broadcast)


@pytest.mark.parametrize(
    ("experts", "used", "normalized", "options"),
    [
        (60, 6, True, {"scaled": True}),
        (128, 8, False, {}),
        (2, 2, True, {}),
        (20, 4, False, {"sigmoid": True}),
        (30, 5, True, {"sigmoid": True, "biased": True, "groups": 6, "groups_used": 2}),
        (32, 6, True, {"sigmoid": True, "groups": 8, "groups_used": 3}),
    ],
)
def test_routing(check, experts, used, normalized, options):
    check(cases.route, experts, used, normalized, **options)


ONE_KV_HEAD = {"heads": 2, "kv_heads": 1}
ATTENTION = {
    "grouped": ([(33, 2, 0), (1, 1, 1)], {"size": 16, "interleaved": True}),
    "normed": ([(70, 0, 3), (30, 5, 0), (1, 1, 0)], {"heads": 3, "kv_heads": 1, "size": 80, "normed": True}),
    "odd size": ([(5, 1, 0)], {"heads": 1, "kv_heads": 1, "size": 100, "pairs": 50, "interleaved": True}),
    "large group": ([(5, 0, 0), (1, 1, 0)], {"heads": 20, "kv_heads": 1, "size": 8, "pairs": 4}),
    "queries beyond float16": ([(9, 0, 0)], ONE_KV_HEAD | {"query_size": 1e6, "latent": 32}),
    "short window": ([(38, 2, 0), (3, 9, 1), (1, 0, 0)], ONE_KV_HEAD | {"window": 7, "sinks": True}),
    "window in shares": ([(125, 0, 0), (45, 0, 0), (1, 1, 0)], ONE_KV_HEAD | {"window": 130, "sinks": True}),
    "shared": ([(5, 2, 0)], {"shared": True, "normed": True}),
    "256": ([(35, 0, 1), (1, 0, 1)], ONE_KV_HEAD | {"size": 256}),
    "512": ([(35, 0, 1), (1, 0, 1)], ONE_KV_HEAD | {"size": 512, "window": 20, "kv_type": "q8"}),
    "latent": ([(35, 2, 0), (1, 1, 0)], {"heads": 5, "kv_heads": 1, "size": 16, "latent": 72}),
    "latent q4": ([(18, 0, 0), (1, 1, 0)], {"kv_heads": 1, "size": 64, "latent": 512, "kv_type": "q4"}),
    "fp8": ([(33, 1, 0), (1, 1, 0)], ONE_KV_HEAD | {"kv_type": "fp8", "size": 24}),
    "q8": ([(5, 1, 0), (1, 1, 0)], {"kv_type": "q8", "size": 80}),
    "q4": ([(5, 1, 0), (1, 1, 0)], {"kv_type": "q4", "size": 80}),
} | {
    f"edges of {name}": ([(4, 0, 0)], {"kv_type": name, "size": 64, "spread": True, "window": 1})
    for name in ("fp8", "q8", "q4")
}


@pytest.mark.parametrize(("steps", "options"), ATTENTION.values(), ids=ATTENTION)
def test_attention(check, steps, options):
    check(mixers.attend, steps, **options)


# In each, a token overwrites the slot that its sequence started from, and later ones save too.
BY_TOKEN = [
    [(1, -1, {0: 0}), (5, -1, {1: 1, 4: 2})],
    [(4, 0, {0: 0, 1: 3, 3: 4}), (1, 2, {}), (2, 1, {1: 1})],
]
IN_CHUNKS = [
    [(2, -1, {1: 0}), (17, -1, {16: 1})],
    [(1, 1, {0: 1}), (70, 0, {0: 0, 31: 2, 32: 3, 40: 4, 69: 5})],
    [(1, 3, {}), (2, 4, {1: 4})],
]
ODD_RULE = {"heads": 4, "key_heads": 2, "key_size": 24, "value_size": 40}


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (BY_TOKEN, ODD_RULE),
        (BY_TOKEN[:1], {"heads": 4, "key_heads": 2, "tiled": True, "taps": 2}),
        (IN_CHUNKS, ODD_RULE | {"tiled": True}),
        ([[(96, -1, {95: 0})]], {"key_size": 128, "alike": True}),
    ],
)
def test_delta_rule(check, steps, options):
    check(mixers.recur, steps, **options)


def test_whole_model(check):
    check(models.conversation)
