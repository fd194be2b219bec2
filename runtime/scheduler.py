"""Batches requests into steps. It has no thread of its own: whoever waits for a result runs the next step.

Requests get a place and pages in order of arrival. When pages run out, the newest gives up its own and later
computes them again, so the oldest always moves on.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple, Protocol

import numpy as np

from placement.plan import PAGE_TOKENS, Limits
from probes.errors import OffloadError, UsageError
from runtime.pacing import Pacer
from runtime.pages import PagePool, PageTable
from runtime.requests import Request
from runtime.step import Span


class Runner(Protocol):
    def run(self, spans: Sequence[Span]) -> Iterator[np.ndarray]: ...

    def close(self) -> None: ...


class RequestStatus(NamedTuple):
    state: Literal["waiting", "prefill", "decode", "paused"]
    prompt_tokens: int
    new_tokens: int
    held_tokens: int  # whose KV it has


class Status(NamedTuple):
    requests: tuple[RequestStatus, ...]  # oldest first
    pages: int
    held_pages: int  # the others are blank, or cached and free to take
    steps: int  # since loading
    preemptions: int


class Scheduler:
    def __init__(self, runner: Runner, limits: Limits, clock: Callable[[], float] = time.perf_counter):
        self._runner: Runner | None = runner
        self._limits, self.pool = limits, PagePool(limits.pages)
        self._pacer, self._clock = Pacer(limits.chunk), clock
        self._tables: dict[Request, PageTable] = {}  # in order of arrival
        self._running: list[Request] = []  # those with a place in the latest step
        self._lock = threading.RLock()  # guards all of this; not held while a step computes
        self._sleepers: dict[threading.Condition, Callable[[], object]] = {}  # and what each waits for
        self._stepping = False
        self._steps = self._preemptions = 0

    def serve(self, request: Request, until: Callable[[], object]) -> None:
        """Run steps, or wait for other threads' steps, until the condition holds or the request is over."""

        def is_served() -> object:
            return until() or request.finish_reason

        with self._lock:
            try:
                while not is_served():
                    if self._runner is None:
                        raise UsageError("the model is closed")
                    if request not in self._tables:
                        self._tables[request] = PageTable(self.pool)
                    if self._stepping:
                        self._sleep(is_served)
                    else:
                        self._step(self._runner)
            finally:
                self._wake()
        if request.error and not until():
            raise request.error

    def cancel(self, request: Request) -> None:
        """From any thread. The pages are free at once, or at the end of the step that is under way."""
        with self._lock:
            request.cancel()
            if not self._stepping:
                self._retire()
            self._wake()

    def status(self) -> Status:
        with self._lock:
            requests = tuple(self._status_of(*entry) for entry in list(self._tables.items()))
            pages = self._limits.pages
            return Status(requests, pages, pages - self.pool.available, self._steps, self._preemptions)

    def forget_prefixes(self) -> None:
        with self._lock:
            self.pool.forget()

    def close(self) -> None:
        with self._lock:
            runner, self._runner = self._runner, None
            while self._stepping:
                self._sleep(lambda: not self._stepping)
            self._wake()
        if runner:
            runner.close()

    def _sleep(self, until: Callable[[], object]) -> None:
        bell = threading.Condition(self._lock)
        try:
            self._sleepers[bell] = until
            bell.wait()
        finally:
            self._sleepers.pop(bell, None)

    def _wake(self) -> None:
        """Those who have what they wait for, and one more to run the next step. A long queue sleeps on."""
        needs_stepper = not self._stepping
        for bell, until in list(self._sleepers.items()):
            if until():
                bell.notify()
            elif needs_stepper:
                bell.notify()
                needs_stepper = False

    def _step(self, runner: Runner) -> None:
        try:
            self._stepping = True
            self._running = self._admit()
            decoding = [request for request in self._running if self._is_decoding(request)]
            batch, start = self._fill(decoding), self._clock()
            try:
                self._lock.release()
                _deliver(batch, runner.run(list(batch.values())))
            finally:
                self._lock.acquire()
            for request, span in batch.items():
                self._tables[request].advance(request.tokens, span.position + len(span.tokens))
            prompt_tokens = sum(len(span.tokens) for each, span in batch.items() if each not in decoding)
            self._pacer.record(len(decoding), prompt_tokens, self._clock() - start)
            self._steps += 1
        finally:
            self._stepping = False
            self._retire()
            self._wake()

    def _admit(self) -> list[Request]:
        """The oldest requests that want to run, as long as the pool has room for all that they have read."""
        running: list[Request] = []
        promised_pages = 0
        for request, table in self._tables.items():
            if request.paused or request.finish_reason:
                continue
            if len(running) == self._limits.parallel:
                break
            is_new = not table.pages
            if self._backlog(request) > PAGE_TOKENS and table.length == len(table.pages) * PAGE_TOKENS:
                table.fork(request.tokens[: request.next_output])  # others may have just read the same text
            promised_pages += table.missing_pages(self._backlog(request))
            spare_pages = len(running) if is_new else 0  # or the others' next pages would push it out again
            if not self._make_room(promised_pages + spare_pages, [*running, request]):
                if is_new:
                    table.clear()
                break
            running.append(request)
        return running

    def _make_room(self, pages: int, spared: list[Request]) -> bool:
        """Takes pages from requests that nobody reads, then from the newest."""
        if pages > self.pool.available:
            others = [request for request in reversed(self._tables) if request not in spared]
            for request in sorted(others, key=lambda it: not it.paused):
                if pages > self.pool.available and self._tables[request].pages:
                    self._tables[request].clear()
                    self._preemptions += 1
        return pages <= self.pool.available

    def _fill(self, decoding: list[Request]) -> dict[Request, Span]:
        """A token for each that decodes. Prompts share the rest: half for the oldest, then shortest first."""
        counts = dict.fromkeys(decoding, 1)
        if reading := [request for request in self._running if request not in counts]:
            room = self._limits.chunk - len(decoding)
            room = min(room, self._pacer.share) if decoding else room
            counts[reading[0]] = min(-(-room // 2), self._backlog(reading[0]))
            room -= counts[reading[0]]
            for request in sorted(reading, key=self._backlog):
                more = min(room, self._backlog(request) - counts.get(request, 0))
                counts[request], room = counts.get(request, 0) + more, room - more
        return {request: self._span(request, count) for request, count in counts.items() if count}

    def _span(self, request: Request, count: int) -> Span:
        table = self._tables[request]
        if request.cached_tokens is None:
            request.cached_tokens = table.length
        table.reserve(count)
        end = table.length + count
        outputs = max(0, end - request.next_output)
        return Span(request.tokens[table.length : end], table.length, table.pages, outputs)

    def _backlog(self, request: Request) -> int:
        """Its tokens that are not in the cache."""
        return len(request.tokens) - self._tables[request].length

    def _is_decoding(self, request: Request) -> bool:
        return len(request.tokens) > request.prompt_tokens and self._backlog(request) == 1

    def _status_of(self, request: Request, table: PageTable) -> RequestStatus:
        counts = request.prompt_tokens, len(request.tokens) - request.prompt_tokens, table.length
        if request.paused:
            return RequestStatus("paused", *counts)
        if request not in self._running:
            return RequestStatus("waiting", *counts)
        return RequestStatus("decode" if table.length >= request.prompt_tokens else "prefill", *counts)

    def _retire(self) -> None:
        for request in list(self._tables):
            if request.finish_reason and (table := self._tables.pop(request, None)):
                table.clear()
        self._running = [request for request in self._running if request in self._tables]


def _deliver(batch: dict[Request, Span], slices: Iterator[np.ndarray]) -> None:
    owners = [request for request, span in batch.items() for _ in range(span.outputs)]
    for logits, request in zip(chain.from_iterable(slices), owners, strict=True):
        if request.finish_reason is None:
            try:
                request.receive(logits)
            except OffloadError as error:
                request.error = error
                request.cancel()
