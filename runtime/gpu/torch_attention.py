"""Paged attention in plain torch, in slices that stay within a number of bytes."""

from collections.abc import Iterator

import torch

from placement.plan import PAGE_TOKENS
from placement.spec import Attention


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


def append(
    cache: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, pages: torch.Tensor, slots: torch.Tensor
) -> None:
    """Store [token, kv head, dimension] at each token's page and slot."""
    cache[:, :, 0].unflatten(-1, (PAGE_TOKENS, -1)).permute(0, 2, 1, 3)[pages, slots] = values.half()
    cache[:, :, 1].unflatten(-1, (-1, PAGE_TOKENS)).permute(0, 3, 1, 2)[pages, slots] = keys.half()


def attend(
    queries: torch.Tensor,
    position: int,
    cache: torch.Tensor,
    page_table: torch.Tensor,
    block: Attention,
    room_bytes: int,
) -> torch.Tensor:
    """Attend consecutive [token, head, dimension] of one sequence, the first of them at `position`."""
    tokens, group, device = len(queries), block.heads // block.kv_heads, queries.device
    end = position + tokens
    # [kv head, token and head of the group, dimension]
    grouped = queries.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2) * block.scale
    own_positions = torch.arange(position, end, device=device).repeat_interleave(group)[:, None]
    highest = grouped.new_full((*grouped.shape[:2], 1), -torch.inf)
    total, summed = torch.zeros_like(highest), torch.zeros_like(grouped)

    def add(pages: slice) -> torch.Tensor:
        """Fold some pages into a running softmax, and return its new highest scores."""
        first = pages.start * PAGE_TOKENS
        seen = min(end, pages.stop * PAGE_TOKENS) - first  # the slots past these were never written
        keys = cache[:, :, 1][page_table[pages]].unflatten(-1, (-1, PAGE_TOKENS))
        scores = grouped @ keys.permute(1, 2, 0, 3).flatten(2)[..., :seen].float()
        del keys
        scores.masked_fill_(torch.arange(first, first + seen, device=device) > own_positions, -torch.inf)
        raised = torch.maximum(highest, scores.amax(-1, keepdim=True))
        fade = (highest - raised).exp_()
        total.mul_(fade).add_(scores.sub_(raised).exp_().sum(-1, keepdim=True))
        values = cache[:, :, 0][page_table[pages]].unflatten(-1, (PAGE_TOKENS, -1))
        summed.mul_(fade).baddbmm_(scores, values.transpose(0, 1).flatten(1, 2)[:, :seen].float())
        return raised

    page_bytes = PAGE_TOKENS * (8 * block.kv_heads * block.head_size + 5 * tokens * block.heads + 8)
    for pages in slices(-(-end // PAGE_TOKENS), page_bytes, room_bytes):
        highest = add(pages)
    return summed.div_(total).unflatten(1, (tokens, group)).transpose(0, 1).flatten(1, 2)
