"""Brings a client's conversation to the form that a model's template expects."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from offload.server.chat_fields import Message
from offload.server.formats import Format

Turn = dict[str, Any]
# Without it, a model that was never trained on results makes the same call again.
_AFTER_RESULTS = "That is the result of your call. Use it to answer me in plain text."


def template_turns(messages: Sequence[Message], knows_developer: bool) -> Iterator[Turn]:
    """Calls and their results get ids of nine letters and digits, as Mistral's templates demand."""
    unanswered: deque[tuple[str | None, Turn]] = deque()
    for position, message in enumerate(messages):
        role = "system" if message.role == "developer" and not knows_developer else message.role
        turn: Turn = {"role": role, "content": message.text, "name": message.name or message.tool_name}
        if reasoning := message.reasoning_content or message.reasoning or message.thinking:
            turn["reasoning_content"] = reasoning
            if not (message.text and message.tool_calls):  # gpt-oss refuses the three together
                turn["thinking"] = reasoning
        if message.tool_calls:
            turn["tool_calls"] = [
                {"id": _short_id(position, index), "type": "function", "function": call.function.model_dump()}
                for index, call in enumerate(message.tool_calls)
            ]
            unanswered = deque(zip((call.id for call in message.tool_calls), turn["tool_calls"], strict=True))
        if role == "tool":
            turn["tool_call_id"] = _short_id(position, 0)
            if unanswered:
                pair = next((each for each in unanswered if each[0] == message.tool_call_id), unanswered[0])
                unanswered.remove(pair)
                turn |= {"tool_call_id": pair[1]["id"], "name": turn["name"] or pair[1]["function"]["name"]}
        yield turn


def with_calls_as_text(turns: Sequence[Turn], style: Format) -> list[Turn]:
    """For a template that would leave earlier calls out."""
    before, after = style.call_layout.split("JSON")

    def spelled(turn: Turn) -> Turn:
        calls = [
            before.replace("NAME", each["name"]) + json.dumps(each["arguments"], ensure_ascii=False) + after
            for each in (call["function"] for call in turn.get("tool_calls", ()))
        ]
        return turn | {"content": "\n".join(filter(None, [turn["content"], *calls])), "tool_calls": None}

    return [spelled(turn) for turn in turns]


def with_results_from_user(turns: Sequence[Turn]) -> list[Turn]:
    """For a template that has no place for a tool's result. Many insist that user and assistant alternate."""
    merged: list[Turn] = []
    for turn in turns:
        if turn["role"] != "tool":
            merged.append(turn)
            continue
        earlier = (
            [merged.pop()["content"].removesuffix(f"\n{_AFTER_RESULTS}")]
            if merged and merged[-1]["role"] == "user"
            else []
        )
        result = f"<tool_response>\n{turn['content']}\n</tool_response>"
        merged.append({"role": "user", "content": "\n".join([*earlier, result, _AFTER_RESULTS])})
    return merged


def with_tools_described(turns: Sequence[Turn], tools: Sequence[Turn], style: Format) -> list[Turn]:
    """For a template that would leave the tools out."""
    example = style.call_layout.replace("NAME", "function_name").replace("JSON", '{"argument": "value"}')
    description = (
        f"You have access to these tools:\n<tools>{json.dumps(tools, ensure_ascii=False)}</tools>\n\n"
        f"To call one, answer in exactly this format:\n{example}\nIf no tool is needed, answer in plain text."
    )
    if turns and turns[0]["role"] in ("system", "developer"):
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{description}"}, *turns[1:]]
    return [{"role": "system", "content": description}, *turns]


def _short_id(position: int, index: int) -> str:
    return hashlib.sha256(f"{position} {index}".encode()).hexdigest()[:9]
