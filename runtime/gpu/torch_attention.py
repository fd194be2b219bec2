"""Paged attention in plain torch, in slices that stay within a number of bytes."""

from collections.abc import Iterator

import torch

from placement.plan import PAGE_TOKENS
from placement.spec import Attention
from runtime.gpu.operands import first_seen
from runtime.gpu.torch_pages import Half

_UNSEEN = -1e30  # the highest score of a query that has met no key yet


def slices(count: int, item_bytes: int, room_bytes: int) -> Iterator[slice]:
    """Cover `count` items with slices that fit the room, or hold a single item."""
    size = max(1, room_bytes // item_bytes)
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float, out: torch.Tensor) -> None:
    torch.mul(x, x.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_(), out=out).mul_(weight)


def rotate(heads: torch.Tensor, block: Attention, rotations: torch.Tensor) -> None:
    """Rotate [token, head, dimension] in place by [token, (cosines, sines), pair]."""
    pairs = len(block.rope.frequencies)
    cosines, sines = rotations[:, None, 0, :pairs], rotations[:, None, 1, :pairs]
    if block.rope.interleaved:
        first, second = heads[..., 0 : 2 * pairs : 2], heads[..., 1 : 2 * pairs : 2]
    else:
        first, second = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    carried = first * sines
    first.mul_(cosines).sub_(second * sines)
    second.mul_(cosines).add_(carried)


def attend(
    queries: torch.Tensor,
    latent_queries: torch.Tensor | None,
    position: int,
    cache: tuple[Half, Half],
    page_table: torch.Tensor,
    block: Attention,
    sinks: torch.Tensor | None,
    room_bytes: int,
) -> torch.Tensor:
    """Attend consecutive [token, head, dimension] of one sequence, the first of them at `position`."""
    tokens, group, device = len(queries), block.heads // block.kv_heads, queries.device
    start, end = first_seen(block, position), position + tokens

    def grouped(heads: torch.Tensor) -> torch.Tensor:
        """[kv head, token and head of the group, dimension]"""
        return heads.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)

    queries, latent = grouped(queries), None if latent_queries is None else grouped(latent_queries)
    own_positions = torch.arange(position, end, device=device).repeat_interleave(group)[:, None]
    shape = block.kv_heads, tokens * group
    highest = (
        queries.new_full((*shape, 1), _UNSEEN)
        if sinks is None
        else grouped(sinks.expand(tokens, -1)[..., None])
    )
    total, summed = (
        queries.new_full((*shape, 1), sinks is not None),
        queries.new_zeros((*shape, block.value_size)),
    )

    def add(pages: range) -> torch.Tensor:
        """Fold some pages into a running softmax, and return its new highest scores."""
        first, last = max(start, pages.start * PAGE_TOKENS), min(end, pages.stop * PAGE_TOKENS)
        seen = slice(first % PAGE_TOKENS, last - pages.start * PAGE_TOKENS)  # other slots may hold anything
        numbers = page_table[pages.start : pages.stop]
        scores = queries @ cache[0].read(numbers)[:, seen].mT
        values = cache[1].read(numbers)[:, seen]
        if latent is not None:
            scores.baddbmm_(latent, values.mT)
        positions = torch.arange(first, last, device=device)
        scores.mul_(block.scale).masked_fill_(positions > own_positions, -torch.inf)
        if block.window:
            scores.masked_fill_(positions <= own_positions - block.window, -torch.inf)
        raised = torch.maximum(highest, scores.amax(-1, keepdim=True))
        fade = (highest - raised).exp_()
        total.mul_(fade).add_(scores.sub_(raised).exp_().sum(-1, keepdim=True))
        summed.mul_(fade).baddbmm_(scores, values)
        return raised

    pages = range(start // PAGE_TOKENS, -(-end // PAGE_TOKENS))
    head_bytes = 9 * max(block.head_size, block.value_size)
    page_bytes = PAGE_TOKENS * (block.kv_heads * head_bytes + 5 * tokens * block.heads + 8)
    for some in slices(len(pages), page_bytes, room_bytes):
        highest = add(pages[some])
    return summed.div_(total).unflatten(1, (tokens, group)).transpose(0, 1).flatten(1, 2)
