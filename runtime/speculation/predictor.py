"""The model's own MTP block, as a drafter.

It reads each token beside the hidden state that chose it. The model works those out only for tokens whose
logits are wanted, so the block sees the end of the prompt and the answer; the states carry the rest.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np

from placement.memory import predictor_limits
from placement.plan import Limits
from runtime.requests import Completion, Request
from runtime.speculation.drafter import Drafter, Guesses
from runtime.step import Span

RECENT_TOKENS = 128


class Predicting(Protocol):
    def hidden(self) -> np.ndarray: ...

    def predict(self, spans: Sequence[Span], hidden: np.ndarray, own: bool) -> Iterator[np.ndarray]: ...


@dataclass
class _Trail:
    pages: range
    recent: deque[tuple[int, np.ndarray]]  # a token, and the hidden state that chose it
    request_tokens: int = 0  # when the last of those was made
    unread: int = 0  # of `recent`
    length: int = 0  # tokens in the pages, guesses aside
    steps: int = 0  # in this round
    own_hidden: np.ndarray | None = None  # the block's, from the last of those steps


class Predictor(Drafter):
    def __init__(self, executor: Predicting, limits: Limits):
        self._executor, self._limits = executor, predictor_limits(limits)
        self.sequences = self._limits.parallel
        self.prompt_outputs = min(RECENT_TOKENS, limits.chunk // self.sequences, -(-limits.context // 2))
        self._trails: dict[Request, _Trail] = {}

    def backlog(self, request: Completion) -> int:
        return 0  # what it has not read fits in one step of one layer

    def catch_up(self, request: Completion) -> None:
        trail = self._trails.get(request)
        if trail and trail.length + trail.unread + self._limits.draft_tokens > self._limits.context:
            trail.length, trail.unread = 0, len(trail.recent)

    def can_follow(self, request: Completion, guesses: Sequence[int]) -> bool:
        trail = self._trails.get(request)
        if not trail or trail.request_tokens != len(request.tokens) or trail.steps != len(guesses):
            return False
        return (
            bool(guesses or trail.unread)
            and trail.length + trail.unread + len(guesses) <= self._limits.context
        )

    def logits(self, guesses: Guesses) -> Iterator[np.ndarray]:
        spans, hidden, own = [], [], any(guesses.values())
        for request, supposed in guesses.items():
            trail = self._trails[request]
            if own:
                spans.append(Span(supposed[-1:], trail.length + trail.steps - 1, trail.pages))
                hidden.append(trail.own_hidden)
            else:
                tokens, states = zip(*list(trail.recent)[-trail.unread :], strict=True)
                spans.append(Span(tokens, trail.length, trail.pages))
                hidden += states
                trail.length, trail.unread = trail.length + trail.unread, 0
            trail.steps += 1
        yield from chain.from_iterable(self._executor.predict(spans, np.array(hidden), own))
        for request, state in zip(guesses, self._executor.hidden(), strict=True):
            self._trails[request].own_hidden = state

    def settle(self, batch: Mapping[Request, Span]) -> None:
        if len(batch) > self.sequences or not any(span.outputs for span in batch.values()):
            return
        states = iter(self._executor.hidden())
        for request, span in batch.items():
            first = span.position + len(span.tokens) - span.outputs
            rows = list(zip(range(first, first + span.outputs), states, strict=False))
            if span.outputs and isinstance(request, Completion) and request.speculates:
                right = span.position + request.confirms(span.position, span.tokens)
                known = min(right, len(request.tokens) - 1)
                made = [(request.tokens[at + 1], state) for at, state in rows if at < known]
                trail = self._trails.get(request) or self._begin(request, batch)
                trail.recent += made
                trail.unread = min(trail.unread + len(made), len(trail.recent))
                trail.request_tokens, trail.steps = known + 1, 0

    def drop(self, request: Request) -> None:
        self._trails.pop(request, None)

    def reset(self) -> None:
        self._trails.clear()

    def close(self) -> None:
        self.reset()

    def _begin(self, request: Request, running: Mapping[Request, Span]) -> _Trail:
        if len(self._trails) == self.sequences:
            self.drop(next(other for other in self._trails if other not in running))
        size, taken = self._limits.sequence_pages, {trail.pages.start for trail in self._trails.values()}
        start = next(start for start in range(0, self._limits.pages, size) if start not in taken)
        self._trails[request] = _Trail(range(start, start + size), deque(maxlen=self.prompt_outputs))
        return self._trails[request]
