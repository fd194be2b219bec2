"""The plan: where each part runs, and every buffer on every device."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from placement.spec import ModelSpec, Part
from placement.workload import Prediction
from probes.hardware import Hardware

if TYPE_CHECKING:
    from placement.request import Request

CPU = "cpu"
PAGE_TOKENS = 32
ALIGNMENT = 256  # of each buffer within its device's arena
ITEM_BYTES = {"uint8": 1, "float16": 2, "int32": 4, "float32": 4}

# "temporary" and "overhead" are counted but not allocated: they are room for what torch and the
# loader allocate in passing, and for the driver or the interpreter itself. "draft" is room for the draft
# model, which allocates by a plan of its own.
BufferKind = Literal["weights", "kv", "state", "scratch", "temporary", "overhead", "draft"]


@dataclass(frozen=True)
class Buffer:
    name: str
    kind: BufferKind
    dtype: str  # a key of ITEM_BYTES
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def aligned_bytes(self) -> int:
        return -(-self.size_bytes // ALIGNMENT) * ALIGNMENT

    @property
    def allocated(self) -> bool:
        return self.kind not in ("temporary", "overhead", "draft")


@dataclass(frozen=True)
class Limits:
    """The sizes that buffers are made for."""

    context: int  # tokens of one sequence
    parallel: int = 1  # sequences in one step
    chunk: int = 512  # tokens in one step
    logit_rows: int = 16  # tokens in one pass of the head
    threads: int = 1
    kv_type: str = "f16"  # a key of KV_TYPES
    # Steps of at least `stream_from` tokens run the CPU's layers on `stream_device`, a weight at a time.
    stream_from: int | None = None
    stream_device: str | None = None
    # Spare VRAM of `expert_cache_device` that holds copies of recently used RAM experts.
    expert_cache_bytes: int = 0
    expert_cache_device: str | None = None
    # The KV that all sequences share, never less than one context. None gives each the whole context.
    kv_tokens: int | None = None
    draft_tokens: int = 0  # guessed tokens in one step, over all its sequences
    predictor: bool = False  # the model's own MTP block is loaded, beside the head, and drafts
    snapshots: int = 0  # prefixes whose windows and recurrent state stay cached while all sequences run

    @property
    def sequence_pages(self) -> int:
        return -(-self.context // PAGE_TOKENS)

    @property
    def pages(self) -> int:
        whole = self.sequence_pages * self.parallel
        if self.kv_tokens is None:
            return whole
        return min(whole, max(self.sequence_pages, -(-self.kv_tokens // PAGE_TOKENS)))

    def window_pages(self, window: int) -> int:
        """A sliding-window layer keeps only the windows, and the chunk that is being added to one."""
        one_window = -(-(window - 1) // PAGE_TOKENS) + 1  # it may start anywhere in a page
        growing = max(one_window, -(-(window + self.chunk) // PAGE_TOKENS))
        return min(growing + (self.parallel - 1 + self.snapshots) * one_window, self.pages)

    @property
    def state_slots(self) -> int:
        """Copies of the recurrent state. Any guessed token may be the last good one, so each takes a copy."""
        return self.parallel + self.snapshots + self.draft_tokens


@dataclass(frozen=True)
class DevicePlan:
    name: str
    budget_bytes: int
    buffers: tuple[Buffer, ...]

    def bytes_of(self, *kinds: BufferKind) -> int:
        return sum(buffer.aligned_bytes for buffer in self.buffers if buffer.kind in kinds)

    @property
    def total_bytes(self) -> int:
        return sum(buffer.aligned_bytes for buffer in self.buffers)

    @property
    def shortfall_bytes(self) -> int:
        return max(self.total_bytes - self.budget_bytes, 0)

    def to_json(self) -> dict[str, Any]:
        """The six sizes after `total_bytes` add up to it."""
        return {
            "name": self.name,
            "budget_bytes": self.budget_bytes,
            "total_bytes": self.total_bytes,
            "weights_bytes": self.bytes_of("weights"),
            "kv_bytes": self.bytes_of("kv"),
            "state_bytes": self.bytes_of("state"),
            "scratch_bytes": self.bytes_of("scratch", "temporary"),
            "overhead_bytes": self.bytes_of("overhead"),
            "draft_bytes": self.bytes_of("draft"),
            "shortfall_bytes": self.shortfall_bytes,
        }

    def arena(self) -> tuple[dict[Buffer, int], int]:
        """The offset of each allocated buffer in one block of memory, and that block's size."""
        offsets, end = {}, 0
        for buffer in self.buffers:
            if buffer.allocated:
                offsets[buffer] = end
                end += buffer.aligned_bytes
        return offsets, end


class Reason(NamedTuple):
    """Why the planner made one of its choices."""

    topic: str
    text: str


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    limits: Limits
    placement: Mapping[Part, str]  # a device name for each of spec.parts
    devices: tuple[DevicePlan, ...]  # the CPU is always among them
    # The planner fills these. A plan that was made for a given placement lacks them.
    hardware: Hardware | None = None
    request: "Request | None" = None
    predicted: Prediction | None = None
    reasons: tuple[Reason, ...] = ()
    draft: "Plan | None" = None  # of the draft model

    @property
    def context(self) -> int:
        return self.limits.context

    @property
    def cpu(self) -> DevicePlan:
        return next(device for device in self.devices if device.name == CPU)

    @property
    def fits(self) -> bool:
        return all(device.total_bytes <= device.budget_bytes for device in self.devices)

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.spec.name,
            "hardware": self.hardware and self.hardware.name,
            "fits": self.fits,
            **asdict(self.limits),
            "draft": self.draft and self.draft.spec.name,
            "devices": [device.to_json() for device in self.devices],
            "placement": [
                {"layer": part.layer, "part": part.kind, "device": self.placement[part]}
                for part in self.spec.parts
            ],
            "predicted": self.predicted and self.predicted.to_json(),
            "reasons": [reason._asdict() for reason in self.reasons],
        }
