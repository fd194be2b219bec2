"""The real Triton kernels, interpreted, behind the real device and executor on the virtual GPU."""

import numpy as np
import pytest

from tests.support import triton_model_cases as cases
from tests.support.tiny_models import GEMMA4_MOE, reference_logits, save_checkpoint
from tests.support.triton_interpreter import interpreted
from tests.support.triton_matrix import full_matrix

pytestmark = pytest.mark.split

_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = _TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_5_moe_text", _DELTA),
        ("gpt_oss", {}),
        ("gemma4_text", {}),
        ("deepseek_v3", {}),
        pytest.param("qwen3_5_text", {}, marks=full_matrix),
        pytest.param("gemma3_text", _TWO_LAYERS, marks=full_matrix),
        pytest.param("gemma4_text", GEMMA4_MOE | _TWO_LAYERS, marks=full_matrix),
        pytest.param("deepseek_v2", {}, marks=full_matrix),
        pytest.param("glm4_moe_lite", {}, marks=full_matrix),
    ],
)
def test_families_give_the_logits_of_transformers(tmp_path, family, config):
    ids = np.random.default_rng(0).integers(0, 330, 19).tolist()
    expected = reference_logits(save_checkpoint(tmp_path, family, **config), ids)[-4:]
    np.testing.assert_allclose(interpreted(cases.last_logits, tmp_path, ids), expected, atol=0.1)


def test_they_pass_the_check_and_give_the_cpus_logits_when_streamed_and_cached():
    logits, verdicts = interpreted(cases.logits_and_verdicts, "c0cc")
    assert verdicts[-1]["fault"] is None
    assert len(verdicts[-1]["passed"]) > 10
    np.testing.assert_allclose(logits, cases.logits_and_verdicts("cccc")[0], atol=0.02)


@full_matrix
@pytest.mark.parametrize("name", ["windowed", "recurrent", "latent", "normed"])
def test_every_mechanism_passes_the_check(name):
    assert interpreted(cases.verdict_on, name)["fault"] is None
