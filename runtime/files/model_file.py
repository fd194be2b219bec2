"""A file of a model, read in pieces, so that one reader serves the disk and the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from probes.errors import ModelError

MAX_JSON_BYTES = 100 * 2**20  # the safetensors limit on a header; real ones stay under 20 MiB


class ModelFile(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes:
        """Fewer bytes than `count` only at the end of the file."""

    def beside(self, name: str) -> "ModelFile | None":
        """The file of that name in the same folder, if there is one."""

    def neighbours(self) -> list[str]:
        """The names in the same folder."""


@dataclass(frozen=True)
class LocalFile:
    path: Path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def read(self, offset: int, count: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(count)
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from None

    def beside(self, name: str) -> "LocalFile | None":
        path = self.path.parent / name
        return LocalFile(path) if path.is_file() else None

    def neighbours(self) -> list[str]:
        return sorted(path.name for path in self.path.parent.iterdir())


def refuse_stand_in(file: ModelFile, start: bytes) -> None:
    """Name what a failed download leaves in place of a file that begins with `start`."""
    text = start[:64].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        raise ModelError(f"{file.path} is empty; download it again")
    if text.startswith(b"version https://git-lfs"):
        raise ModelError(f"{file.path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise ModelError(
            f"{file.path} is a saved web page (HTML), not the file itself; use the page's download link"
        )


def read_json(file: ModelFile) -> dict[str, Any]:
    refuse_stand_in(file, content := read_small(file))
    return parse_json(content, str(file.path))


def read_small(file: ModelFile) -> bytes:
    if file.size > MAX_JSON_BYTES:
        raise ModelError(f"{file.path} has {file.size:,} bytes; the limit is {MAX_JSON_BYTES:,}")
    return file.read(0, file.size)


def parse_json(content: bytes, label: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{label} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{label} is not a JSON object")
    return value
