"""Chooses a token's experts. Every tensor is [group][expert of the group], padded to powers of two."""

import triton
import triton.language as tl

NOWHERE = tl.constexpr(1 << 30)  # the index of padding


@triton.jit
def _ranks(merit: tl.tensor, index: tl.tensor, WANTED: tl.constexpr) -> tl.tensor:
    """The places of the highest merits, of equals the lower index first. The rest get WANTED."""
    merit = tl.where(merit == merit, merit, -float("inf"))  # even NaN must give an id inside the stack
    rank = tl.full(merit.shape, WANTED, tl.int32)
    for place in range(WANTED):
        free = (rank == WANTED) & (index != NOWHERE)
        best = tl.max(tl.where(free, merit, -float("inf")))
        rank = tl.where(index == tl.min(tl.where(free & (merit == best), index, NOWHERE)), place, rank)
    return rank


@triton.jit(do_not_specialize=["count_word"])
def route(
    step: tl.tensor,
    count_word: tl.int32,
    scores: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    USED: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS_USED: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """Grid: rows."""
    row = tl.program_id(0)
    if row >= tl.load(step + count_word):
        return
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    expert, real = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    merit = tl.load(scores + row * (GROUPS * SIZE) + expert, real, -float("inf"))
    if SIGMOID:
        share = tl.sigmoid(merit)
        merit = share if choice_bias is None else share + tl.load(choice_bias + expert, real)
        merit = tl.where(real, merit, -float("inf"))
    else:
        share = tl.exp(merit - tl.max(merit))
        share /= tl.sum(share)
    if GROUPS_USED < GROUPS:
        best = tl.max(merit, 1, keep_dims=True)
        if SIZE > 1:
            leader = tl.min(tl.where(merit == best, member, NOWHERE), 1, keep_dims=True)
            best += tl.max(tl.where(member == leader, -float("inf"), merit), 1, keep_dims=True)
        real &= _ranks(best, tl.where(group < GROUPS, group, NOWHERE), GROUPS_USED) < GROUPS_USED
    rank = _ranks(merit, tl.where(real, expert, NOWHERE), USED)
    chosen = rank < USED
    if NORMALIZED:
        share /= tl.sum(tl.where(chosen, share, 0.0)) + 1e-20
    if expert_scales is not None:
        share *= tl.load(expert_scales + expert, chosen)
    tl.store(ids + row * USED + rank, expert, chosen)
    tl.store(weights + row * USED + rank, share, chosen)
