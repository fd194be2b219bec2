"""Prefill of parts that live in RAM, on a GPU: their weights and KV arrive while earlier parts compute.

Consecutive operations whose weights fit a staging buffer together form a load. Loads alternate between
the two buffers. One buffer serves for KV, because a feed-forward runs between any two attentions.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from placement.gpu_scratch import STAGED_KV, STAGING
from placement.memory import weight_buffer
from placement.plan import CPU, PAGE_TOKENS, Plan
from runtime.decoder import Stage
from runtime.device import Accelerator, Guest, Lane
from runtime.gpu.operands import weights_of
from runtime.operations import Attend, Operation
from runtime.step import Step


@dataclass
class Piece:
    """Operations that need the same things from RAM."""

    program: Any
    load: int | None  # None if the weights live on the GPU
    cache: int | None  # index of the KV that it needs staged


class Streamer:
    def __init__(self, plan: Plan, gpu: Accelerator, host_array: Callable[[str], np.ndarray]):
        buffers = {(device.name, b.name): b for device in plan.devices for b in device.buffers}
        self._plan, self._gpu, self._host_array, self._buffers = plan, gpu, host_array, buffers
        self._staging_bytes = buffers[plan.limits.stream_device or "", STAGING[0]].size_bytes
        self._loads: list[list[Guest]] = []
        self._last_pieces: dict[int, Piece] = {}
        self._caches: list[str] = []
        self._loaded: dict[int, Any] = {}  # marks, by load
        self._staged: Any = None
        self._read_pages: list[range] = []
        self._written_pages: list[range] = []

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
                guests.append(Guest(self._buffers[CPU, self._caches[cache]], STAGED_KV))
            pieces.append(Piece(self._gpu.record([item[0] for item in items], guests), load, cache))
            if load is not None:
                self._last_pieces[load] = pieces[-1]
        return pieces

    def begin(self, step: Step) -> None:
        """Start the first copies of a step. The compute lane holds no earlier step's work."""
        ends = [-(-(span.position + len(span.tokens)) // PAGE_TOKENS) for span in step.spans]
        used = [span.pages[:end] for span, end in zip(step.spans, ends, strict=True)]
        self._read_pages = list(_runs(page for pages in used for page in pages))
        fresh = (pages[span.position // PAGE_TOKENS :] for span, pages in zip(step.spans, used, strict=True))
        self._written_pages = list(_runs(page for pages in fresh for page in pages))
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
                self._copy_pages(gpu.download, piece.cache, self._written_pages)
                self._stage(piece.cache + 1)
            if piece.load is not None and piece is self._last_pieces[piece.load]:
                gpu.hold(Lane.WEIGHTS, gpu.mark(Lane.COMPUTE))
                self._upload(piece.load + len(STAGING))

    def wait(self) -> None:
        """Return once the step's keys and values are back in RAM."""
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
        if not isinstance(operation, Attend):
            return load, None
        self._caches.append(operation.cache)
        return load, len(self._caches) - 1

    def _upload(self, load: int) -> None:
        if load < len(self._loads):
            for buffer, staging, offset_bytes in self._loads[load]:
                self._gpu.upload(staging, self._host_array(buffer.name), offset_bytes, Lane.WEIGHTS)
            self._loaded[load] = self._gpu.mark(Lane.WEIGHTS)

    def _stage(self, cache: int) -> None:
        if cache < len(self._caches):
            self._copy_pages(self._gpu.upload, cache, self._read_pages)
            self._staged = self._gpu.mark(Lane.KV)

    def _copy_pages(self, copy: Callable[..., None], cache: int, runs: Sequence[range]) -> None:
        """Pages keep their numbers, so the step's page tables hold for the staged copy too."""
        pages = self._host_array(self._caches[cache])
        for run in runs:
            copy(STAGED_KV, pages[run.start : run.stop], run.start * pages[0].nbytes, Lane.KV)


def _runs(pages: Iterable[int]) -> Iterator[range]:
    for _, items in groupby(enumerate(sorted(set(pages))), key=lambda item: item[1] - item[0]):
        run = [page for _, page in items]
        yield range(run[0], run[-1] + 1)
