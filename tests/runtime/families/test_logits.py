"""Each family, through the whole engine, against transformers and llama.cpp."""

from contextlib import closing
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pytest
import torch

import offload
from placement.memory import allocate
from placement.plan import CPU, Limits
from placement.spec import Attention, Part
from runtime.files import open_checkpoint
from runtime.gpu import kernel_check
from runtime.loading import load
from runtime.step import Span
from tests.support.tiny_models import FAMILIES, GEMMA4_MOE, reference_logits, save_checkpoint, write_gguf
from tests.support.virtual_gpu import VirtualGpus

IDS, OTHER_IDS = np.random.default_rng(0).integers(0, 330, (2, 72)).tolist()  # three pages, nine windows
TOLERANCE = 0.01  # logits are of size 1, and the KV cache is float16
LIMITS = Limits(context=96, parallel=2, chunk=80, logit_rows=16, threads=2, snapshots=1)
# The tokens that each of two sequences adds in each step: a prefill, decoding alone, then ragged steps.
STEPS = [(21, 0), *[(1, 0)] * 3, (1, 30), (12, 1), (1, 1), (3, 5), (30, 1), (1, 34)]
_SCALED = {"rope_theta": 5e3, "factor": 4.0, "original_max_position_embeddings": 128}
_YARN = {"rope_type": "yarn", **_SCALED}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.1] * 12,
    "long_factor": np.linspace(1, 9, 12).tolist(),
}


def _phi3_long(original_context):
    rope = _LONGROPE | {"partial_rotary_factor": 0.75}
    return "phi3", {"rope_parameters": rope, "original_max_position_embeddings": original_context}


CASES = {family: (family, {}) for family in FAMILIES} | {
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "gemma3-capped": ("gemma3_text", {"final_logit_softcapping": 2.0}),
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
    "qwen2-yarn": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": _YARN}),
    "deepseek-yarn": ("deepseek_v2", {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}),
    "phi3-long": _phi3_long(16),
    "phi3-short": _phi3_long(256),
}
# One for each set of mechanisms.
DISTINCT = (
    "mixtral", "phi3", "qwen3_5_text", "qwen3_5_moe_text", "gpt_oss", "gemma3_text", "gemma4_text",
    "gemma4-moe", "deepseek_v2", "deepseek_v3",
)  # fmt: skip


class Case(NamedTuple):
    folder: object
    gguf: object
    expected: np.ndarray  # of IDS, then of OTHER_IDS


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    cases = {}

    def make(name):
        if name not in cases:
            (family, config), root = CASES[name], tmp_path_factory.mktemp(name)
            model = save_checkpoint(root / "m", family, **config)
            expected = np.concatenate([reference_logits(model, ids) for ids in (IDS, OTHER_IDS)])
            cases[name] = Case(root / "m", write_gguf(root / "m", root / "m.gguf"), expected)
        return cases[name]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tiny tensors torch's threads only spin against the CPU device's
    yield make
    torch.set_num_threads(threads)


def run(path, steps=STEPS, homes=(CPU,), gpus=None, **limits):
    """The logits of both sequences. The parts go to each of `homes` in turn."""
    checkpoint, logits = open_checkpoint(path), ([], [])
    placement = dict(zip(checkpoint.spec.parts, cycle(homes), strict=False))
    for part, block in checkpoint.spec.parts.items():
        if isinstance(block, Attention) and block.cache_layer is not None:
            placement[part] = placement[Part(block.cache_layer, "attention")]
    budgets = dict.fromkeys((CPU, "cuda:0", "cuda:1"), 1 << 40)
    plan = allocate(checkpoint.spec, Limits(**vars(LIMITS) | limits), placement, budgets)
    with closing(load(checkpoint, plan, gpus)) as executor:
        for counts in steps:
            spans = [_span(index, len(logits[index]), count) for index, count in enumerate(counts) if count]
            rows = [row.copy() for rows in executor.run(spans) for row in rows]
            logits[0].extend(rows[: counts[0]])
            logits[1].extend(rows[counts[0] :])
    return np.array(logits[0] + logits[1])


def _span(sequence, position, count):
    ids, pages = (IDS, OTHER_IDS)[sequence], ([4, 0, 1], [3, 5, 2])[sequence]
    state = {"state_source": sequence if position else -1, "state_targets": [sequence]}
    return Span(ids[position : position + count], position, pages, count, window_pages=pages, **state)


