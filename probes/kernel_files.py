"""Reads Linux's /proc, /sys and /run. A file that is absent, as on other systems, reads as empty."""

from pathlib import Path, PurePosixPath

ROOT = Path("/")


def read_text(path: str | PurePosixPath) -> str:
    try:
        return (ROOT / str(path).lstrip("/")).read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def read_number(path: str | PurePosixPath) -> int | None:
    """None also for the words that mean no limit: `max` and `-1`."""
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_table(path: str | PurePosixPath, separator: str) -> dict[str, str]:
    """Lines of a name, the separator and a value. Where a name repeats, its first value counts."""
    rows = (line.partition(separator) for line in reversed(read_text(path).splitlines()))
    return {name.strip(): value.strip() for name, _, value in rows}


def read_list(path: str) -> frozenset[int]:
    """A list of CPUs or nodes, such as `0-3,8`."""
    spans = (span.split("-") for span in read_text(path).split(",") if span)
    return frozenset(index for span in spans for index in range(int(span[0]), int(span[-1]) + 1))


def matching(pattern: str) -> list[PurePosixPath]:
    return sorted(PurePosixPath("/", *path.relative_to(ROOT).parts) for path in ROOT.glob(pattern[1:]))
