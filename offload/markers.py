"""Finds markers, such as stop strings, in text that arrives in pieces."""

from collections.abc import Iterable


def first_marker(text: str, markers: Iterable[str]) -> tuple[int, str] | None:
    """Where the earliest marker begins, and which it is. Of two that begin together, the longer."""
    found = [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]
    return min(found, key=lambda each: (each[0], -len(each[1])), default=None)


def settled_length(text: str, markers: Iterable[str]) -> int:
    """How much of `text` cannot be the beginning of a marker that later text completes."""
    settled = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= start < settled and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            settled = min(settled, start)
    return settled
