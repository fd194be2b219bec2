"""The placements that the search considers.

The parts are lined up in lanes. The CPU takes the start of every lane, and each GPU in turn takes the next
stretch of every lane. With a lane for each part that is every possible placement; fewer lanes make fewer
placements. A model gets the finest lanes that stay under a limit of work, and several coarse arrangements
besides. None of this depends on a memory budget, which is why more memory never gives a slower plan.
"""

from collections.abc import Hashable, Iterable
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from placement.spec import Attention, ModelSpec, tensors_of
from placement.work import shape_of

MOST_STRETCHES = 150_000

Bundle = tuple[int, ...]  # indices into spec.parts, of parts that stay together
Lanes = tuple[tuple[Bundle, ...], ...]  # a part that is in no lane stays on the CPU
Indices = NDArray[np.intp]


class Stretches(NamedTuple):
    """Sets of parts that a GPU might take: each lies between two cuts."""

    start: Indices
    end: Indices
    runs: Indices  # of parts that are consecutive in the model


class Cuts:
    """Every way to cut all lanes once. Cut 0 has nothing before it, and the last cut everything."""

    def __init__(self, lanes: Lanes, part_count: int):
        self._before = []  # for each lane, bool [position][part]
        for lane in lanes:
            before = np.zeros((len(lane) + 1, part_count), bool)
            for position, bundle in enumerate(lane):
                before[position + 1 :, bundle] = True
            self._before.append(before)
        self.count = prod(len(before) for before in self._before)
        self.unlaned = ~self.parts_before(self.count - 1)

    def parts_before(self, cut: int) -> NDArray[np.bool_]:
        positions = np.unravel_index(cut, [len(before) for before in self._before])
        return np.any([before[at] for before, at in zip(self._before, positions, strict=True)], axis=0)

    def sum_before(self, values: NDArray) -> NDArray:
        """For each cut, the sum of `values` over the parts before it."""
        return reduce(np.add.outer, [before @ values for before in self._before]).ravel()

    def stretches(self, gpus: int, part_bytes: NDArray[np.float64], most_bytes: int) -> Stretches:
        """The stretches that might be used when no GPU holds more than `most_bytes`."""
        start = end = np.zeros(1, np.intp)
        for size in map(len, self._before):
            first, last = np.triu_indices(size) if gpus > 1 else (np.arange(size), np.full(size, size - 1))
            start, end = np.add.outer(start * size, first).ravel(), np.add.outer(end * size, last).ravel()
        bytes_before = self.sum_before(part_bytes)
        followable = bytes_before[-1] - bytes_before <= (gpus - 1) * most_bytes
        start, end = start[followable[end]], end[followable[end]]
        small = bytes_before[end] - bytes_before[start] <= most_bytes
        return Stretches(start[small], end[small], self._runs(start[small], end[small]))

    def _runs(self, start: Indices, end: Indices) -> Indices:
        """Counts the parts whose predecessor is elsewhere, in bit sets of 63 parts that overlap by one."""
        runs, parts = np.zeros(len(start), np.intp), np.arange(len(self.unlaned))
        for first in range(0, len(parts), 62):
            bit = parts - first + 1  # bit 0 is the predecessor of the first part counted
            before = self.sum_before(np.where((bit >= 0) & (bit <= 62), 1 << bit.clip(0, 62), 0))
            held = before[end] - before[start]
            runs += np.bitwise_count((held >> 1) & ~held)
        return runs


def arrangements(spec: ModelSpec, gpus: int) -> list[Lanes]:
    """The lanes to try for this many GPUs."""
    return [_with_shared_caches(spec, lanes) for lanes in _arrangements(spec, gpus)]


def _arrangements(spec: ModelSpec, gpus: int) -> list[Lanes]:
    head = (_head_bundle(spec),)
    layer_parts = range(1, len(spec.parts) - 1)
    attention, feed_forward = _singly(layer_parts[::2]), _singly(layer_parts[1::2])

    def affordable(lanes: Lanes) -> bool:
        sizes = (len(lane) + 1 for lane in lanes)
        return prod(size * (size + 1) // 2 if gpus > 1 else size for size in sizes) <= MOST_STRETCHES

    every_part = (*((bundle,) for bundle in _singly(layer_parts)), head)
    if affordable(every_part):
        return [every_part]
    by_shape: dict[Hashable, list[int]] = {}
    for index, block in list(enumerate(spec.parts.values()))[1:-1]:
        by_shape.setdefault(shape_of(block), []).append(index)
    largest_first = tuple(sorted(feed_forward, key=lambda bundle: -_feed_forward_bytes(spec, bundle[0])))
    chosen: list[Lanes] = [(*map(_singly, by_shape.values()), head), (largest_first, attention, head)]
    chosen = list(filter(affordable, chosen))
    # Attention is the smaller part, so it is the one to bundle when two full lanes are too many.
    options = (_bundled(layer_parts[::2], count) for count in range(len(attention), 0, -1))
    bundled = next(
        (lane for lane in options if affordable((lane, feed_forward, head))), (tuple(layer_parts[::2]),)
    )
    chosen += [(bundled, feed_forward, head), (bundled[::-1], feed_forward[::-1], head)]
    if bundled != attention:
        # Single lanes cut finely: in the model's order, as a whole-layer split does, or one kind first.
        chains = (_singly(layer_parts), _singly(layer_parts[::-1]), feed_forward + attention)
        chosen += [(chain, head) for chain in chains]
    return chosen


def last_layers(spec: ModelSpec, count: int) -> Lanes:
    """One lane of the last `count` whole layers, and of the head if `count` is more than there are."""
    layers = len(spec.layers)
    lane = [(2 * layer + 1, 2 * layer + 2) for layer in range(max(layers - count, 0), layers)]
    return _with_shared_caches(spec, ((*lane, _head_bundle(spec)) if count > layers else tuple(lane),))


def _with_shared_caches(spec: ModelSpec, lanes: Lanes) -> Lanes:
    """Attention that reads another layer's KV goes where that layer's does, be that in no lane."""
    owners = {
        index: 2 * block.cache_layer + 1
        for index, block in enumerate(spec.parts.values())
        if isinstance(block, Attention) and block.cache_layer is not None
    }

    def rebound(bundle: Bundle) -> Bundle:
        readers = (index for index, owner in owners.items() if owner in bundle)
        return (*(index for index in bundle if index not in owners), *readers)

    return tuple(tuple(filter(None, map(rebound, lane))) for lane in lanes)


def _head_bundle(spec: ModelSpec) -> Bundle:
    """A tied embedding is the head's own weight. Any other is only looked up, and stays in RAM."""
    head = len(spec.parts) - 1
    return (0, head) if spec.tied else (head,)


def _singly(indices: Iterable[int]) -> tuple[Bundle, ...]:
    return tuple((index,) for index in indices)


def _bundled(indices: range, count: int) -> tuple[Bundle, ...]:
    return tuple(tuple(bundle.tolist()) for bundle in np.array_split(np.array(indices), count))


def _feed_forward_bytes(spec: ModelSpec, index: int) -> int:
    return sum(tensor.packed_bytes for tensor in tensors_of(spec.layers[(index - 1) // 2].feed_forward))
