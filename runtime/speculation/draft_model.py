"""A smaller model with the same vocabulary, as a drafter.

It reads only the opening and the recent end of a long text. That bounds its memory, its wait at a long
prompt and the cost of its steps; what lies further back is for lookup to find.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from placement.plan import PAGE_TOKENS, Plan
from runtime.requests import Completion, Request
from runtime.sequence_cache import Pools, SequenceCache
from runtime.speculation.drafter import Drafter, Guesses
from runtime.step import Runner, Span

OPENING_TOKENS = PAGE_TOKENS  # attention leans on the first tokens, whatever they are
RECENT_SHARE = 8  # it starts with one to two such parts of its context


@dataclass
class _Excerpt:
    cache: SequenceCache
    skipped: int  # tokens of the request, after the opening
    tokens: list[int] = field(default_factory=list)
    guesses: Sequence[int] = ()  # read in this round


class DraftModel(Drafter):
    def __init__(self, runner: Runner, plan: Plan, vocabulary: int):
        """`vocabulary` is that of the model which it drafts for."""
        self._vocabulary = vocabulary
        self._runner, self._spec, self._limits = runner, plan.spec, plan.limits
        self._recent_tokens = self._limits.context // RECENT_SHARE
        self._share_tokens = self._limits.chunk // self._limits.parallel  # of a step, for one sequence
        self.sequences = self._limits.parallel
        self.reset()

    def backlog(self, request: Completion) -> int:
        if excerpt := self._current(request):
            return len(request.tokens) - excerpt.skipped - excerpt.cache.length
        return len(request.tokens) - self._to_skip(request)

    def catch_up(self, request: Completion) -> None:
        excerpt = self._current(request) or self._begin(request)
        self._excerpts.pop(request, None)
        self._excerpts[request] = excerpt
        self._update(request, excerpt)
        cache, tokens = excerpt.cache, excerpt.tokens
        while len(tokens) - cache.length > self._share_tokens // 2:
            count = min(self._limits.chunk, cache.room(), len(tokens) - 1 - cache.length)
            list(self._runner.run([cache.extend(tokens[cache.length : cache.length + count], outputs=0)]))
            cache.settle(tokens, cache.end)

    def can_follow(self, request: Completion, guesses: Sequence[int]) -> bool:
        excerpt = self._excerpts.get(request)
        if not excerpt:
            return False
        # The other sequences may take as much in the same step.
        unread, sharers = len(excerpt.tokens) + len(guesses) - excerpt.cache.end, len(self._excerpts)
        if self._spec.recurrent and len(guesses) > self._limits.draft_tokens // sharers:
            return False
        return unread <= min(self._share_tokens, excerpt.cache.room() // sharers)

    def logits(self, guesses: Guesses) -> Iterator[np.ndarray]:
        spans = []
        for request in guesses:
            self._excerpts[request].cache.reserve()
        for request, supposed in guesses.items():
            excerpt = self._excerpts[request]
            new = self._known(supposed[len(excerpt.guesses) :])
            spans.append(excerpt.cache.extend(excerpt.tokens[excerpt.cache.end :] + new, 1, len(new)))
            excerpt.guesses = tuple(supposed)
        padding = np.full(max(0, self._vocabulary - self._spec.vocabulary), -np.inf, np.float32)
        for row in chain.from_iterable(self._runner.run(spans)):
            yield np.concatenate((row, padding)) if len(padding) else row[: self._vocabulary]

    def settle(self, batch: Mapping[Request, Span]) -> None:
        for request, excerpt in self._excerpts.items():
            if excerpt.cache.end > excerpt.cache.length:
                known = len(excerpt.tokens)
                right = request.confirms(known + excerpt.skipped, excerpt.guesses)
                self._update(request, excerpt)
                # The newest token stays unread even if it was guessed: reading it gives the next logits.
                excerpt.cache.settle(excerpt.tokens, max(known, min(known + right, len(excerpt.tokens) - 1)))
                excerpt.guesses = ()

    def drop(self, request: Request) -> None:
        if excerpt := self._excerpts.pop(request, None):
            excerpt.cache.clear()

    def reset(self) -> None:
        self._pools = Pools(self._limits, self._spec.window, self._spec.recurrent)
        self._excerpts: dict[Request, _Excerpt] = {}  # least recently used first

    def close(self) -> None:
        self._runner.close()

    def _current(self, request: Request) -> _Excerpt | None:
        """Its excerpt, unless that is full, or further behind than a new one would be."""
        if excerpt := self._excerpts.get(request):
            length = len(request.tokens) - excerpt.skipped
            fits = length + self._limits.draft_tokens <= self._limits.context
            if fits and length - excerpt.cache.length <= len(request.tokens) - self._to_skip(request):
                return excerpt
        return None

    def _to_skip(self, request: Request) -> int:
        """In strides, so that a chat's next turn often finds the same excerpt cached."""
        return max(0, (len(request.tokens) - OPENING_TOKENS) // self._recent_tokens - 1) * self._recent_tokens

    def _begin(self, request: Request) -> _Excerpt:
        self.drop(request)
        if len(self._excerpts) == self._limits.parallel:
            self.drop(next(iter(self._excerpts)))
        skipped = self._to_skip(request)
        excerpt = _Excerpt(SequenceCache(self._pools, len(request.tokens) - skipped), skipped)
        self._update(request, excerpt)
        excerpt.cache.fork(excerpt.tokens[:-1])
        return excerpt

    def _update(self, request: Request, excerpt: _Excerpt) -> None:
        excerpt.tokens += self._known(request.tokens[len(excerpt.tokens) : OPENING_TOKENS])
        excerpt.tokens += self._known(request.tokens[len(excerpt.tokens) + excerpt.skipped :])

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """Models of one family pad their vocabularies to different sizes."""
        last = self._spec.vocabulary - 1
        return [min(token, last) for token in tokens]
