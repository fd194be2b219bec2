from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from placement.spec import DeltaRule, Linear, Tensor
from runtime.operations import Recur
from runtime.step import Span
from tests.support.cpu_rig import Rig
from tests.support.specs import make_spec

HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE, TAPS, TOKENS = 4, 2, 24, 72, 4, 150
CHANNELS = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "convolution": RANDOM.standard_normal((TAPS, CHANNELS)),
    "decay_bias": RANDOM.standard_normal(HEADS),
    "decay_scale": -RANDOM.random(HEADS) / 4,
}
ROWS = {
    name: RANDOM.standard_normal((TOKENS, width))
    for name, width in (("inputs", CHANNELS), ("decays", HEADS), ("strengths", HEADS))
}


class Layer:
    def __init__(self, tiled=False):
        self.rig = rig = Rig(parallel=2)
        vectors = [rig.vector(name, values) for name, values in WEIGHTS.items()]
        inputs = Linear(Tensor("inputs.weight", "F32", (CHANNELS, 8)))
        rule = DeltaRule(
            None, inputs, *[None] * 4, *vectors, None, HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE, tiled
        )
        spec = make_spec(2)
        rig.spec = replace(spec, layers=(spec.layers[0], replace(spec.layers[1], attention=rule)))
        self.operation = Recur(
            rule, 1e-6, *ROWS, "convolved", rig.blank("state", 4, rule.state_floats), "out"
        )

    def step(self, *runs):
        """Each run is (first token, end, source slot, target slots of its last tokens)."""
        tokens = np.concatenate([np.arange(first, end) for first, end, _, _ in runs])
        for name, rows in ROWS.items():
            self.rig.floats(name, rows[tokens])
        self.rig.blank("convolved", len(tokens), CHANNELS)
        self.rig.blank("out", len(tokens), HEADS, VALUE_SIZE)
        spans = [Span([0] * (end - first), first, [0], 0, None, *slots) for first, end, *slots in runs]
        return self.rig.run([self.operation], spans)["out"]


@pytest.mark.parametrize("tiled", [False, True])
def test_matches_transformers(tiled):
    rows, weights = ({name: torch.tensor(it) for name, it in group.items()} for group in (ROWS, WEIGHTS))
    convolved = torch.conv1d(
        rows["inputs"].T, weights["convolution"].T[:, None], padding=TAPS - 1, groups=CHANNELS
    )
    query, key, value = torch.nn.functional.silu(convolved.T[:TOKENS]).split([48, 48, HEADS * VALUE_SIZE], -1)
    key_heads = [0, 1, 0, 1] if tiled else [0, 0, 1, 1]
    query, key = (it.reshape(1, TOKENS, KEY_HEADS, -1)[:, :, key_heads] for it in (query, key))
    decay = weights["decay_scale"] * torch.nn.functional.softplus(rows["decays"] + weights["decay_bias"])
    wanted, _ = torch_recurrent_gated_delta_rule(
        query, key, value.reshape(1, TOKENS, HEADS, -1), g=decay[None],
        beta=rows["strengths"].sigmoid()[None], initial_state=None, output_final_state=False,
        use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    np.testing.assert_allclose(Layer(tiled).step((0, TOKENS, -1, [0])), wanted[0], atol=1e-5)


def test_any_saved_state_continues_bit_for_bit_beside_another_sequence():
    whole, layer = Layer().step((0, TOKENS, -1, [0])), Layer()
    layer.step((0, 1, -1, [0]))
    layer.step((1, 5, 0, [0, 1, -1, 2]))  # the first token overwrites the slot that the others continue
    both = layer.step((2, 80, 0, [0]), (5, 6, 2, [3]))
    np.testing.assert_array_equal(both, np.concatenate([whole[2:80], whole[5:6]]))
    both = layer.step((3, 4, 1, [-1]), (80, TOKENS, 0, [0]))
    np.testing.assert_array_equal(both, np.concatenate([whole[3:4], whole[80:]]))
