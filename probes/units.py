"""Sizes as people read and type them."""

import re

from probes.errors import UsageError

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b?|b)", re.IGNORECASE)


def format_bytes(size_bytes: float) -> str:
    """A size in binary units, as memory is sold and as nvidia-smi shows it: `7.6 GiB`, `512 MiB`."""
    for power, unit, decimals in ((40, "TiB", 2), (30, "GiB", 1), (20, "MiB", 0), (10, "KiB", 0)):
        if abs(size_bytes) >= 2**power * 0.9995:
            return f"{size_bytes / 2**power:.{decimals}f} {unit}"
    return f"{size_bytes:.0f} B"


def parse_bytes(text: str) -> int:
    """The bytes in `6GB` (powers of 1,000), `6GiB` (powers of 1,024) or `5500mb`. The unit is required."""
    match = _SIZE.fullmatch(text.strip()) if len(text) < 64 else None
    if not match:
        raise UsageError(f"{text[:64]!r} is not a size; write a number and a unit, such as 6GB or 6GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)
