"""The header of a GGUF file. Arrays of strings, which are nearly all of it, are decoded only on request."""

import re
import struct
from dataclasses import dataclass, replace
from typing import Any

from placement.weight_types import WEIGHT_TYPES
from probes.errors import ModelError
from runtime.families.settings import quoted
from runtime.files.model_file import ModelFile, refuse_stand_in
from runtime.files.stored_tensors import StoredTensor, check_spans

MAX_HEADER_BYTES = 256 * 2**20  # a 262,144-token vocabulary with its merges takes 16 MiB
MAX_ENTRIES = 100_000  # settings, or tensors
MAX_ARRAY_ITEMS = 4_000_000  # in all of a header
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)

_READ_BYTES = 2**20
_STRING, _ARRAY = 8, 9
_SCALAR_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TYPES_BY_ID = {kind.ggml_id: kind for kind in WEIGHT_TYPES.values()}
_length_at = struct.Struct("<Q").unpack_from
_OTHER_FORMATS = {
    (b"lmgg", b"fmgg", b"tjgg"): "has the GGML format that came before GGUF; download a GGUF version",
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x04"): (
        "is a pickle checkpoint or an archive, which offload does not open; use GGUF or safetensors"
    ),
}


@dataclass(frozen=True, repr=False)
class Strings:
    """An array of strings as the file has it: each a 64-bit length, then its bytes."""

    count: int
    encoded: bytes

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"<{self.count} strings>"

    def decode(self) -> list[str]:
        encoded, end, strings = self.encoded, 0, []
        for _ in range(self.count):
            start = end + 8
            end = start + _length_at(encoded, end)[0]
            strings.append(encoded[start:end].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]  # numbers, strings, tuples of numbers, and Strings
    tensors: tuple[StoredTensor, ...]


def read_gguf(file: ModelFile) -> GgufHeader:
    """The header of a whole model, from its only file or from any shard."""
    header = _Parser(file).header()
    count = header.metadata.get("split.count", 0)
    if count in (0, 1):
        return header
    named = SHARD_NAME.fullmatch(file.path.name)
    if not named or int(named["count"]) != count:
        raise ModelError(
            f"{file.path} is one of {quoted(count)} shards, but was renamed; "
            "shards must keep names like model-00001-of-00003.gguf"
        )
    shards = []
    for index, name in enumerate(shard_names(file.path.name)):
        if (shard := file.beside(name)) is None:
            raise ModelError(f"shard {file.path.with_name(name)} is missing; download all {count} shards")
        shards.append(header if name == file.path.name else _Parser(shard).header())
        if shards[-1].metadata.get("split.no") != index:
            raise ModelError(f"{shard.path} is not shard {index + 1} of this model; download it again")
    return replace(shards[0], tensors=tuple(tensor for shard in shards for tensor in shard.tensors))


def shard_names(name: str) -> list[str]:
    """The files of the model to which the file of this name belongs."""
    if not (named := SHARD_NAME.fullmatch(name)):
        return [name]
    stem, count, suffix = named.group("stem", "count", "suffix")
    return [f"{stem}-{index + 1:05}-of-{count}{suffix}" for index in range(max(int(count), 1))]


class _Parser:
    def __init__(self, file: ModelFile) -> None:
        self._file, self._items_left = file, MAX_ARRAY_ITEMS
        self._buffer = file.read(0, _READ_BYTES)  # the start of the file, grown as far as the header goes
        self._at = 0

    def header(self) -> GgufHeader:
        self._check_format()
        tensor_count = self._count("tensors", MAX_ENTRIES)
        setting_count = self._count("settings", MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(setting_count):
            if (key := self._string()) in metadata:
                raise self._damaged(f"it sets {quoted(key)} twice")
            metadata[key] = self._value()
        tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its alignment is {quoted(alignment)}")
        data_start = -(-self._at // alignment) * alignment
        tensors = [replace(tensor, offset=data_start + tensor.offset) for tensor in tensors]
        spans = ((tensor.offset, tensor.offset + tensor.file_bytes) for tensor in tensors)
        check_spans(self._file.path, self._file.size, spans)
        return GgufHeader(metadata, tuple(tensors))

    def _check_format(self) -> None:
        path = self._file.path
        refuse_stand_in(self._file, self._buffer)
        if not b"GGUF".startswith(self._buffer[:4]):
            causes = (cause for magics, cause in _OTHER_FORMATS.items() if self._buffer.startswith(magics))
            fallback = "is not a GGUF file; give a GGUF file or a Hugging Face model folder"
            raise ModelError(f"{path} {next(causes, fallback)}")
        _, version = self._numbers("I", 2)
        if version in (2 << 24, 3 << 24):
            raise ModelError(f"{path} is a big-endian GGUF file; download the usual little-endian one")
        if version not in (2, 3):
            fix = "update offload" if version > 3 else "download a newer conversion"
            raise ModelError(f"{path} has GGUF version {version}, and offload reads 2 and 3; {fix}")

    def _tensor(self) -> StoredTensor:
        name = self._string()
        (rank,) = self._numbers("I")
        if not 1 <= rank <= 4:
            raise self._damaged(f"tensor {quoted(name)} has {rank} dimensions")
        shape = self._numbers("Q", rank)[::-1]
        (type_id,), (offset,) = self._numbers("I"), self._numbers("Q")
        if (kind := _TYPES_BY_ID.get(type_id)) is None:
            raise ModelError(
                f"{self._file.path}: tensor {quoted(name)} has weight type {type_id}, which offload does not "
                "read; use another quantization, such as Q4_K_M"
            )
        if shape[-1] % kind.block:
            raise self._damaged(f"the rows of {quoted(name)} are not whole {kind.name} blocks")
        return StoredTensor(name, self._file.path, offset, kind.name, shape)

    def _value(self) -> Any:
        (kind,) = self._numbers("I")
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._numbers(self._scalar_code(kind))[0]
        (kind,), count = self._numbers("I"), self._count("items in an array", self._items_left)
        self._items_left -= count
        return self._strings(count) if kind == _STRING else self._numbers(self._scalar_code(kind), count)

    def _scalar_code(self, kind: int) -> str:
        if kind not in _SCALAR_CODES:
            raise self._damaged(f"a setting has value type {kind}")
        return _SCALAR_CODES[kind]

    def _strings(self, count: int) -> Strings:
        start, at, left = self._at, self._at, count
        while left:
            self._load(at + 8)
            buffer, last = self._buffer, len(self._buffer) - 8
            while left and at <= last:
                at += 8 + _length_at(buffer, at)[0]
                left -= 1
        return Strings(count, self._bytes(at - start))

    def _string(self) -> str:
        return self._bytes(self._numbers("Q")[0]).decode(errors="replace")

    def _count(self, what: str, limit: int) -> int:
        (count,) = self._numbers("Q")
        if count > limit:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._bytes(struct.calcsize(layout)))

    def _bytes(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        self._load(self._at)
        return self._buffer[start : self._at]

    def _load(self, end: int) -> None:
        held = len(self._buffer)
        if end <= held:
            return
        if end > MAX_HEADER_BYTES:
            raise self._damaged(f"its header claims {end:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        if end > self._file.size:
            raise ModelError(
                f"{self._file.path} is cut off in its header, at {self._file.size:,} bytes; download it again"
            )
        self._buffer += self._file.read(held, max(end - held, held))

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._file.path} is damaged: {cause}; download it again")
