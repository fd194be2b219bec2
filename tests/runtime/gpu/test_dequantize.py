import gguf
import numpy as np
import pytest
import torch

from placement.weight_types import TILE_ROWS, WEIGHT_TYPES
from runtime.gpu.dequantize import PEAK_BYTES_PER_WEIGHT, Dequantizer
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