@pytest.mark.parametrize("name", CASES)
def test_both_formats_match_transformers(made, name):
    case = made(name)
    np.testing.assert_allclose(run(case.folder), case.expected, atol=TOLERANCE)
    np.testing.assert_allclose(run(case.gguf), case.expected, atol=TOLERANCE)


@pytest.mark.parametrize("name", DISTINCT)
def test_logits_on_the_cpu_do_not_depend_on_the_steps(made, name):
    path = made(name).gguf
    whole = run(path, [(72, 0), (0, 72)], threads=1)
    assert np.array_equal(run(path), whole)
    assert np.array_equal(run(path, [(1, 1)] * 72), whole)


@pytest.mark.parametrize("name", DISTINCT)
def test_the_scheduler_decodes_past_the_window(made, name):
    with offload.load(made(name).gguf, context=256) as model:
        tokens = [it.token for it in model.generate(IDS[:20], max_tokens=120, temperature=0, ignore_eos=True)]
        model.reset()
        assert tokens == model.logits(IDS[:20] + tokens)[19:-1].argmax(axis=1).tolist()


@pytest.mark.split
@pytest.mark.parametrize("name", [*FAMILIES, "gemma4-moe", "qwen3-yarn"])
@pytest.mark.parametrize(
    ("homes", "limits"),
    [
        ((CPU, "cuda:0", "cuda:0", "cuda:1", CPU, "cuda:0", "cuda:1"), {}),
        (
            (CPU,),
            {
                "stream_from": 8,
                "stream_device": "cuda:0",
                "expert_cache_device": "cuda:0",
                "expert_cache_bytes": 1 << 19,
            },
        ),
    ],
    ids=["resident", "helped"],
)
def test_split_over_gpus(made, name, homes, limits, monkeypatch):
    monkeypatch.setattr(kernel_check, "write_cached", lambda *_: None)
    logits = run(made(name).gguf, STEPS, homes, VirtualGpus(watched=False), **limits)
    np.testing.assert_allclose(logits, made(name).expected, atol=TOLERANCE)


@pytest.mark.peer
@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_agrees_on_the_same_file(made, name):
    llama_cpp, path = pytest.importorskip("llama_cpp"), made(name).gguf
    peer = llama_cpp.Llama(
        str(path), n_ctx=96, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    peer.eval(IDS[:21])
    for token in IDS[21:]:
        peer.eval([token])
    np.testing.assert_allclose(run(path)[: len(IDS)], peer.scores[: len(IDS)], atol=TOLERANCE)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("mistral", {"sliding_window": 8}),
        ("phi3", {"sliding_window": 8}),
        ("qwen3_5_text", {"linear_value_head_dim": 64}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False}),
    ],
)
def test_settings_that_llama_cpp_lacks(tmp_path, family, config):
    model = save_checkpoint(tmp_path, family, sharded=True, **config)
    np.testing.assert_allclose(run(tmp_path)[: len(IDS)], reference_logits(model, IDS), atol=TOLERANCE)


@pytest.mark.split
@pytest.mark.parametrize("streamed", [False, True])
def test_prompt_tokens_that_skip_the_layers_with_shared_kv_leave_the_same_logits(made, streamed, monkeypatch):
    monkeypatch.setattr(kernel_check, "write_cached", lambda *_: None)
    case = made("gemma4_text")
    checkpoint, streaming = open_checkpoint(case.gguf), {"stream_from": 8, "stream_device": "cuda:0"}
    limits, budgets = (
        Limits(**vars(LIMITS) | (streaming if streamed else {})),
        {CPU: 1 << 40, "cuda:0": 1 << 40},
    )
    plan = allocate(checkpoint.spec, limits, dict.fromkeys(checkpoint.spec.parts, CPU), budgets)
    steps = [[(0, 0, 33, 0)], [(0, 33, 2, 2), (1, 0, 50, 1)], [(0, 35, 37, 3)]]
    with closing(load(checkpoint, plan, VirtualGpus(watched=False))) as executor:
        spans = [[replace(_span(*where), outputs=outputs) for *where, outputs in step] for step in steps]
        logits = [row.copy() for step in spans for rows in executor.run(step) for row in rows]
    np.testing.assert_allclose(logits, case.expected[[33, 34, 72 + 49, 69, 70, 71]], atol=TOLERANCE)
