"""Each comparison runs under Triton's interpreter, in a process of its own, and on a card if there is one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from placement.step_layout import Rows
from placement.weight_types import WEIGHT_TYPES
from tests.support import triton_cases as cases
from tests.support.triton_interpreter import start_interpreter

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(
    scope="module", params=["interpreter", pytest.param("card", marks=[pytest.mark.gpu, needs_card])]
)
def check(request):
    if request.param == "card":
        yield lambda case, *arguments, **options: case("cuda", *arguments, **options)
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter) as process:
        yield lambda case, *arguments, **options: process.submit(case, "cpu", *arguments, **options).result()


def odd_columns(name):
    """No multiple of a loop's step, where the type allows that."""
    return {1: 301, 32: 160, 64: 192, 256: 512}[WEIGHT_TYPES[name].block]


@pytest.mark.parametrize("tokens", [1, 5, 40])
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


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize(
    ("gate", "up", "columns"), [("Q4_K", "Q5_K", 256), ("Q4_0", "F16", 128), ("BF16", "BF16", 1030)]
)
def test_gate(check, gate, up, columns, tokens):
    check(cases.gate, gate, up, columns, tokens)


@pytest.mark.parametrize(
    ("name", "tokens", "held", "padded"),
    [("Q4_0", 1, 8, 2), ("F16", 2, 3, 2), ("Q4_K", 3, 4, 4), ("MXFP4", 30, 8, 32), ("BF16", 120, 5, 128)],
)
def test_experts(check, name, tokens, held, padded):
    check(cases.experts, name, tokens, held, padded)


def test_offsets_past_two_gibibytes(check):
    check(cases.far_offsets, 2)


@pytest.mark.parametrize(("rows", "width"), [(Rows.OUTPUTS, 1100), (Rows.LOGITS, 7)])
def test_gather_and_norm(check, rows, width):
    check(cases.gather_and_norm, rows, width)


@pytest.mark.parametrize(("experts", "used", "normalized"), [(60, 6, True), (128, 8, False), (2, 2, True)])
def test_routing(check, experts, used, normalized):
    check(cases.route, experts, used, normalized)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "interleaved", "normed", "steps"),
    [
        (4, 2, 16, 8, True, False, [(33, 2, 0), (1, 1, 1)]),
        (3, 1, 80, 10, False, True, [(100, 0, 3), (40, 5, 0), (1, 1, 0)]),
        (1, 1, 100, 50, True, True, [(70, 1, 0), (1, 0, 0)]),
        (20, 1, 8, 4, False, False, [(32, 0, 0), (1, 1, 0)]),
    ],
)
def test_attention(check, heads, kv_heads, size, pairs, interleaved, normed, steps):
    check(cases.attend, heads, kv_heads, size, pairs, interleaved, normed, steps)


def test_queries_beyond_float16(check):
    check(cases.attend, 2, 1, 32, 8, False, False, [(32, 0, 0)], query_size=1e6)


@pytest.mark.parametrize(("name", "where"), [("Q8_0", "0000"), ("mixture", "000000")])
def test_whole_model(check, name, where):
    check(cases.whole_model, name, where)


def test_whole_model_with_streaming_and_the_expert_cache(check):
    check(cases.whole_model, "mixture", "c0cc", cache_slots=4, stream_from=20, stream_device="cuda:0")
