"""The memory and CPU time that containers and systemd allow this process, under cgroup v1 and v2.

A group is bound by the limits of all its ancestors, and an ancestor's usage includes its other children.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from probes.kernel_files import read_number, read_table, read_text


@dataclass(frozen=True)
class MemoryLimit:
    limit_bytes: int
    available_bytes: int


def memory_limits() -> list[MemoryLimit]:
    """Every limit over this process. Version 1 spells "none" as a huge number, which is passed on."""
    limits = []
    for version, group in _groups("memory"):
        rows = read_table(group / "memory.stat", " ").items()
        stat = {name: int(value) for name, value in rows if value.isdecimal()}
        if version == 2:
            # Past memory.high the kernel throttles and reclaims, which for weights is as bad as the limit.
            caps = [read_number(group / "memory.max"), read_number(group / "memory.high")]
            used_bytes = read_number(group / "memory.current")
            reclaimable = ("active_file", "inactive_file", "slab_reclaimable")
        else:
            # The hierarchical limit also covers ancestors that a container cannot see.
            caps = [read_number(group / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit")]
            used_bytes = read_number(group / "memory.usage_in_bytes")
            reclaimable = ("total_active_file", "total_inactive_file", "")
        # The file lists leave out tmpfs and locked pages, which "file" and "cache" include.
        held_bytes = max(0, (used_bytes or 0) - sum(stat.get(name, 0) for name in reclaimable))
        limits += [MemoryLimit(cap, max(0, cap - held_bytes)) for cap in caps if cap is not None]
    return limits


def cpu_quota() -> float | None:
    """How many CPUs' worth of time this process may use, or None if there is no quota."""
    quotas = []
    for version, group in _groups("cpu"):
        if version == 2:
            quota_us, _, period_us = read_text(group / "cpu.max").partition(" ")
        else:
            quota_us, period_us = (read_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        if quota_us.isdecimal() and period_us.isdecimal():
            quotas.append(int(quota_us) / int(period_us))
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[tuple[int, PurePosixPath]]:
    """The cgroup version and folder of this process's group and of each visible ancestor."""
    memberships = {}
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        memberships.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    # A controller belongs to one hierarchy at a time; version 2's line lists no controllers.
    version, own = (1, memberships[controller]) if controller in memberships else (2, memberships.get(""))
    if own is None:
        return
    for root, mount_point in _mounts(version, controller):
        # A container may see its own group mounted as the top, under the name that the host gives it.
        inside = own.is_relative_to(root) and ".." not in own.parts
        below = own.relative_to(root) if inside else PurePosixPath()
        for folder in (below, *below.parents):
            yield version, mount_point / folder


def _mounts(version: int, controller: str) -> Iterator[tuple[PurePosixPath, PurePosixPath]]:
    """For each mount of the hierarchy: the group at its top, and where it is mounted."""
    for line in read_text("/proc/self/mountinfo").splitlines():
        mount, _, source = (part.split(" ") for part in line.partition(" - "))
        in_version_1 = source[0] == "cgroup" and controller in source[-1].split(",")
        if in_version_1 if version == 1 else source[0] == "cgroup2":
            yield _unescape(mount[3]), _unescape(mount[4])


def _unescape(field: str) -> PurePosixPath:
    return PurePosixPath(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))
