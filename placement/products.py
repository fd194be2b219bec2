"""The matrix products of a part, and the activation buffer that each reads."""

from collections.abc import Iterator
from typing import NamedTuple

from placement.spec import Attention, Block, DeltaRule, FeedForward, Head, Linear, Tensor


class Product(NamedTuple):
    x: str
    weight: Tensor
    inputs: int = 1  # rows of x for each token, of weight.columns each
    matrices: int = 1  # of a stack, that each token meets


def products_of(block: Block) -> Iterator[Product]:
    """The last layer's "hidden" stands for its "outputs"."""
    match block:
        case Attention(latent=None):
            yield from _reading("normed", block.query, block.key, block.value, block.gate)
            yield from _reading("attended", block.output)
        case Attention(latent=latent) if latent:
            yield from _reading("normed", latent.query_down, block.key, block.value)
            source = "low_queries" if latent.query_down else "normed"
            yield from _reading(source, block.query, latent.content_query)
            yield Product("content_queries", latent.key_up, block.heads, block.heads)
            yield Product("attended", latent.value_up, block.heads, block.heads)
            yield from _reading("expanded", block.output)
        case DeltaRule():
            yield from _reading("normed", block.inputs, block.gate, block.decay, block.strength)
            yield from _reading("attended", block.output)
        case FeedForward():
            yield from _feed_forward(block)
        case Head():
            yield from _reading("normed", block.output)


def _feed_forward(block: FeedForward) -> Iterator[Product]:
    if shared := block.shared:
        yield from _reading("normed", shared.gate, shared.up, shared.weighting)
        yield from _reading("gated", shared.down)
    if router := block.router:
        yield from _reading("normed", router.scores)
        yield from (Product("normed", it.weight, 1, router.used) for it in (block.gate, block.up))
        yield Product("expert_gated", block.down.weight, router.used, router.used)
    else:
        yield from _reading("normed", block.gate, block.up)
        yield from _reading("gated", block.down)
    if own := block.layer_embedding:
        yield from _reading("embedded", own.projection)
        yield from _reading("hidden", own.gate)
        yield from _reading("gates", own.output)


def _reading(x: str, *linears: Linear | None) -> Iterator[Product]:
    return (Product(x, linear.weight) for linear in linears if linear)
