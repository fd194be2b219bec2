"""A loaded model."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Self

import numpy as np

from offload.answer import Answer
from placement.plan import Plan
from probes.errors import ContextError, DoesNotFitError, UsageError
from probes.ram import read_ram
from probes.units import format_bytes
from runtime.requests import Completion, Scoring
from runtime.sampling import Sampler, Sampling
from runtime.scheduler import Scheduler
from runtime.text import Tokenizer

MOST_CHARACTERS_PER_TOKEN = 256  # longer text is refused without being tokenized


class Model:
    """Made by `offload.load`. Several threads may use one model; up to `parallel` requests share each step."""

    def __init__(self, plan: Plan, scheduler: Scheduler, tokenizer: Tokenizer):
        self.plan, self._scheduler, self._tokenizer = plan, scheduler, tokenizer

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.has_chat_template

    def tokenize(self, text: str) -> list[int]:
        """Adds no special tokens."""
        return self._tokenizer.encode(text)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Answer:
        """The assistant's next turn. The options are those of `generate`."""
        if isinstance(messages, Sequence):
            self._check_characters(sum(len(str(message)) for message in messages))
        return self.generate(self._tokenizer.encode_chat(messages), **options)

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        max_tokens: int | None = None,
        ignore_eos: bool = False,
        **sampling: Any,
    ) -> Answer:
        """Continue token ids as they are, or text after the model's start token if it has one.

        `sampling` takes temperature, top_k, top_p, min_p, repetition_penalty and seed. What is left out, or
        None, is as the model recommends.
        """
        settings = sampling_settings(max_tokens, self._tokenizer.sampling_defaults, **sampling)
        tokens, stop_tokens = self._tokens(prompt), frozenset() if ignore_eos else self._tokenizer.stop_tokens
        request = Completion(tokens, Sampler(settings, tokens), max_tokens, self.plan.context, stop_tokens)
        return Answer(request, self._scheduler, self._tokenizer)

    def logits(self, prompt: str | Iterable[int]) -> np.ndarray:
        """float32 [tokens, vocabulary]"""
        tokens, vocabulary = self._tokens(prompt), self.plan.spec.vocabulary
        size_bytes, available_bytes = 4 * len(tokens) * vocabulary, read_ram().available_bytes
        if size_bytes > available_bytes:
            raise DoesNotFitError(
                f"the logits of {len(tokens):,} tokens take {format_bytes(size_bytes)} and "
                f"{format_bytes(available_bytes)} of RAM is available; ask for fewer tokens"
            )
        request = Scoring(tokens, vocabulary)
        try:
            self._scheduler.serve(request, until=lambda: False)
        finally:
            self._scheduler.cancel(request)
        return request.logits

    def reset(self) -> None:
        """Forget cached prefixes."""
        self._scheduler.forget_prefixes()

    def close(self) -> None:
        """Free all memory and stop the threads."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _tokens(self, prompt: str | Iterable[int]) -> list[int]:
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            prompt = self._tokenizer.encode(prompt, add_special=True)
        try:
            tokens = [operator.index(token) for token in prompt]
        except TypeError:
            raise UsageError("a prompt is text or a flat list of token ids") from None
        context, vocabulary = self.plan.context, self.plan.spec.vocabulary
        if not tokens:
            raise UsageError("the prompt is empty")
        if len(tokens) > context:
            raise ContextError(
                f"the prompt has {len(tokens)} tokens and the context holds {context}; shorten it or raise --context"
            )
        if stray := [token for token in (min(tokens), max(tokens)) if not 0 <= token < vocabulary]:
            raise UsageError(f"token id {stray[0]} is outside this model's vocabulary of {vocabulary}")
        return tokens

    def _check_characters(self, count: int) -> None:
        if count > MOST_CHARACTERS_PER_TOKEN * self.plan.context:
            raise ContextError(
                f"the prompt has {count} characters and the context holds {self.plan.context} tokens; "
                "shorten it or raise --context"
            )


def sampling_settings(max_tokens: int | None, recommended: Mapping[str, Any], **given: Any) -> Sampling:
    """Check the options of one answer."""
    known = [field.name for field in fields(Sampling)]
    if unknown := given.keys() - known:
        raise UsageError(
            f"there is no option {min(unknown)!r}; there are max_tokens, ignore_eos, {', '.join(known)}"
        )
    if max_tokens is not None and not (isinstance(max_tokens, int | np.integer) and max_tokens >= 0):
        raise UsageError(f"max_tokens must be a whole number from 0 up, not {max_tokens!r:.64}")
    return Sampling(**{**recommended, **{name: value for name, value in given.items() if value is not None}})
