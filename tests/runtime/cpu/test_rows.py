import numpy as np
import pytest
import torch
from torch.nn import functional

from placement.spec import Linear
from placement.step_layout import Rows
from runtime.operations import Activate, Norm, Project
from tests.support.cpu_rig import Rig

FUNCTIONS = {
    "identity": torch.clone,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_match_torch_from_tiny_to_huge_values(name):
    random, rig = np.random.default_rng(0), Rig()
    x, times = random.standard_normal((2, 4, 2100)).astype(np.float32)
    x *= np.float32([[1e-3], [1], [30], [1e12]])
    operation = Activate(Rows.TOKENS, rig.floats("x", x), name, 2100, "x", rig.floats("times", times), 0.5)
    wanted = FUNCTIONS[name](torch.tensor(x).double()).numpy() * times / 2
    np.testing.assert_allclose(rig.run([operation], 4)["x"], wanted, rtol=1e-5, atol=1e-6)


def test_a_norm_of_each_head_adds_to_its_output():
    random, rig = np.random.default_rng(1), Rig()
    (x, before), weight = random.standard_normal((2, 5, 3, 50)), random.standard_normal(50)
    norm = Norm(
        Rows.TOKENS, rig.floats("x", x), rig.vector("w", weight), 0.1, rig.floats("out", before), 3, True
    )
    wanted = before + functional.rms_norm(torch.tensor(x), [50], torch.tensor(weight), 0.1).numpy()
    np.testing.assert_allclose(rig.run([norm], 5)["out"], wanted, atol=1e-5)


@pytest.mark.parametrize("order", ["ab", "ba", "aba"])
def test_two_live_buffers_do_not_share_the_copy_that_products_read(order):
    random, rig = np.random.default_rng(2), Rig()
    weight, values = rig.random_matrix("weight", "F16", random, 8, 40)
    x, scales = rig.floats("x", random.standard_normal((3, 40))), {"a": 2, "b": -3}
    writes = [Activate(Rows.TOKENS, x, "identity", 40, rig.blank(it, 3, 40), scale=scales[it]) for it in "ab"]
    reads = [
        Project(Rows.TOKENS, it, ((Linear(weight), rig.blank(f"out{i}", 3, 8)),))
        for i, it in enumerate(order)
    ]
    arrays = rig.run(writes + reads, 3)
    for index, name in enumerate(order):
        np.testing.assert_allclose(arrays[f"out{index}"], scales[name] * arrays[x] @ values.T, atol=1e-5)
