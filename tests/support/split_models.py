"""Random models that can be placed anywhere, and one conversation that gives the same logits on all."""

import tempfile
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import gguf
import numpy as np

from placement.gpu_scratch import slot_contents
from placement.memory import allocate
from placement.plan import CPU, PAGE_TOKENS, Limits
from placement.spec import (
    DeltaRule,
    Latent,
    Layer,
    LayerEmbedding,
    Linear,
    Predictor,
    Rope,
    SharedExpert,
    Tensor,
    tensors_of,
)
from runtime.checkpoint import Checkpoint, Extent
from runtime.loading import load
from runtime.step import Span
from tests.support.specs import make_spec

LIMITS = Limits(context=96, parallel=2, chunk=48, logit_rows=8, threads=2)
DEVICES = {"c": CPU, "0": "cuda:0", "1": "cuda:1"}
SMALL = {"hidden": 64, "heads": 4, "kv_heads": 2, "head_size": 32, "width": 96, "vocabulary": 75}
# Of the logits' root mean square. Devices may round a key or a value to different float16 neighbours.
ROUNDING = 3e-3


class RandomModel:
    def __init__(self, spec, **limits):
        self.spec, self.limits, self._folder = spec, replace(LIMITS, **limits), tempfile.TemporaryDirectory()
        path, random, extents = Path(self._folder.name, "weights"), np.random.default_rng(0), {}
        with path.open("wb") as file:
            for tensor in dict.fromkeys(tensors_of(spec)):
                values = random.standard_normal(tensor.shape, np.float32).reshape(-1, tensor.shape[-1])
                values = 1 + values / 4 if tensor.is_vector else values / tensor.columns**0.5
                if tensor.name.endswith(("bias", "convolution", "decay_scale")):
                    values = values - 1 if "decay_scale" not in tensor.name else -((values - 1) ** 2)
                extents[tensor.name] = (Extent(path, file.tell(), len(values), tensor.type),)
                file.write(gguf.quantize(values, gguf.GGMLQuantizationType[tensor.type]).tobytes())
        self.checkpoint = Checkpoint(spec, extents)

    def plan(self, where, **limits):
        """`where` has a key of DEVICES for each part."""
        placement = dict(zip(self.spec.parts, map(DEVICES.get, where), strict=True))
        budgets = dict.fromkeys(DEVICES.values(), 1 << 40)
        return allocate(self.spec, replace(self.limits, **limits), placement, budgets)

    def load(self, where, gpus=None, **limits):
        return closing(load(self.checkpoint, self.plan(where, **limits), gpus))

    @cached_property
    def cpu_logits(self):
        with self.load("c" * len(self.spec.parts)) as executor:
            return converse(executor)

    def error(self, executor, over_rows=np.max):
        """How far the conversation's logits are from those of the CPU alone. NaN counts as infinite."""
        difference = np.nan_to_num(np.abs(converse(executor) - self.cpu_logits), nan=np.inf)
        return over_rows(difference.max(axis=1)) / np.sqrt(np.mean(self.cpu_logits**2))


@cache
def dense(layers=2, tied=False, weight_type="F32"):
    return RandomModel(make_spec(layers, weight_type=weight_type, tied=tied, **SMALL))


@cache
def mixture(layers=2):
    """With experts, and every option that `dense` lacks."""
    spec = make_spec(
        layers, weight_type="F16", wider_type="F32", wider_layers=[1], experts=8, used=3, **SMALL
    )
    rope = Rope(tuple(100 ** (-pair / 12) for pair in range(12)), interleaved=True, magnitude=1.1)

    def varied(index, layer):
        attention, feed_forward = layer.attention, layer.feed_forward
        bias = Tensor(f"{index}.query_bias", "F32", (attention.query.weight.rows,))
        norms = {name: Tensor(f"{index}.{name}", "F32", (32,)) for name in ("query_norm", "key_norm")}
        attention = replace(attention, rope=rope, query=replace(attention.query, bias=bias), **norms)
        router = replace(feed_forward.router, normalized=index % 2 == 0)
        return replace(layer, attention=attention, feed_forward=replace(feed_forward, router=router))

    scales = {"embedding_scale": 3.0, "residual_scale": 0.7, "head": replace(spec.head, logit_scale=0.5)}
    return RandomModel(replace(spec, layers=tuple(map(varied, range(layers), spec.layers)), **scales))


