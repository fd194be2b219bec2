"""A model as data: what each layer computes, and every tensor with its real size."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

from placement.weight_types import WEIGHT_TYPES, WeightType, tile_count


@dataclass(frozen=True)
class Tensor:
    """A matrix (rows, columns), a stack of them (experts, rows, columns), or a vector.

    Matrices are held packed in their type. Vectors are held as float32 whatever the file has; so are
    per-expert biases, which are one vector of experts * rows.
    """

    name: str
    type: str  # a key of WEIGHT_TYPES
    shape: tuple[int, ...]

    @property
    def weight_type(self) -> WeightType:
        return WEIGHT_TYPES[self.type]

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def experts(self) -> int:
        return prod(self.shape[:-2])

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @cached_property
    def packed_bytes(self) -> int:
        if self.is_vector:
            return 4 * self.elements
        return self.experts * tile_count(self.rows) * self.weight_type.tile_bytes(self.columns)


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class Rope:
    """Rotates the first 2 * len(frequencies) values of each query and key head."""

    frequencies: tuple[float, ...]  # radians per position, with any scaling of the config applied
    interleaved: bool  # a pair is two neighbours; otherwise one value from each half
    divisors: Tensor | None = None  # one for each frequency; GGUF stores Llama 3 scaling so
    magnitude: float = 1.0  # multiplies cosine and sine


@dataclass(frozen=True)
class Attention:
    norm: Tensor
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope
    query_norm: Tensor | None = None  # over each head, before the rotation
    key_norm: Tensor | None = None
    window: int | None = None  # tokens seen, the current one included
    sinks: Tensor | None = None
    post_norm: Tensor | None = None


Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]


@dataclass(frozen=True)
class Router:
    """Picks the `used` experts with the highest scores and weights them by a softmax."""

    scores: Linear
    used: int
    normalized: bool  # the softmax is over the chosen experts, not over all


@dataclass(frozen=True)
class FeedForward:
    """down(activation(gate(x)) * up(x)). With a router, the three weights are stacks of experts."""

    norm: Tensor
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation = "silu"
    router: Router | None = None
    post_norm: Tensor | None = None


@dataclass(frozen=True)
class Layer:
    attention: Attention
    feed_forward: FeedForward


@dataclass(frozen=True)
class Head:
    norm: Tensor
    output: Linear  # its weight equals the embedding when the two are tied
    logit_scale: float = 1.0


PartKind = Literal["embedding", "attention", "feed_forward", "experts", "head"]


class Part(NamedTuple):
    """The unit of placement. Embedding and head have no layer."""

    layer: int | None
    kind: PartKind


EMBEDDING, HEAD = Part(None, "embedding"), Part(None, "head")
Block = Tensor | Attention | FeedForward | Head


@dataclass(frozen=True)
class ModelSpec:
    name: str
    architecture: str
    trained_context: int
    norm_epsilon: float  # every norm is an RMS norm
    embedding: Tensor
    layers: tuple[Layer, ...]
    head: Head
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what attention and feed-forward add to the hidden state
    norm_offset: float = 0.0  # added to the stored weights of every norm

    @property
    def hidden_size(self) -> int:
        return self.embedding.columns

    @property
    def vocabulary(self) -> int:
        return self.head.output.weight.rows

    @property
    def tied(self) -> bool:
        return self.head.output.weight == self.embedding

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(layer.attention.rope for layer in self.layers))

    @cached_property
    def parts(self) -> dict[Part, Block]:
        """Every part, in the order in which a token passes them."""
        parts: dict[Part, Block] = {EMBEDDING: self.embedding}
        for index, layer in enumerate(self.layers):
            parts[Part(index, "attention")] = layer.attention
            parts[Part(index, "experts" if layer.feed_forward.router else "feed_forward")] = (
                layer.feed_forward
            )
        return parts | {HEAD: self.head}


def tensors_of(node: object) -> Iterator[Tensor]:
    """The tensors that a part keeps on its device. Rope divisors are not among them."""
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, Linear | Router | Attention | FeedForward | Head):
        for field in fields(node):
            yield from tensors_of(getattr(node, field.name))
