"""Each runnable family, through the whole engine, against transformers and llama.cpp."""

import numpy as np
import pytest

import offload
from tests.support.tiny_models import RUNNABLE, reference_logits, save_checkpoint, write_gguf

IDS = np.random.default_rng(0).integers(0, 330, 40).tolist()
TOLERANCE = 0.01  # logits are of size 1, and the KV cache is float16
_SCALED = {"rope_theta": 5e3, "factor": 4.0, "original_max_position_embeddings": 128}
CASES = {family: (family, {}) for family in RUNNABLE} | {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_SCALED,
            }
        },
    ),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e3, "factor": 4.0}}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **_SCALED}}),
}


def logits(path):
    with offload.load(path, context=64) as model:
        return model.logits(IDS)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    family, config = CASES[request.param]
    root = tmp_path_factory.mktemp(request.param)
    model = save_checkpoint(root / "m", family, **config)
    return root / "m", write_gguf(root / "m", root / "m.gguf"), reference_logits(model, IDS)


def test_both_formats_match_transformers(case):
    folder, gguf_file, expected = case
    np.testing.assert_allclose(logits(folder), expected, atol=TOLERANCE)
    np.testing.assert_allclose(logits(gguf_file), expected, atol=TOLERANCE)


@pytest.mark.peer
def test_llama_cpp_agrees_on_the_same_file(case):
    llama_cpp = pytest.importorskip("llama_cpp")
    peer = llama_cpp.Llama(
        str(case[1]), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    peer.eval(IDS)
    np.testing.assert_allclose(logits(case[1]), peer.scores[: len(IDS)], atol=TOLERANCE)


def test_settings_that_gguf_cannot_express(tmp_path):
    model = save_checkpoint(tmp_path, "qwen3_moe", sharded=True, norm_topk_prob=False, mlp_only_layers=[0])
    np.testing.assert_allclose(logits(tmp_path), reference_logits(model, IDS), atol=TOLERANCE)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_families_for_planning_only_are_refused(tmp_path, family):
    save_checkpoint(tmp_path, family)
    with pytest.raises(offload.ModelError, match=r"cannot run it.*sliding-window"):
        offload.load(write_gguf(tmp_path, tmp_path / "m.gguf"), context=64)