def _vector(name, size):
    return Tensor(name, "F32", (size,))


def _linear(name, *shape):
    return Linear(Tensor(name, "F32", shape))


def _built(vary, layers=3, **shape):
    spec = make_spec(layers, weight_type="F32", **SMALL | shape)
    varied = (Layer(*vary(index, it.attention, it.feed_forward)) for index, it in enumerate(spec.layers))
    return replace(spec, layers=tuple(varied))


def _shared_expert(index, **fields):
    shapes = {"gate": (32, 64), "up": (32, 64), "down": (64, 32)}
    return SharedExpert(*(_linear(f"{index}.shared_{it}", *shapes[it]) for it in shapes), **fields)


@cache
def windowed(kv_type="f16"):
    """Like gpt-oss: windows, sinks, and experts with biases and a clamped activation."""

    def vary(index, attention, block):
        biased = {
            name: replace(it, bias=_vector(f"{index}.{name}_bias", 8 * it.weight.rows))
            for name, it in (("gate", block.gate), ("up", block.up), ("down", block.down))
        }
        sinks = _vector(f"{index}.sinks", 4)
        return replace(attention, sinks=sinks), replace(block, activation="clamped_swiglu", **biased)

    return RandomModel(_built(vary, experts=8, used=3, window=20), kv_type=kv_type)


@cache
def recurrent():
    """Like Qwen3.5: the delta rule, gated attention, a weighted shared expert and a predictor."""

    def vary(index, attention, block):
        rule = DeltaRule(
            attention.norm,
            *(_linear(f"{index}.rule_{it}", rows, 64) for it, rows in enumerate((192, 4, 4, 128))),
            attention.output,
            _vector(f"{index}.convolution", 4 * 192),
            *(_vector(f"{index}.{it}", 4) for it in ("decay_bias", "decay_scale")),
            _vector(f"{index}.head_norm", 32),
            heads=4, key_heads=2, key_size=16, value_size=32, tiled=index == 0,
        )  # fmt: skip
        gated = replace(attention, gate=_linear(f"{index}.attention_gate", 128, 64))
        shared = _shared_expert(index, weighting=_linear(f"{index}.weighting", 1, 64))
        return gated if index % 2 else rule, replace(block, shared=shared)

    spec = _built(vary, 4, experts=8, used=3)
    first, second, last = (_vector(f"predictor.norm_{it}", 64) for it in range(3))
    joining = (_linear(f"predictor.from_{it}", 64, 64) for it in range(2))
    predictor = Predictor(first, second, *joining, spec.layers[3], last)
    return RandomModel(replace(spec, layers=spec.layers[:3], predictor=predictor))


@cache
def latent(kv_type="f16"):
    """Like DeepSeek V3: latent attention, and sigmoid routing in groups beside a shared expert."""

    def vary(index, attention, block):
        halves = Latent(
            _linear(f"{index}.content_query", 4 * 32, 64),
            Tensor(f"{index}.key_up", "F32", (4, 72, 32)),
            Tensor(f"{index}.value_up", "F32", (4, 32, 72)),
            _linear(f"{index}.query_down", 64, 64),
            _vector(f"{index}.query_down_norm", 64),
        )
        value = {"value": _linear(f"{index}.value", 72, 64), "value_norm": _vector(f"{index}.value_norm", 72)}
        choice = {"choice_bias": _vector(f"{index}.choice_bias", 8), "groups": 4, "groups_used": 2}
        router = replace(block.router, sigmoid=True, normalized=index != 1, scale=1.5, **choice)
        return replace(attention, latent=halves, **value), replace(
            block, router=router, shared=_shared_expert(index)
        )

    return RandomModel(_built(vary, experts=8, used=3, kv_heads=1), kv_type=kv_type)


