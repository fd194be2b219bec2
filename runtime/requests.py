"""What the scheduler serves: a sequence of tokens, and what to do with its logits."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Literal

import numpy as np

from runtime.sampling import Sampler, require_finite

FinishReason = Literal["stop", "length", "context", "cancelled"]
_UNREAD_TOKENS = 4  # a request that nobody reads pauses this far ahead


class Request(ABC):
    def __init__(self, tokens: Sequence[int], first_output: int):
        self.tokens = list(tokens)
        self.next_output = first_output  # the position whose logits come next; earlier ones may be cached
        self.cached_tokens: int | None = None  # of the prompt, found in the cache at the start
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None

    @property
    def paused(self) -> bool:
        return False

    @abstractmethod
    def receive(self, logits: np.ndarray) -> None:
        """Take the logits at `next_output`."""


class Completion(Request):
    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        max_tokens: int | None,
        context: int,
        stop_tokens: frozenset[int],
    ):
        super().__init__(prompt, len(prompt) - 1)
        self.unread: deque[int] = deque()
        self._sampler, self._stop_tokens, self._context = sampler, stop_tokens, context
        self._last_length = None if max_tokens is None else len(prompt) + max_tokens
        self._check_length()

    @property
    def paused(self) -> bool:
        return len(self.unread) >= _UNREAD_TOKENS

    def receive(self, logits: np.ndarray) -> None:
        token = self._sampler.sample(logits)
        if token in self._stop_tokens:
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        self.unread.append(token)
        self._check_length()

    def _check_length(self) -> None:
        if len(self.tokens) == self._last_length:
            self.finish_reason = "length"
        elif len(self.tokens) > self._context:  # the last token is never fed back, so it needs no room
            self.finish_reason = "context"


class Scoring(Request):
    """Collects the logits of every position."""

    def __init__(self, tokens: Sequence[int], vocabulary: int):
        super().__init__(tokens, 0)
        self.logits = np.empty((len(tokens), vocabulary), np.float32)

    def receive(self, logits: np.ndarray) -> None:
        require_finite(logits.max())
        self.logits[self.next_output] = logits
        if self.next_output == len(self.tokens) - 1:
            self.finish_reason = "length"
