import gguf
import numpy as np
import pytest
import torch

from placement.plan import PAGE_TOKENS
from tests.support.attention_cases import AttentionCase


def stored_as(kv_type, rows):
    if kv_type in ("f16", "fp8"):
        narrow = torch.float16 if kv_type == "f16" else torch.float8_e4m3fn
        return torch.tensor(rows).float().clamp(-448, 448).to(narrow).double().numpy()
    kind = gguf.GGMLQuantizationType[f"{kv_type.upper()}_0"]
    padded = np.pad(rows, [(0, 0), (0, 0), (0, -rows.shape[-1] % 32)]).astype(np.float32)
    return gguf.dequantize(gguf.quantize(padded, kind), kind)[..., : rows.shape[-1]]


CASES = {
    "grouped": {},
    "one query a head": {"heads": 2, "kv_heads": 2, "interleaved": True},
    "odd size, partly rotated": {"size": 80, "pairs": 36, "heads": 7, "kv_heads": 1, "interleaved": True},
    "window with sinks": {"window": 70, "sinks": True},
    "window over a span": {"window": 300},
    "latent": {"size": 16, "pairs": 8, "latent": 72, "heads": 5, "kv_heads": 1},
    "fp8": {"kv_type": "fp8"},
    "q8": {"kv_type": "q8"},
    "q4 of an odd size": {"kv_type": "q4", "size": 80},
}


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_attention_is_right_and_identical_however_it_is_cut(settings):
    case = AttentionCase(**settings)
    whole = case.run([512, 88])
    wanted = case.expected(lambda rows: stored_as(case.kv_type, rows))
    # A rotation in float32 can tip a value to the next code, and GGML rounds by the unrounded scale.
    assert np.abs(whole - wanted).mean() < {"f16": 1e-5, "fp8": 1e-4, "q8": 1e-3, "q4": 2e-3}[case.kv_type]
    assert np.abs(whole - wanted).max() < (1e-3 if case.kv_type == "f16" else 0.3)
    for threads, steps in ((3, [1, 30, 1, 222, 4, 1, 250, 3, 1, 85, 2]), (1, [255, 1, 1, 343])):
        np.testing.assert_array_equal(case.run(steps, threads=threads), whole)


def test_pages_before_the_window_are_never_read():
    case = AttentionCase(window=40)
    steps = [100, 1, 200, 3, 296]

    def spoil(cache, position):
        cache[case.pages[: max(0, position - 39) // PAGE_TOKENS]] = 255

    np.testing.assert_array_equal(case.run(steps, before_step=spoil), case.run(steps))


def test_fp8_rounds_as_torch_does_and_saturates():
    case = AttentionCase(kv_type="fp8", window=1)
    case.values *= 2.0 ** np.random.default_rng(0).integers(-14, 11, case.values.shape)
    case.values[:, :, :8] = [2**-10, 3 * 2**-10, 17, 19, -464, 1e9, 0, 2**-6]  # ties and edges
    np.testing.assert_array_equal(case.run([300, 300])[:, ::4], stored_as("fp8", case.values))
