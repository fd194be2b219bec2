"""Which of a repository's GGUF files a tag means."""

import re
from collections.abc import Collection

from runtime.files.gguf_header import shard_names

# Without a tag: the usual download, then its nearest neighbours.
_PREFERRED = (
    "Q4_K_M",
    "MXFP4",
    "Q4_K_XL",
    "Q4_K_S",
    "IQ4_XS",
    "Q4_0",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
    "BF16",
    "F16",
)
_COMPANION = re.compile(r"mmproj|imatrix\.gguf|(^|/)mtp-", re.IGNORECASE)


def gguf_models(names: Collection[str]) -> list[str]:
    """Each model's only file or first shard, the plainest name first."""
    files = (name for name in names if name.lower().endswith(".gguf") and not _COMPANION.search(name))
    return sorted(
        {name for name in files if shard_names(name)[0] == name}, key=lambda name: (len(name), name)
    )


def choose_gguf(models: list[str], tag: str | None) -> str | None:
    """A tag is a whole part of a name: Q4_K is not in Q4_K_M, nor F16 in BF16."""
    for wanted in (tag,) if tag else _PREFERRED:
        pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
        if found := next(filter(pattern.search, models), None):
            return found
    return None if tag else next(iter(models), None)
