"""Builds the parts of /proc, /sys and /run that the probes read."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from probes import kernel_files

GIB = 2**30


@dataclass
class FakeLinux:
    root: Path
    monkeypatch: pytest.MonkeyPatch

    def __post_init__(self):
        self.monkeypatch.setattr(kernel_files, "ROOT", self.root)
        self.cpus(cores=8)
        self.ram(total=64 * GIB, available=60 * GIB)
        self.write("/proc/cpuinfo", "model name\t: Test CPU\nflags\t\t: sse2 avx2 fma f16c")

    def write(self, path, text):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")

    def files(self, folder, files):
        for name, text in files.items():
            self.write(f"{folder}/{name}", text)

    def ram(self, total, available):
        memory = SimpleNamespace(total=total, available=available)
        self.monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    def cpus(self, cores, threads_each=1, affinity=None):
        """Numbered as Linux does on x86: every core's first thread, then every core's second."""
        count = cores * threads_each
        self.write("/sys/devices/system/cpu/online", f"0-{count - 1}")
        for cpu in range(count):
            siblings = ",".join(map(str, range(cpu % cores, count, cores)))
            self.write(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
        allowed = set(affinity or range(count))
        self.monkeypatch.setattr("os.sched_getaffinity", lambda _: allowed, raising=False)

    def cgroup_v2(self, own="/", root="/", mount="/sys/fs/cgroup"):
        self.write("/proc/self/cgroup", f"0::{own}")
        self.write("/proc/self/mountinfo", f"35 24 0:30 {root} {mount} rw shared:9 - cgroup2 cgroup2 rw")

    def cgroup_v1(self, own="/", root="/"):
        """The hybrid layout: controllers in version 1, beside an empty version 2."""
        self.write("/proc/self/cgroup", f"5:cpuset:/\n4:memory:{own}\n3:cpu,cpuacct:{own}\n0::/")
        mounts = [
            f"40 36 0:36 {root} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}"
            for name in ("cpuset", "memory", "cpu,cpuacct")
        ]
        unified = "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
        self.write("/proc/self/mountinfo", "\n".join([*mounts, unified]))

    def display_adapter(self, address, vendor, **files):
        ids = {"class": "0x030000", "vendor": vendor, "device": "0x2504"}
        self.files(f"/sys/bus/pci/devices/{address}", ids | files)
