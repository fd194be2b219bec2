"""What a chat template can show, found by trying it. Many drop or refuse what they have no place for."""

from collections.abc import Sequence
from typing import Any

from offload.server import histories
from offload.server.chat_fields import Message
from offload.server.formats import SMOLLM2, format_of
from offload.server.histories import Turn
from probes.errors import OffloadError
from runtime.text import Tokenizer

_PARAMETERS = {"type": "object", "properties": {}}
_TOOL = {
    "type": "function",
    "function": {"name": "find", "description": "trial purpose", "parameters": _PARAMETERS},
}


class TemplateTrials:
    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer, template = tokenizer, tokenizer.chat_template or ""
        self._knows_developer, known = "developer" in template, format_of(template)
        self._knows_developer &= self._shows("developer", "user")  # the word may stand for something else
        self.style = known or SMOLLM2
        # A template's own words on tools would ask for a notation that is not known here.
        self._shows_tools = bool(known) and "trial purpose" in self._rendered(
            [_said("user", "Well?")], [_TOOL]
        )
        one, two = (self._rendered(_round_of_calls(count), [_TOOL]) if known else "" for count in (1, 2))
        self._shows_calls, self._shows_results = "argument 0" in one, "result 0" in one
        self._shows_second_call = "argument 0" in two and "argument 1" in two
        self._shows_system = self._shows("system", "user")
        self._shows_any_system = self._shows("system", "developer", "user", "assistant", "system", "user")
        self._shows_repeats = self._shows("user", "user", "assistant", "assistant", "user")

    def fitted(self, messages: Sequence[Message], tools: list[Turn]) -> tuple[list[Turn], list[Turn]]:
        """Turns and tools of which the template shows all."""
        turns = list(histories.template_turns(messages, self._knows_developer))
        if not self._shows_calls:
            turns = histories.with_calls_as_text(turns, self.style)
        elif not self._shows_second_call:
            turns = histories.with_one_call_a_turn(turns)
        if not self._shows_results:
            turns = histories.with_results_from_user(turns)
        if tools and not self._shows_tools:
            turns, tools = histories.with_tools_described(turns, tools, self.style), []
        if not self._shows_system:
            turns = histories.with_system_from_user(turns)
        elif not self._shows_any_system:
            turns = histories.with_system_first(turns)
        return turns if self._shows_repeats else histories.with_roles_alternating(turns), tools

    def _shows(self, *roles: str) -> bool:
        messages = [_said(role, f"trial {index}") for index, role in enumerate(roles)]
        text = self._rendered(messages)
        return all(message.text in text for message in messages)

    def _rendered(self, messages: Sequence[Message], tools: list[Turn] | None = None) -> str:
        turns = list(histories.template_turns(messages, self._knows_developer))
        try:
            tokens = self._tokenizer.encode_chat(turns, tools=tools)
        except OffloadError:
            return ""
        return b"".join(map(self._tokenizer.spelling, tokens)).decode(errors="replace")


def _said(role: str, text: str, **more: Any) -> Message:
    return Message.model_validate({"role": role, "content": text, **more})


def _round_of_calls(count: int) -> list[Message]:
    calls = [{"function": {"name": "find", "arguments": {"a": f"argument {each}"}}} for each in range(count)]
    results = [_said("tool", f"result {each}") for each in range(count)]
    return [_said("user", "Well?"), _said("assistant", "", tool_calls=calls), *results]
