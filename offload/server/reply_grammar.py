"""The Lark grammar of an answer that must be JSON or a valid tool call, in the model's own format.

Reasoning before it stays free.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from offload.server.call_readers import Schemas
from offload.server.formats import Format
from runtime.grammar import json_rule

ReasoningState = Literal["open", "optional", "closed"]  # where the prompt leaves the model


class ReplyGrammar:
    def __init__(self, style: Format, control_tokens: Mapping[int, str]):
        self._style = style
        self._ids = {text: token for token, text in control_tokens.items()}
        self._rules = [r"TEXT: /(?s:.*)/", r"GAP: /\n{1,2}/"]

    def write(
        self,
        reasoning: ReasoningState,
        text: Mapping[str, Any] | Literal["free", "none"],
        tools: Schemas,
        strict: Collection[str],
        several_calls: bool,
    ) -> str:
        """The answer is `text`, which may be a schema, or calls of `tools`."""
        style, answers = self._style, []
        if text == "free":
            barred = "{<" if reasoning == "optional" else "{"  # where no marker tells a call from text
            body = "TEXT" if style.opens else rf"/\s*[^{barred}\s](?s:.*)/"
            answers.append(f"{self._literal(style.text_start)} {body}")
        elif text != "none":
            answers.append(f"{self._literal(style.text_start)} {self._rule(json_rule(text))}")
        if tools:
            opener = "".join(style.opens[:1])
            lead = self._until(opener) if text == "free" and opener else self._literal(opener)
            rests = " | ".join(self._call(name, schema, name in strict) for name, schema in tools.items())
            call = self._rule(f"{lead} ({rests}) {self._literal(''.join(style.closes[:1]))}")
            gap = "" if text == "free" else "GAP?"
            answers.append(f"{call} ({gap} {call})*" if several_calls and style.closes else call)
        start = f"start: {self._reasoning(reasoning)} ({' | '.join(answers)})"
        return "\n".join([start, *self._rules])

    def _reasoning(self, state: ReasoningState) -> str:
        if state == "closed":
            return ""
        marks = self._style.reasoning
        rest = f"{self._until(marks.close)} {self._literal(self._style.message_start) or 'GAP?'}"
        return rest if state == "open" else f"({self._literal(marks.open)} {rest})?"

    def _call(self, name: str, schema: Mapping[str, Any], is_strict: bool) -> str:
        before, after = self._style.layout.split("JSON")
        arguments = self._rule(json_rule({"type": "object", **schema}, lenient=not is_strict))
        return f"{self._literal(before.replace('NAME', name))} {arguments} {self._literal(after)}"

    def _until(self, marker: str) -> str:
        """Any text, and then the marker."""
        first, *rest = self._atoms(marker)
        if first.startswith("<["):
            return " ".join(["TEXT", first, *rest])
        return " ".join([self._rule(f"TEXT {first}", "[lazy]"), *rest])

    def _literal(self, text: str) -> str:
        return " ".join(self._atoms(text))

    def _atoms(self, text: str) -> list[str]:
        """Control tokens by their ids, and the text between them in quotes."""
        present = sorted((each for each in self._ids if each and each in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [
            f"<[{self._ids[piece]}]>" if piece in self._ids else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        ]

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name
