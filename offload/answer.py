"""An answer as it streams."""

import logging
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runtime.requests import Completion, FinishReason
    from runtime.scheduler import Scheduler
    from runtime.text import Tokenizer

log = logging.getLogger("offload")


@dataclass(frozen=True)
class Piece:
    text: str  # empty while a character is incomplete
    token: int


@dataclass
class Usage:
    """Counts and times so far. The clock starts when the first piece is asked for."""

    prompt_tokens: int
    cached_tokens: int = 0  # of the prompt, not computed again
    new_tokens: int = 0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0  # from the first token to the latest

    @property
    def prefill_tps(self) -> float | None:
        return (
            (self.prompt_tokens - self.cached_tokens) / self.first_token_seconds if self.new_tokens else None
        )

    @property
    def decode_tps(self) -> float | None:
        return (self.new_tokens - 1) / self.decode_seconds if self.decode_seconds else None


class Answer(Iterator[Piece]):
    """One piece for each token. Closing it, or dropping it, frees its pages."""

    def __init__(self, request: "Completion", scheduler: "Scheduler", tokenizer: "Tokenizer"):
        self._request = request
        self.usage = Usage(len(request.tokens))
        self._pieces = _pieces(request, scheduler, tokenizer, self.usage)

    def __next__(self) -> Piece:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    @property
    def finish_reason(self) -> "FinishReason | None":
        """ "stop" at the model's end token, "length" at max_tokens, "context" when that is full, or "cancelled"."""
        return self._request.finish_reason


def _pieces(
    request: "Completion", scheduler: "Scheduler", tokenizer: "Tokenizer", usage: Usage
) -> Generator[Piece, None, None]:
    decoder, start = tokenizer.stream(request.tokens), time.perf_counter()
    try:
        while True:
            scheduler.serve(request, until=lambda: request.unread)
            if not request.unread:
                break
            token, elapsed = request.unread.popleft(), time.perf_counter() - start
            if not usage.new_tokens:
                usage.first_token_seconds, usage.cached_tokens = elapsed, request.cached_tokens or 0
            usage.new_tokens, usage.decode_seconds = usage.new_tokens + 1, elapsed - usage.first_token_seconds
            is_last = request.finish_reason and not request.unread
            yield Piece(decoder.push(token) + (decoder.flush() if is_last else ""), token)
        if request.finish_reason == "context":
            log.warning("the answer was cut off because the context is full; --context raises it")
    finally:
        scheduler.cancel(request)
