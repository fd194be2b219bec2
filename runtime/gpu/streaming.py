"""Prefill of parts that live in RAM, on a GPU: their weights and KV arrive while earlier parts compute.

Consecutive operations whose weights fit a staging buffer together form a load. Loads alternate between
the two buffers. One buffer serves for KV and recurrent state, because a feed-forward runs between any two
layers that have them.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from placement.gpu_scratch import STAGED_KV, STAGING
from placement.memory import weight_buffer
from placement.plan import CPU, PAGE_TOKENS, Plan
from placement.step_layout import Rows
from runtime.decoder import Stage
from runtime.device import Accelerator, Guest, Lane
from runtime.gpu.operands import first_seen, weights_of
from runtime.operations import Attend, Operation, Recur
from runtime.step import Step


@dataclass
class Piece:
    """Operations that need the same things from RAM."""

    program: Any
    load: int | None  # None if the weights live on the GPU
    cache: int | None  # index of the KV or state that it needs staged


class Traffic(NamedTuple):
    """Runs of pages, or of slots of state."""

    read: list[range]
    written: list[range]


class Streamer:
    def __init__(self, plan: Plan, gpu: Accelerator, host_array: Callable[[str], np.ndarray]):
        buffers = {(device.name, b.name): b for device in plan.devices for b in device.buffers}
        self._plan, self._gpu, self._host_array, self._buffers = plan, gpu, host_array, buffers
        self._staging_bytes = buffers[plan.limits.stream_device or "", STAGING[0]].size_bytes
        self._loads: list[list[Guest]] = []
        self._last_pieces: dict[int, Piece] = {}
        self._users: list[Attend | Recur] = []  # by cache
        self._loaded: dict[int, Any] = {}  # marks, by load
        self._staged: Any = None
        self._traffic: dict[Hashable, Traffic] = {}  # of this step, by `_kind`

    def record(self, stages: Sequence[Stage]) -> list[Piece]:
        """Prepare a segment, whose parts live on the GPU or in RAM. Call it in the order of running."""
        placed = [
            (operation, *self._place(operation)) if self._plan.placement[stage.part] == CPU
            else (operation, None, None)
            for stage in stages
            for operation in stage.operations
        ]  # fmt: skip
        pieces = []
        for (load, cache), items in groupby(placed, key=lambda item: item[1:]):
            guests = [] if load is None else list(self._loads[load])
            if cache is not None:
                guests.append(Guest(self._buffers[CPU, _memory(self._users[cache])], STAGED_KV))
            pieces.append(Piece(self._gpu.record([item[0] for item in items], guests), load, cache))
            if load is not None:
                self._last_pieces[load] = pieces[-1]
        return pieces

    def begin(self, step: Step) -> None:
        """Start the first copies of a step. The compute lane holds no earlier step's work."""
        examples = {_kind(user): user for user in self._users}
        self._traffic = {kind: _traffic(user, step) for kind, user in examples.items()}
        self._upload(0)
        self._stage(0)
        self._upload(1)

    def submit(self, pieces: Sequence[Piece], step: Step) -> None:
        gpu = self._gpu
        for piece in pieces:
            if piece.load in self._loaded:
                gpu.hold(Lane.COMPUTE, self._loaded.pop(piece.load))
            if piece.cache is not None:
                gpu.hold(Lane.COMPUTE, self._staged)
            gpu.submit(piece.program, step)
            if piece.cache is not None:
                gpu.hold(Lane.KV, gpu.mark(Lane.COMPUTE))
                user = self._users[piece.cache]
                self._copy_pages(gpu.download, user, self._traffic[_kind(user)].written)
                self._stage(piece.cache + 1)
            if piece.load is not None and piece is self._last_pieces[piece.load]:
                gpu.hold(Lane.WEIGHTS, gpu.mark(Lane.COMPUTE))
                self._upload(piece.load + len(STAGING))

    def wait(self) -> None:
        """Return once the step's keys, values and state are back in RAM."""
        self._gpu.wait(Lane.KV)

    def _place(self, operation: Operation) -> tuple[int, int | None]:
        """Find room for an operation's weights and KV. Returns its load and its cache."""
        buffers = [weight_buffer(tensor) for tensor in weights_of(operation)]
        offset = sum(guest.buffer.aligned_bytes for guest in self._loads[-1]) if self._loads else 0
        if not self._loads or offset + sum(buffer.aligned_bytes for buffer in buffers) > self._staging_bytes:
            self._loads.append([])
            offset = 0
        load = len(self._loads) - 1
        for buffer in buffers:
            self._loads[load].append(Guest(buffer, STAGING[load % len(STAGING)], offset))
            offset += buffer.aligned_bytes
        if not isinstance(operation, Attend | Recur):
            return load, None
        self._users.append(operation)
        return load, len(self._users) - 1

    def _upload(self, load: int) -> None:
        if load < len(self._loads):
            for buffer, staging, offset_bytes in self._loads[load]:
                self._gpu.upload(staging, self._host_array(buffer.name), offset_bytes, Lane.WEIGHTS)
            self._loaded[load] = self._gpu.mark(Lane.WEIGHTS)

    def _stage(self, cache: int) -> None:
        if cache < len(self._users):
            user = self._users[cache]
            self._copy_pages(self._gpu.upload, user, self._traffic[_kind(user)].read)
            self._staged = self._gpu.mark(Lane.KV)

    def _copy_pages(self, copy: Callable[..., None], user: Attend | Recur, runs: Sequence[range]) -> None:
        """Pages and slots keep their numbers, so the step's tables hold for the staged copy too."""
        pages = self._host_array(_memory(user))
        for run in runs:
            copy(STAGED_KV, pages[run.start : run.stop], run.start * pages[0].nbytes, Lane.KV)


def _memory(user: Attend | Recur) -> str:
    return user.cache if isinstance(user, Attend) else user.state


def _kind(user: Attend | Recur) -> Hashable:
    """Equal for operations whose traffic is."""
    return (user.attention.window, bool(user.keys)) if isinstance(user, Attend) else None


def _traffic(user: Attend | Recur, step: Step) -> Traffic:
    if isinstance(user, Recur):
        slots = step.state_sources[: len(step.spans)], step.state_targets[: step.counts[Rows.TOKENS]]
        return Traffic(*(_runs(it[it >= 0].tolist()) for it in slots))
    read: list[int] = []
    written: list[int] = []
    for span, table in zip(
        step.spans, step.window_tables if user.attention.window else step.page_tables, strict=False
    ):
        pages = table[: -(-(span.position + len(span.tokens)) // PAGE_TOKENS)].tolist()
        read += pages[first_seen(user.attention, span.position) // PAGE_TOKENS :]
        written += pages[span.position // PAGE_TOKENS :] if user.keys else []
    return Traffic(_runs(read), _runs(written))


def _runs(pages: Iterable[int]) -> list[range]:
    groups = groupby(enumerate(sorted(set(pages))), key=lambda item: item[1] - item[0])
    return [range(run[0][1], run[-1][1] + 1) for run in (list(items) for _, items in groups)]
