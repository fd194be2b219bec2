"""The terminal: results go to `stdout`, progress and messages to `stderr`."""

import re

from rich.console import Console

from probes.units import format_bytes

__all__ = ["format_bytes", "plain", "say", "stderr", "stdout"]

# Strings are never read as markup or emoji codes; styles come from rich.text.Text.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

# C0 and C1 controls except tab and newline; bidirectional overrides and isolates; lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Untrusted text made safe for a terminal: control characters are spelled out, as in `\\x1b`.

    It works a character at a time, so a stream may be passed in any pieces. Carriage returns are dropped.
    """
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def say(message: str, style: str | None = "dim") -> None:
    """Write a note to standard error, unwrapped."""
    stderr.print(plain(message), style=style, soft_wrap=True)
