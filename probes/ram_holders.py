"""The programs that hold most of this machine's RAM."""

import psutil

from probes.hardware import Holder

MOST_HOLDERS = 8


def ram_holders() -> tuple[Holder, ...]:
    """Largest first, without this process and those that started it.

    Mapped files are left out where the system tells them apart: they already count as available.
    """
    own = {process.pid for process in (psutil.Process(), *psutil.Process().parents())}
    holders = [
        Holder(process.pid, process.info["name"] or "", memory.rss - getattr(memory, "shared", 0))
        for process in psutil.process_iter(["name", "memory_info"])
        if process.pid not in own and (memory := process.info["memory_info"])
    ]
    return tuple(sorted(holders, key=lambda holder: -holder.used_bytes)[:MOST_HOLDERS])
