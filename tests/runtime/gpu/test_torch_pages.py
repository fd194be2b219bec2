import numpy as np
import pytest
import torch

from placement.kv_types import KV_TYPES
from placement.plan import PAGE_TOKENS
from runtime.gpu.torch_pages import keys_and_values
from tests.support.attention_cases import AttentionCase


@pytest.mark.parametrize("kv_type", KV_TYPES)
def test_pages_are_the_cpus_byte_for_byte(kv_type):
    """With no rotation, so that both devices store the same floats."""
    case, caches = AttentionCase(size=80, pairs=0, kv_type=kv_type, tokens=2 * PAGE_TOKENS), []
    case.values *= 2.0 ** np.random.default_rng(0).integers(-14, 11, (*case.values.shape[:2], 1))
    case.values[:, 0, :8] = [2**-10, 3 * 2**-10, 17, 19, -464, 6e4, 0, 2**-6]  # ties and edges of fp8
    case.values[3] = 0
    case.run([PAGE_TOKENS, 1], before_step=lambda cache, _position: caches.append(cache.copy()))
    expected, page = caches[1], case.pages[0]

    cache, slots = torch.full(expected.shape, 255, dtype=torch.uint8), torch.arange(PAGE_TOKENS)
    for half, rows in zip(keys_and_values(cache, case.block, kv_type), (case.keys, case.values), strict=True):
        half.write(torch.from_numpy(rows[:PAGE_TOKENS]), torch.full_like(slots, page), slots)
    np.testing.assert_array_equal(cache.numpy(), expected)
