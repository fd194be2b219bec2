"""One table of a profile, perhaps typed by hand: every key is read, checked, or named as unknown."""

import difflib
import re
from collections.abc import Collection
from typing import Any

from probes.errors import UsageError
from probes.units import format_bytes, parse_bytes


class Table:
    """A method's `default` is used when the key is absent; without one the key is required."""

    def __init__(self, title: str, values: object, known: Collection[str]) -> None:
        self._prefix = f"{title} " if title else ""
        if not isinstance(values, dict):
            raise UsageError(f"{title} must be a table of keys and values")
        self._values: dict[str, Any] = {}
        for typed, value in values.items():
            key = typed.strip().lower().replace("-", "_")
            if key not in known:
                close = difflib.get_close_matches(key, known, n=1)
                fix = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
                raise UsageError(f"{self._prefix}has an unknown key {typed[:60]!r}; {fix}")
            if key in self._values:
                raise self.error(key, "is given twice")
            self._values[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def error(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self._prefix}{key} {problem}")

    def wrong(self, key: str, expected: str) -> UsageError:
        return self.error(key, f"is {self._values[key]!r:.60}, but must be {expected}")

    def get(self, key: str, default: object = None) -> Any:
        if key not in self._values and default is None:
            raise self.error(key, "is missing")
        return self._values.get(key, default)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or re.search(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]", value):
            raise self.wrong(key, "plain text in quotes, with no control characters")
        return " ".join(value.split())

    def texts(self, key: str, default: tuple[str, ...]) -> tuple[str, ...]:
        values = self.get(key, default)
        values = [values] if isinstance(values, str) else values
        if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
            raise self.wrong(key, 'a list of texts, such as ["a", "b"]')
        return tuple(value.strip() for value in values)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false, without quotes")
        return value

    def number(self, key: str, low: float, high: float, default: float | None = None) -> float:
        value = self.get(key, default)
        if key in self and not (type(value) in (int, float) and low <= value <= high):
            raise self.wrong(key, f"a number from {low:,} to {high:,}, without quotes")
        return float(value)

    def count(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self.number(key, low, high, default)
        if not value.is_integer():
            raise self.wrong(key, "a whole number")
        return int(value)

    def size(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self.get(key, default)
        if key not in self:
            return value
        try:
            size_bytes = parse_bytes(str(value))
        except UsageError:
            raise self.wrong(key, 'a size with its unit, such as "16 GiB"') from None
        if not low <= size_bytes <= high:
            raise self.wrong(key, f"from {format_bytes(low)} to {format_bytes(high)}")
        return size_bytes

    def link(self, key: str, default: tuple[int, int]) -> tuple[int, int]:
        """A PCIe generation and lane count."""
        if key not in self:
            return default
        pattern = r"(?:pcie)?(?:gen)?([1-7])(?:\.0)?[x\u00d7](1|2|4|8|12|16)"
        match = re.fullmatch(pattern, "".join(str(self.get(key)).lower().split()))
        if not match:
            raise self.wrong(key, 'a generation and lanes, such as "4.0 x16"')
        return int(match[1]), int(match[2])
