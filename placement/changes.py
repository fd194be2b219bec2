"""The changes that the advisor can suggest, each as what it does to a setup and how a user makes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from placement.capacity import Setup, speeds
from placement.plan import CPU, Plan
from placement.request import Drafting
from placement.spec import ModelSpec
from probes.hardware import Gpu, Holder
from probes.units import format_bytes

GIB = 1 << 30
CARD_GIB = (4, 6, 8, 12, 16, 24, 32, 48, 96)  # sizes that are sold
LOSSES = ("", "slight loss", "clear loss", "heavy loss")  # of quality, by rule of thumb
KV_LOSS = {"fp8": "slight loss", "q8": "slight loss", "q4": "clear loss"}
LEAST_HELD_BYTES = 128 << 20  # that makes a program worth closing


class Quantization(NamedTuple):
    name: str
    spec: ModelSpec
    loss: str
    on_load: bool  # otherwise it takes another file


@dataclass(frozen=True)
class Change:
    setup: Setup  # with the change made
    summary: str
    args: tuple[str, ...] = ()  # to add to the command line
    loss: str = ""  # of quality
    action: str = ""  # what the arguments cannot do, as in "closing blender (pid 7)"
    other_file: bool = False  # its --quant, the last of `args`, only stands in for that file in a plan

    @property
    def args_to_run(self) -> tuple[str, ...]:
        return self.args[:-2] if self.other_file else self.args

    def then(self, other: "Change") -> "Change":
        """`other` must have been made from this change's setup."""
        options = dict(zip((self.args + other.args)[::2], (self.args + other.args)[1::2], strict=True))
        return Change(
            other.setup,
            f"{self.summary}; {other.summary[0].lower()}{other.summary[1:]}",
            tuple(word for option in options.items() for word in option),
            max(self.loss, other.loss, key=LOSSES.index),
            " and ".join(filter(None, (self.action, other.action))),
            other.other_file,
        )


@dataclass(frozen=True)
class Suggestion:
    """A change that has been planned and fits."""

    change: Change
    plan: Plan

    def to_json(self) -> dict[str, Any]:
        change, predicted = self.change, speeds(self.plan)
        return {
            "summary": change.summary,
            "args": list(change.args),
            "action": change.action or None,
            "decode_tps": predicted.decode_tps,
            "prefill_tps": predicted.prefill_tps,
            "costs_quality": bool(change.loss),
            "context": self.plan.context,
        }


def gpu_layers(setup: Setup, layers: int) -> Change:
    summary = f"Put {layers} whole layer{'s' * (layers != 1)} on the GPU"
    return Change(setup.asking(gpu_layers=layers), summary, ("--gpu-layers", str(layers)))


def free_placement(setup: Setup) -> Change:
    return Change(setup.asking(gpu_layers=None), "Let the planner place the parts", ("--gpu-layers", "auto"))


def no_draft_model(setup: Setup) -> Change:
    return Change(setup.asking(drafting=Drafting()), "Do without the draft model", ("--draft", "lookup"))


def context(setup: Setup, tokens: int) -> Change:
    summary = f"Shorten the context to {tokens:,} tokens"
    return Change(setup.asking(context=tokens), summary, ("--context", str(tokens)))


def parallel(setup: Setup, users: int) -> Change:
    summary = f"Serve {users} request{'s' * (users != 1)} at a time"
    arguments, request = ("--parallel", str(users)), setup.request
    # Typed alone, --parallel would give each request a whole context in place of a share.
    shared = ("--kv-tokens", str(max(request.kv_tokens, request.context or 0))) if request.kv_tokens else ()
    return Change(setup.asking(parallel=users), summary, arguments + (shared if users > 1 else ()))


def threads(setup: Setup, count: int) -> Change:
    return Change(setup.asking(threads=count), f"Use {count} threads", ("--threads", str(count)))


def kv_type(setup: Setup, name: str) -> Change:
    return Change(
        setup.asking(kv_type=name), f"Keep the KV cache in {name}", ("--kv-type", name), KV_LOSS[name]
    )


