import re

import gguf
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from placement.gpu_scratch import PEAK_BYTES_PER_WEIGHT
from placement.rates import plain_product_cost
from placement.weight_types import TILE_ROWS, WEIGHT_TYPES
from runtime.gpu.dequantize import Dequantizer
from runtime.packing import pack
from tests.support.virtual_gpu import VirtualDriver


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_every_type_equals_gguf_within_its_stated_memory(name):
    kind, rows, columns = WEIGHT_TYPES[name], 70, 512
    file_rows = np.random.default_rng(0).integers(0, 256, (rows, kind.file_row_bytes(columns)), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(file_rows, gguf.GGMLQuantizationType[name])
    packed, driver, results = torch.from_numpy(pack(file_rows, kind, columns)), VirtualDriver(1 << 30), []
    driver.memory.adopt(packed)
    driver.run(lambda: results.append(Dequantizer(kind, packed.device)(packed.view(3, -1))))
    driver.synchronize(0)

    finite = np.isfinite(expected)  # random bytes hold some NaN and infinite factors
    assert finite.mean() > 0.9
    np.testing.assert_allclose(results[0].numpy()[:rows][finite], expected[finite], rtol=1e-6)
    assert driver.memory.peak_bytes - packed.nbytes <= PEAK_BYTES_PER_WEIGHT * 3 * TILE_ROWS * columns


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_the_planner_knows_a_plain_products_traffic_and_launches(name):
    kind, traffic = WEIGHT_TYPES[name], []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if not operator.is_view and not re.search("empty|view", operator.__name__):
                traffic.append(sum(it.nbytes for it in (*args, result) if isinstance(it, torch.Tensor)))
            return result

    tiles, x, out = (
        torch.zeros(2, kind.tile_bytes(1024), dtype=torch.uint8),
        torch.ones(1, 1024),
        torch.ones(1, 64),
    )
    dequantize = Dequantizer(kind, tiles.device)
    with Counting():
        out.add_(x @ dequantize(tiles).T)
    bytes_per_weight, launches = plain_product_cost(kind)
    assert sum(traffic) / (2 * TILE_ROWS * 1024) == pytest.approx(bytes_per_weight, rel=0.15)
    assert len(traffic) == pytest.approx(launches, abs=3)
