"""Chooses each token's experts, and lists each expert's tokens."""

import numpy as np

from runtime.cpu.addresses import Record, float32s, int32s
from runtime.cpu.compiler import inline
from runtime.cpu.team import PREPARE

ROUTE = Record("count scores experts used normalized ids weights")
_route = ROUTE.at


def route_rows(record: int, first: int, last: int, _scratch: int) -> int:
    route = _route(record)
    if first == PREPARE:
        return int32s(route.count)[0]
    for row in range(first, last):
        scores = float32s(route.scores + 4 * row * route.experts)
        ids, weights = (
            int32s(route.ids + 4 * row * route.used),
            float32s(route.weights + 4 * row * route.used),
        )
        for expert in range(route.experts):  # insertion into the best so far
            rank = min(expert, route.used)
            while rank and scores[expert] > scores[ids[rank - 1]]:
                if rank < route.used:
                    ids[rank] = ids[rank - 1]
                rank -= 1
            if rank < route.used:
                ids[rank] = expert
        best, mass = scores[ids[0]], np.float32(0)
        for index in range(route.used if route.normalized else route.experts):
            mass += np.exp(scores[ids[index] if route.normalized else index] - best)
        for rank in range(route.used):
            weights[rank] = np.exp(scores[ids[rank]] - best) / mass
    return 0


@inline
def group_by_expert(groups_address: int, ids_address: int, slots: int, experts: int) -> int:
    """Fill `groups`: a count; (expert, first, last) for each expert in use; then slots in the order of groups.

    A slot is token * used + rank. One whose id is negative is left out.
    """
    groups, ids = int32s(groups_address), int32s(ids_address)
    for expert in range(experts):
        groups[3 * expert + 3] = 0
    for slot in range(slots):
        if ids[slot] >= 0:
            groups[3 * ids[slot] + 3] += 1
    start = 3 * experts + 1
    for expert in range(experts):
        size = groups[3 * expert + 3]
        groups[3 * expert + 2] = groups[3 * expert + 3] = start
        start += size
    for slot in range(slots):
        if ids[slot] >= 0:
            groups[groups[3 * ids[slot] + 3]] = slot
            groups[3 * ids[slot] + 3] += 1
    count = 0
    for expert in range(experts):
        start, end = groups[3 * expert + 2], groups[3 * expert + 3]
        if start < end:
            groups[3 * count + 1], groups[3 * count + 2], groups[3 * count + 3] = expert, start, end
            count += 1
    groups[0] = count
    return count