def quantization(setup: Setup, to: Quantization) -> Change:
    changed, args = replace(setup, spec=to.spec), ("--quant", to.name)
    if to.on_load:
        return Change(changed, f"Quantize to {to.name} while loading", args, to.loss)
    action = f"getting its {to.name} file"
    return Change(changed, f"Get the model's {to.name} file", args, to.loss, action, other_file=True)


def ram_cap(setup: Setup, size_bytes: int) -> Change:
    return Change(setup.asking(ram_bytes=size_bytes), "Allow more RAM", ("--ram", _size_arg(size_bytes)))


def vram_cap(setup: Setup, size_bytes: int) -> Change:
    return Change(setup.asking(vram_bytes=size_bytes), "Allow more VRAM", ("--vram", _size_arg(size_bytes)))


def no_reserve(setup: Setup) -> Change:
    return Change(setup.asking(reserve_bytes=0), "Leave no VRAM in reserve", ("--reserve", "0"))


def closings(setup: Setup, ram_holders: Sequence[Holder]) -> Iterator[Change]:
    """Closing each of the programs that hold most of a device, with all that it holds on the others."""
    cpu, gpus = setup.hardware.cpu, setup.hardware.gpus
    held = {gpu.device: gpu.holders for gpu in gpus if not gpu.unified_memory} | {CPU: tuple(ram_holders)}
    largest = (holder for holders in held.values() for holder in holders[:2])
    for pid, name in {it.pid: it.name for it in largest if it.used_bytes >= LEAST_HELD_BYTES}.items():
        freed = {device: sum(it.used_bytes for it in held[device] if it.pid == pid) for device in held}
        available_bytes = min(cpu.ram_available_bytes + freed[CPU], cpu.ram_total_bytes)
        changed = setup.on(
            cpu=replace(cpu, ram_available_bytes=available_bytes),
            gpus=tuple(replace(gpu, free_bytes=gpu.free_bytes + freed.get(gpu.device, 0)) for gpu in gpus),
        )
        program = f"{name or 'the program'} (pid {pid})"
        sizes = " and ".join(
            f"{format_bytes(size)} of {memory_name(device)}" for device, size in freed.items() if size
        )
        yield Change(changed, f"Close {program}, which holds {sizes}", action=f"closing {program}")


def card_size(setup: Setup, gib: int) -> Change:
    """Every card with this much memory, as fast as it is and as much of it taken."""
    gpus = tuple(
        replace(gpu, total_bytes=gib * GIB, free_bytes=max(gpu.free_bytes + gib * GIB - gpu.total_bytes, 0))
        for gpu in setup.hardware.gpus
    )
    cards = "Cards" if len(gpus) > 1 else "A card"
    return Change(setup.on(gpus=gpus).asking(vram_bytes=None), f"{cards} as fast, with {gib} GiB")


def added_card(setup: Setup, card: Gpu) -> Change:
    gpus = setup.hardware.gpus
    idle_bytes = card.free_bytes + sum(holder.used_bytes for holder in card.holders)
    added = replace(card, device=f"cuda:{len(gpus)}", free_bytes=idle_bytes, holders=())
    summary = f"A second {card.name}" if gpus else f"A GPU: {card.name}, {card.total_bytes / GIB:.0f} GiB"
    return Change(setup.on(gpus=(*gpus, added)), summary)


def more_ram(setup: Setup, gib: int) -> Change:
    cpu, size_bytes = setup.hardware.cpu, gib * GIB
    grown = replace(
        cpu,
        ram_total_bytes=cpu.ram_total_bytes + size_bytes,
        ram_available_bytes=cpu.ram_available_bytes + size_bytes,
    )
    return Change(setup.on(cpu=grown), f"{gib} GiB more RAM")


def faster_ram(setup: Setup, factor: float) -> Change:
    cpu = setup.hardware.cpu
    faster = replace(cpu, read_gbps=tuple((count, factor * gbps) for count, gbps in cpu.read_gbps))
    summary = f"RAM that reads {faster.best_read_gbps:.0f} GB/s, not {cpu.best_read_gbps:.0f}"
    return Change(setup.on(cpu=faster), summary)


def memory_name(device: str) -> str:
    return "RAM" if device == CPU else device


def _size_arg(size_bytes: int) -> str:
    return f"{size_bytes // GIB}GiB" if size_bytes % GIB == 0 else f"{size_bytes >> 20}MiB"
