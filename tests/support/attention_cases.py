"""One sequence of random queries, keys and values, attended on the CPU device and in float64."""

from dataclasses import replace

import numpy as np

from placement.kv_types import KV_TYPES
from placement.plan import PAGE_TOKENS
from placement.spec import Latent, Rope, Tensor
from runtime.operations import Attend
from runtime.step import Span
from tests.support.cpu_rig import Rig
from tests.support.specs import make_spec


class AttentionCase:
    def __init__(
        self, heads=8, kv_heads=2, size=64, pairs=32, interleaved=False, window=None, sinks=False, latent=0,
        kv_type="f16", tokens=600,
    ):  # fmt: skip
        random, spec, self.kv_type = (
            np.random.default_rng(0),
            make_spec(1, 64, heads, kv_heads, size),
            kv_type,
        )
        self.block = replace(
            spec.layers[0].attention,
            rope=Rope(tuple(1000 ** (-np.arange(pairs) / pairs)), interleaved),
            window=window,
            sinks=Tensor("sinks", "F32", (heads,)) if sinks else None,
            latent=Latent(None, Tensor("key_up", "F32", (heads, latent, 8)), None) if latent else None,
        )
        self.spec = replace(spec, layers=(replace(spec.layers[0], attention=self.block),))
        self.queries, self.keys, self.values, self.latent_queries, self.sinks = (
            random.standard_normal(shape).astype(np.float32)
            for shape in (
                (tokens, heads, size), (tokens, kv_heads, size), (tokens, kv_heads, latent or size),
                (tokens, heads, latent), heads,
            )
        )  # fmt: skip
        self.pages = random.permutation(-(-tokens // PAGE_TOKENS)).tolist()

    def run(self, steps, threads=2, lowering=None, before_step=None):
        block, rig = self.block, Rig(lowering, self.spec, threads=threads, kv_type=self.kv_type)
        head_bytes = sum(map(KV_TYPES[self.kv_type].head_bytes, (block.head_size, block.value_size)))
        rig.blank("cache", len(self.pages), block.kv_heads * PAGE_TOKENS * head_bytes, dtype=np.uint8)
        rig.vector("sinks", self.sinks)
        names = ("queries", "keys", "values", "latent_queries")[: 3 + bool(block.latent)]
        attend = Attend(block, 0, 1e-6, *names[:3], "cache", "out", *names[3:])
        position, results = 0, []
        for count in steps:
            for name in names:
                rig.floats(name, getattr(self, name)[position : position + count])
            rig.blank("out", count, block.heads, block.value_size)
            if before_step:
                before_step(rig.arrays["cache"], position)
            results.append(rig.run([attend], [Span([0] * count, position, self.pages, 0, self.pages)])["out"])
            position += count
        return np.concatenate(results)

    def expected(self, stored=lambda rows: rows):
        block, positions = self.block, np.arange(len(self.keys))
        keys, values = (
            np.repeat(stored(rows), block.heads // block.kv_heads, 1)
            for rows in (self._rotated(self.keys), self.values)
        )
        scores = self._rotated(self.queries).transpose(1, 0, 2) @ keys.transpose(1, 2, 0)
        if block.latent:
            scores += self.latent_queries.transpose(1, 0, 2) @ values.transpose(1, 2, 0)
        distance = positions[:, None] - positions
        shares = np.exp(scores * block.scale) * ((distance >= 0) & (distance < (block.window or np.inf)))
        shares /= shares.sum(-1, keepdims=True) + (np.exp(self.sinks)[:, None, None] if block.sinks else 0)
        return (shares @ values.transpose(1, 0, 2)).transpose(1, 0, 2)

    def _rotated(self, heads):
        rope, result = self.block.rope, heads.astype(np.float64)
        pairs = np.arange(len(rope.frequencies))
        real, imaginary = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
        turns = np.exp(1j * np.arange(len(heads))[:, None, None] * np.array(rope.frequencies))
        turned = (result[..., real] + 1j * result[..., imaginary]) * turns
        result[..., real], result[..., imaginary] = turned.real, turned.imag
        return result
