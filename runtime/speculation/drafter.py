"""A network that guesses: a smaller model, or the model's own predictor."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from runtime.requests import Completion, Request
from runtime.step import Span

Guesses = Mapping[Completion, Sequence[int]]  # the tokens that are supposed to follow each request's own


class Drafter(ABC):
    sequences: int  # the most that it follows at once
    prompt_outputs = 0  # it needs the model's hidden state for this many of a prompt's last tokens

    @abstractmethod
    def backlog(self, request: Completion) -> int:
        """How many tokens it has to read before it can guess."""

    @abstractmethod
    def catch_up(self, request: Completion) -> None:
        """Read the backlog, or enough of it that the rest fits in the step of a guess."""

    @abstractmethod
    def can_follow(self, request: Completion, guesses: Sequence[int]) -> bool: ...

    @abstractmethod
    def logits(self, guesses: Guesses) -> Iterator[np.ndarray]:
        """One row for each request, in one step. Within a round, a request's guesses only grow."""

    @abstractmethod
    def settle(self, batch: Mapping[Request, Span]) -> None:
        """End the round: the model has just run this step, and its requests have their tokens."""

    @abstractmethod
    def drop(self, request: Request) -> None: ...

    @abstractmethod
    def reset(self) -> None:
        """Forget everything."""

    @abstractmethod
    def close(self) -> None: ...
