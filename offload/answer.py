"""An answer as it streams."""

import logging
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from offload.markers import first_marker, settled_length

if TYPE_CHECKING:
    from runtime.requests import Completion, FinishReason
    from runtime.sampling import Logprobs
    from runtime.scheduler import Scheduler
    from runtime.text import Tokenizer

log = logging.getLogger("offload")


@dataclass(frozen=True)
class Piece:
    text: str  # empty while a character is incomplete, for a control token, and within a stop string
    token: int
    logprobs: "Logprobs | None" = None


@dataclass
class Usage:
    """Counts and times so far. The clock starts when the first piece is asked for."""

    prompt_tokens: int
    cached_tokens: int = 0  # of the prompt, not computed again
    new_tokens: int = 0
    drafted_tokens: int = 0  # guesses that the model checked
    accepted_tokens: int = 0  # those that were right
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

    def __init__(
        self, request: "Completion", scheduler: "Scheduler", tokenizer: "Tokenizer", stops: Sequence[str] = ()
    ):
        self._request, self._scheduler = request, scheduler
        self.usage = Usage(request.prompt_tokens)
        self._stopper = _Stopper(stops)
        pieces = _pieces(request, scheduler, tokenizer, self.usage)
        self._pieces = self._stopper.cut(pieces) if stops else pieces

    def __next__(self) -> Piece:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()
        self.cancel()

    def cancel(self) -> None:
        """End the answer from any thread, also while another waits for its next piece."""
        self._scheduler.cancel(self._request)

    @property
    def finish_reason(self) -> "FinishReason | None":
        """ "stop" at an end token or stop string, "length" at max_tokens, "context", or "cancelled"."""
        return "stop" if self._stopper.stopped else self._request.finish_reason

    @property
    def prompt_logprobs(self) -> "list[Logprobs]":
        """If asked for: of each prompt token but the first. Complete after the first piece, or the end."""
        return self._request.prompt_logprobs


def _pieces(
    request: "Completion", scheduler: "Scheduler", tokenizer: "Tokenizer", usage: Usage
) -> Generator[Piece, None, None]:
    decoder, start = tokenizer.stream(request.tokens), time.perf_counter()
    try:
        while True:
            scheduler.serve(request, until=lambda: request.unread)
            if not request.unread:
                break
            token, logprobs = request.tokens[request.read], request.logprobs.pop(request.read, None)
            request.read, elapsed = request.read + 1, time.perf_counter() - start
            if not usage.new_tokens:
                usage.first_token_seconds, usage.cached_tokens = elapsed, request.cached_tokens or 0
            usage.new_tokens, usage.decode_seconds = usage.new_tokens + 1, elapsed - usage.first_token_seconds
            usage.drafted_tokens, usage.accepted_tokens = request.drafted_tokens, request.accepted_tokens
            is_cut = request.finish_reason in ("length", "context") and not request.unread
            yield Piece(decoder.push(token) + (decoder.flush() if is_cut else ""), token, logprobs)
        if request.finish_reason == "context":
            log.warning("the answer was cut off because the context is full; --context raises it")
    finally:
        usage.cached_tokens = request.cached_tokens or 0
        scheduler.cancel(request)


class _Stopper:
    """Ends an answer before its first stop string. Pieces that may begin one are held back."""

    def __init__(self, stops: Sequence[str]):
        self._stops, self.stopped = stops, False

    def cut(self, pieces: Generator[Piece, None, None]) -> Generator[Piece, None, None]:
        held: deque[Piece] = deque()
        text = ""  # of the held pieces
        with closing(pieces):
            for piece in pieces:
                held.append(piece)
                text += piece.text
                if found := first_marker(text, self._stops):
                    text, self.stopped = text[: found[0]], True
                    break
                settled = settled_length(text, self._stops)
                while held and (length := len(held[0].text)) <= settled:
                    text, settled = text[length:], settled - length
                    yield held.popleft()
        for piece in held:
            yield replace(piece, text=text[: len(piece.text)])
            text = text[len(piece.text) :]
