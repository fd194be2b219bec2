"""Checks a conversation and brings it to the plain form that templates expect."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from probes.errors import UsageError
from runtime.families.settings import quoted

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_NESTING = 64  # a tool's schema takes two to four levels for each of its own


def plain_messages(messages: object, guard: Callable[[str], str]) -> list[dict[str, Any]]:
    """JSON data only, each content one string, and `guard` applied to every string."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise UsageError('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]')
    return [
        _plain(_checked(message, f"messages[{index}]"), guard, 0) for index, message in enumerate(messages)
    ]


def plain_variables(tools: object, arguments: object, guard: Callable[[str], str]) -> dict[str, Any]:
    """What a template gets beside the messages, checked and guarded as they are."""
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)
    ):
        raise UsageError('tools must be a list of dicts, such as {"type": "function", "function": {...}}')
    if not isinstance(arguments := {} if arguments is None else arguments, Mapping):
        raise UsageError("template arguments must be a dict, such as {'enable_thinking': False}")
    if taken := arguments.keys() & {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}:
        raise UsageError(f"{min(taken)} cannot be set as a template argument")
    return _plain({**arguments, "tools": tools or None}, guard, 0)


def _checked(message: object, label: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise UsageError(f"{label} must be a dict with a role and a content, not {quoted(message)}")
    if message.get("role") not in ROLES:
        raise UsageError(f"{label} has role {quoted(message.get('role'))}; use one of {', '.join(ROLES)}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list | tuple):
        content = "".join(_text_of(part, label) for part in content)
    if not isinstance(content, str):
        raise UsageError(f"the content of {label} must be text, not {quoted(content)}")
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def _text_of(part: object, label: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise UsageError(f"{label} has a part that is not text, and offload runs models on text only")


def _plain(value: Any, guard: Callable[[str], str], depth: int) -> Any:
    if depth > MAX_NESTING:
        raise UsageError(f"a message or tool is nested more than {MAX_NESTING} levels deep")
    match value:
        case str():
            return guard(value)
        case None | int() | float():
            return value
        case Mapping():
            return {guard(str(key)): _plain(item, guard, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item, guard, depth + 1) for item in value]
    raise UsageError(f"a message or tool holds a {type(value).__name__}, but may hold only JSON data")
