"""How much RAM this process can have, and what the modules could deliver."""

import re
from dataclasses import dataclass

import psutil

from probes import cgroups
from probes.kernel_files import read_table


@dataclass(frozen=True)
class Ram:
    installed_bytes: int
    total_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class Modules:
    channels: int = 0
    mts: int = 0
    rated_mts: int = 0


def read_ram() -> Ram:
    """Reclaimable cache counts as available. Swap does not: weights that page are too slow to use."""
    host, limits = psutil.virtual_memory(), cgroups.memory_limits()
    return Ram(
        installed_bytes=host.total,
        total_bytes=min([host.total, *(limit.limit_bytes for limit in limits)]),
        available_bytes=min([host.available, *(limit.available_bytes for limit in limits)]),
    )


def read_modules() -> Modules:
    """The firmware's list of RAM modules, from udev's copy, which needs no root. Zero means unknown."""
    slots: dict[str, dict[str, str]] = {}
    for name, value in read_table("/run/udev/data/+dmi:id", "=").items():
        if match := re.fullmatch(r"E:MEMORY_DEVICE_(\d+)_(\w+)", name):
            slots.setdefault(match[1], {})[match[2]] = value
    modules = [slot for slot in slots.values() if slot.get("SIZE", "0") != "0"]
    if not modules:
        return Modules()
    return Modules(
        channels=_channels(modules),
        mts=min(int(module.get("CONFIGURED_SPEED_MTS", 0)) for module in modules),
        rated_mts=min(int(module.get("SPEED_MTS", 0)) for module in modules),
    )


def _channels(modules: list[dict[str, str]]) -> int:
    """Firmware names a module's channel only in free text, and misstates the width of soldered RAM."""
    if any(module.get("TYPE") not in ("DDR3", "DDR4", "DDR5") for module in modules):
        return 0
    if len(modules) == 1:
        return 1
    channels = set()
    for module in modules:
        place = f"{module.get('LOCATOR', '')} {module.get('BANK_LOCATOR', '')}".upper()
        # "P0 CHANNEL A", "ChannelA-DIMM0", "Controller1-DIMM0", "Controller0-ChannelA-DIMM1"
        names = re.findall(r"\bP\d|NODE ?\d|CONTROLLER ?\d|CHANNEL ?[A-Z0-9]", place)
        if not any(name.startswith("C") for name in names):
            return 0
        channels.add(frozenset(names))
    return len(channels)
