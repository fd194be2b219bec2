"""Batches requests into steps. It has no thread of its own: whoever waits for a result runs the next step."""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Protocol

import numpy as np

from placement.plan import Limits
from probes.errors import OffloadError, UsageError
from runtime.pages import PagePool, PageTable
from runtime.requests import Request
from runtime.step import Span


class Runner(Protocol):
    def run(self, spans: Sequence[Span]) -> Iterator[np.ndarray]: ...

    def close(self) -> None: ...


class Scheduler:
    def __init__(self, runner: Runner, limits: Limits):
        self._runner: Runner | None = runner
        self._limits, self.pool = limits, PagePool(limits.pages)
        self._tables: dict[Request, PageTable] = {}  # in order of arrival
        self._turn = threading.Condition()  # guards the tables and the pool; not held while a step computes
        self._stepping = False

    def serve(self, request: Request, until: Callable[[], object]) -> None:
        """Run steps, or wait for other threads' steps, until the condition holds or the request is over."""
        with self._turn:
            while not until() and request.finish_reason is None:
                if self._runner is None:
                    raise UsageError("the model is closed")
                self._tables.setdefault(request, PageTable(self.pool))
                if self._stepping:
                    self._turn.wait()
                else:
                    self._step(self._runner)
        if request.error and not until():
            raise request.error

    def cancel(self, request: Request) -> None:
        with self._turn:
            request.finish_reason = request.finish_reason or "cancelled"
            if not self._stepping:
                self._retire()

    def forget_prefixes(self) -> None:
        with self._turn:
            self.pool.forget()

    def close(self) -> None:
        with self._turn:
            runner, self._runner = self._runner, None
            self._turn.wait_for(lambda: not self._stepping)
        if runner:
            runner.close()

    def _step(self, runner: Runner) -> None:
        self._stepping = True
        try:
            batch = self._schedule()
            self._turn.release()
            try:
                _deliver(batch, runner.run(list(batch.values())))
            finally:
                self._turn.acquire()
            for request, span in batch.items():
                self._tables[request].advance(request.tokens, span.position + len(span.tokens))
        finally:
            self._retire()
            self._stepping = False
            self._turn.notify_all()

    def _schedule(self) -> dict[Request, Span]:
        """The oldest requests that want to run, with the room in the step going first to those that need least."""
        active = [request for request in self._tables if not request.paused][: self._limits.parallel]
        for request in active:
            if not (table := self._tables[request]).pages:
                table.fork(request.tokens[: request.next_output])
                if request.cached_tokens is None:
                    request.cached_tokens = table.length
        batch, room = {}, self._limits.chunk
        for request in sorted(active, key=lambda it: len(it.tokens) - self._tables[it].length):
            table = self._tables[request]
            if count := min(room, len(request.tokens) - table.length):
                self._make_room(table, count, active)
                end, room = table.length + count, room - count
                outputs = max(0, end - request.next_output)
                batch[request] = Span(request.tokens[table.length : end], table.length, table.pages, outputs)
        return batch

    def _make_room(self, table: PageTable, tokens: int, active: list[Request]) -> None:
        """The pool holds the whole context for each active request, so only the others can be in the way."""
        for request, other in reversed(self._tables.items()):
            if table.missing_pages(tokens) > self.pool.available and request not in active:
                other.clear()
        table.reserve(tokens)

    def _retire(self) -> None:
        for request in list(self._tables):
            if request.finish_reason and (table := self._tables.pop(request, None)):
                table.clear()


def _deliver(batch: dict[Request, Span], slices: Iterator[np.ndarray]) -> None:
    owners = [request for request, span in batch.items() for _ in range(span.outputs)]
    for logits, request in zip(chain.from_iterable(slices), owners, strict=True):
        if request.finish_reason is None:
            try:
                request.receive(logits)
            except OffloadError as error:
                request.error, request.finish_reason = error, "cancelled"
            request.next_output += 1