@cache
def normed():
    """Like Gemma 4: norms everywhere, per-layer embeddings, and a last layer that reads the first's KV."""

    def vary(index, attention, block):
        norms = (_vector(f"{index}.norm_{it}", 64) for it in range(7))
        attention = replace(
            attention, post_norm=next(norms), value=None, value_norm=_vector(f"{index}.v", 32)
        )
        if index == 2:
            attention = replace(attention, key=None, value_norm=None, cache_layer=0)
        own = LayerEmbedding(
            Tensor(f"{index}.table", "F32", (75, 32)), 2.0, _linear(f"{index}.projection", 32, 64),
            _vector(f"{index}.own_norm", 32), _linear(f"{index}.own_gate", 32, 64),
            _linear(f"{index}.own_output", 64, 32), next(norms),
        )  # fmt: skip
        return attention, replace(
            block,
            activation="gelu_tanh",
            router=replace(block.router, norm=next(norms), expert_scales=_vector(f"{index}.scales", 8)),
            post_norm=next(norms),
            shared=_shared_expert(index, norm=next(norms), post_norms=(next(norms), next(norms))),
            layer_embedding=own,
            stream_scale=_vector(f"{index}.stream_scale", 1),
        )

    spec = _built(vary, experts=8, used=3, window=20)
    return RandomModel(replace(spec, head=replace(spec.head, logit_cap=2.0)))


MECHANISMS = {"windowed": windowed, "recurrent": recurrent, "latent": latent, "normed": normed}


def cache_limits(model, slots, device="cuda:0"):
    """Limits that give each layer of a model with all its experts in RAM this many slots."""
    size_bytes = slots * sum(sum(slot_contents(it.feed_forward).values()) for it in model.spec.layers)
    return {"expert_cache_bytes": size_bytes, "expert_cache_device": device}


def logits_of(executor, *spans):
    return [rows.copy() for rows in executor.run(spans)]


def converse(executor):
    """Two sequences on scattered pages: prefill, decode, ragged steps, and steps with no or many outputs."""
    random, pages, positions = np.random.default_rng(1), ([4, 0, 1], [3, 5, 2]), [0, 0]
    window_pages = [2, 3, 2], [0, 1]  # the first sequence uses a page again
    steps = [[(37, 0)], [(1, 1)], [(1, 1), (30, 11)], [(3, 3), (1, 1)], [(25, 1), (9, 0)], [(1, 1)], [(1, 1)]]
    logits = []
    for step in steps:
        spans = []
        for index, (count, outputs) in enumerate(step):
            tokens = random.integers(executor.plan.spec.vocabulary, size=count).tolist()
            held = pages[index][: -(-(positions[index] + count) // PAGE_TOKENS)]
            spans.append(Span(tokens, positions[index], held, outputs, window_pages[index][: len(held)]))
            positions[index] += count
        logits += logits_of(executor, *spans)
    return np.concatenate(logits)


def fill_context(executor):
    """Fill every sequence's context in the largest steps, with all their logits, ending in decode."""
    limits, vocabulary = executor.plan.limits, executor.plan.spec.vocabulary
    for sequence in range(limits.parallel):
        pages = range(sequence * limits.sequence_pages, (sequence + 1) * limits.sequence_pages)
        starts = [*range(0, limits.context - 1, limits.chunk), limits.context - 1]
        for start, end in zip(starts, [*starts[1:], limits.context], strict=True):
            span = Span([position % vocabulary for position in range(start, end)], start, pages, end - start)
            logits = np.concatenate(logits_of(executor, span))
            assert np.isfinite(logits).all()
    return logits
