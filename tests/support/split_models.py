"""Random models that can be placed anywhere, and one conversation that gives the same logits on all."""

import tempfile
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import gguf
import numpy as np

from placement.memory import allocate
from placement.plan import CPU, PAGE_TOKENS, Limits
from placement.spec import Rope, Tensor, tensors_of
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
    def __init__(self, spec):
        self.spec, self._folder = spec, tempfile.TemporaryDirectory()
        path, random, extents = Path(self._folder.name, "weights"), np.random.default_rng(0), {}
        with path.open("wb") as file:
            for tensor in dict.fromkeys(t for block in spec.parts.values() for t in tensors_of(block)):
                values = random.standard_normal(tensor.shape, np.float32).reshape(-1, tensor.shape[-1])
                values = 1 + values / 4 if tensor.is_vector else values / tensor.columns**0.5
                extents[tensor.name] = (Extent(path, file.tell(), len(values), tensor.type),)
                file.write(gguf.quantize(values, gguf.GGMLQuantizationType[tensor.type]).tobytes())
        self.checkpoint = Checkpoint(spec, extents)

    def plan(self, where, **limits):
        """`where` has a key of DEVICES for each part."""
        placement = dict(zip(self.spec.parts, map(DEVICES.get, where), strict=True))
        budgets = dict.fromkeys(DEVICES.values(), 1 << 40)
        return allocate(self.spec, replace(LIMITS, **limits), placement, budgets)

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


def cache_limits(model, slots, device="cuda:0"):
    """Limits that give each layer of a model with all its experts in RAM this many slots."""
    blocks = [layer.feed_forward for layer in model.spec.layers]
    stacks = [linear.weight for block in blocks for linear in (block.gate, block.up, block.down)]
    size_bytes = slots * sum(stack.packed_bytes // stack.experts for stack in stacks)
    return {"expert_cache_bytes": size_bytes, "expert_cache_device": device}


def logits_of(executor, *spans):
    return [rows.copy() for rows in executor.run(spans)]


def converse(executor):
    """Two sequences on scattered pages: prefill, decode, ragged steps, and steps with no or many outputs."""
    random, pages, positions = np.random.default_rng(1), ([4, 0, 1], [3, 5, 2]), [0, 0]
    steps = [[(37, 0)], [(1, 1)], [(1, 1), (30, 11)], [(3, 3), (1, 1)], [(25, 1), (9, 0)], [(1, 1)], [(1, 1)]]
    logits = []
    for step in steps:
        spans = []
        for index, (count, outputs) in enumerate(step):
            tokens = random.integers(executor.plan.spec.vocabulary, size=count).tolist()
            held = pages[index][: -(-(positions[index] + count) // PAGE_TOKENS)]
            spans.append(Span(tokens, positions[index], held, outputs))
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
