"""The gated delta rule in plain torch, for the tokens that one sequence has in a step. See `Recur`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.nn import functional

from placement.spec import DeltaRule
from runtime.gpu.torch_attention import slices

CHUNK_TOKENS = 64
RECURRENT_TOKENS = 3  # so few are cheaper one by one


class Slots(NamedTuple):
    state: torch.Tensor  # [slot][DeltaRule.state_floats]
    source: int  # -1 for zeros
    targets: Mapping[int, int]  # by token, in order


def convolve(
    rule: DeltaRule, inputs: torch.Tensor, taps: torch.Tensor, slots: Slots, out: torch.Tensor
) -> None:
    held, tokens = rule.taps - 1, len(inputs)
    histories = slots.state[:, rule.state_floats - held * rule.channels :].unflatten(1, (held, rule.channels))
    earlier = _starting(histories, slots.source)
    torch.mul(inputs, taps[held], out=out)
    for tap, back in enumerate(range(held, 0, -1)):
        out[:back].addcmul_(earlier[tap:][:tokens], taps[tap])
        out[back:].addcmul_(inputs[:-back], taps[tap])
    functional.silu(out, inplace=True)
    for token, slot in slots.targets.items():
        torch.cat([earlier[token + 1 :], inputs[max(0, token + 1 - held) : token + 1]], out=histories[slot])


def recur(
    rule: DeltaRule,
    epsilon: float,
    convolved: torch.Tensor,
    decay_terms: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    strengths: torch.Tensor,
    slots: Slots,
    out: torch.Tensor,
    room_bytes: int,
) -> None:
    """`decay_terms` are the tokens' decays, their bias and their scale."""
    key_size, value_size, (decays, bias, scale) = rule.key_size, rule.value_size, decay_terms
    split, matrix_floats = 2 * rule.key_heads * key_size, key_size * value_size
    queries_and_keys = convolved[:, :split].unflatten(1, (2, rule.key_heads, key_size)).permute(1, 2, 0, 3)
    values = convolved[:, split:].unflatten(1, (rule.heads, value_size)).transpose(0, 1)
    matrices = slots.state[:, : rule.heads * matrix_floats].unflatten(1, (rule.heads, key_size, value_size))
    numbers = torch.arange(rule.heads, device=out.device)
    key_heads = numbers % rule.key_heads if rule.tiled else numbers // (rule.heads // rule.key_heads)

    token_floats = 4 * (key_size + value_size + CHUNK_TOKENS)  # of one head's temporaries
    chunk = max(1, min(CHUNK_TOKENS, len(out), (room_bytes // 4 - matrix_floats) // token_floats))
    for heads in slices(rule.heads, 4 * (matrix_floats + chunk * token_floats), room_bytes):
        state = _starting(matrices[:, heads], slots.source)
        for run in _runs(len(out), chunk, slots):
            pair = queries_and_keys[:, :, run].index_select(1, key_heads[heads])
            queries, keys = pair.mul_(pair.square().sum(-1, keepdim=True).add_(epsilon).rsqrt_())
            log_decays = functional.softplus(decays[run, heads] + bias[heads]).mul_(scale[heads])
            advance = _advance_one if run.stop - run.start == 1 else _advance_chunk
            terms = (it.T[..., None] for it in (log_decays, strengths[run, heads].sigmoid()))
            results = advance(state, queries, keys, values[heads, run], *terms)
            torch.mul(results.transpose(0, 1), key_size**-0.5, out=out[run, heads])
            if run.stop - 1 in slots.targets:
                matrices[slots.targets[run.stop - 1], heads] = state
            del pair, queries, keys, results
        del state


def _starting(states: torch.Tensor, source: int) -> torch.Tensor:
    """A copy, since a target may be the source."""
    return states[source].clone() if source >= 0 else states.new_zeros(states.shape[1:])


def _runs(tokens: int, chunk: int, slots: Slots) -> Iterator[slice]:
    """Runs of at most `chunk` tokens, such that every token with a target ends one."""
    first = 0
    for end in (*(token + 1 for token in slots.targets), tokens):
        while first < end:
            count = min(chunk, end - first) if end - first > RECURRENT_TOKENS else 1
            yield slice(first, first + count)
            first += count


# Both forms take [head, token, item], and update a state of [head, key dimension, value dimension].


def _advance_one(
    state: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decays: torch.Tensor,
    strengths: torch.Tensor,
) -> torch.Tensor:
    state *= log_decays.exp()
    state.addcmul_(keys.mT, torch.baddbmm(values, keys, state, alpha=-1).mul_(strengths))
    return queries @ state


def _advance_chunk(
    state: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decays: torch.Tensor,
    strengths: torch.Tensor,
) -> torch.Tensor:
    """Each token's change to the state is linear in the earlier tokens' changes: a triangular system."""
    logs = log_decays.cumsum(1)
    since_start, between = logs.exp(), (logs - logs.mT).clamp_(max=0).exp_().tril_()
    overlaps = (keys @ keys.mT).mul_(between).mul_(strengths)
    surprises = (keys @ state).mul_(-since_start).add_(values).mul_(strengths)
    changes = torch.linalg.solve_triangular(overlaps, surprises, upper=False, unitriangular=True)
    results = (queries @ state).mul_(since_start).baddbmm_((queries @ keys.mT).mul_(between), changes)
    state.mul_(since_start[:, -1:]).baddbmm_(keys.mT * between[:, -1:], changes)
    return results
