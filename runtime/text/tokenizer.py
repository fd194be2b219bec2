"""A model's tokenizer, chat template and stop tokens."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers import normalizers

from probes.errors import ModelError, OffloadError, UsageError
from runtime.text.chat_template import render
from runtime.text.messages import plain_messages
from runtime.text.text_stream import TextStream, TokenBytes
from runtime.text.vocabulary import Vocabulary

# Unicode noncharacters. Put inside a control token's text, they keep it from being matched; the normalizer,
# which runs after that matching, takes them out again.
_BREAK = "\ufdd0\ufde7\ufdd9"


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._backend = vocabulary, vocabulary.backend
        self._token_bytes = TokenBytes(vocabulary)
        added = self._backend.get_added_tokens_decoder()
        self._control = {index: token.content for index, token in added.items() if token.special}
        own = [] if self._backend.normalizer is None else [self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        self.has_chat_template = vocabulary.chat_template is not None
        self.sampling_defaults = vocabulary.sampling_defaults

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        """The text of a control token becomes that token. `add_special` never doubles a BOS."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"the text is not valid Unicode at character {error.start}; use UTF-8") from None
        ids = self._backend.encode(text, add_special_tokens=False).ids
        return [*self._with_prefix(ids), *self._vocabulary.suffix] if add_special else ids

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True
    ) -> list[int]:
        """Only the template writes control tokens: their text inside a message stays text."""
        ids = self.encode(self._render(plain_messages(messages, self._as_text), add_generation_prompt))
        return self._with_prefix(ids) if self._vocabulary.prefix_starts_chat else ids

    def stream(self, context: Sequence[int] = ()) -> TextStream:
        """A decoder for the tokens that follow `context`."""
        return TextStream(self._token_bytes, context)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Those that the files name, and the control token with which the template ends an answer."""
        answer = "Yes, 42."
        chat = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": answer}]
        try:
            _, found, ending = self._render(chat, add_generation_prompt=False).rpartition(answer)
        except OffloadError:  # a plain prompt needs no template; a chat reports what is wrong with it
            return self._vocabulary.stop_tokens
        first = self.encode(ending.lstrip())[:1] if found else []
        return self._vocabulary.stop_tokens | (self._control.keys() & first)

    def _render(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        vocabulary = self._vocabulary
        if vocabulary.chat_template is None:
            raise ModelError(
                f"{vocabulary.label} has no chat template, so it can continue text but not chat; "
                "use the model's instruct version"
            )
        variables = {"messages": messages, "add_generation_prompt": bool(add_generation_prompt)}
        absent = dict.fromkeys(("tools", "documents"))
        return render(
            vocabulary.label, vocabulary.chat_template, {**vocabulary.named_tokens, **absent, **variables}
        )

    def _with_prefix(self, ids: list[int]) -> list[int]:
        prefix = list(self._vocabulary.prefix)
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def _as_text(self, text: str) -> str:
        for token in self._control.values():
            if token in text:
                broken = token[0] + _BREAK + token[1:]
                text = text.replace(token, broken).replace(token, broken)  # twice, for copies that overlap
        return text
