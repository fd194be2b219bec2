import sys

import pytest

from probes import cpu

CPUS = "/sys/devices/system/cpu"


@pytest.mark.parametrize(("affinity", "cores"), [(None, 8), ([0, 1, 2, 3], 4), ([0, 8, 1, 9], 2)])
def test_hyper_threads_of_a_core_count_once(linux, affinity, cores):
    linux.cpus(cores=8, threads_each=2, affinity=affinity)
    assert (cpu.usable_cores(), cpu.physical_cores()) == (cores, 8)


@pytest.mark.parametrize(
    ("quota_us", "cores"), [(400_000, 4), (250_000, 2), (50_000, 1), (3_200_000, 8), (None, 8)]
)
def test_a_container_quota_caps_the_threads(linux, quota_us, cores):
    linux.cgroup_v2()
    linux.write("/sys/fs/cgroup/cpu.max", f"{quota_us or 'max'} 100000")
    assert cpu.usable_cores() == cores
    linux.cgroup_v1(own="/docker/abc", root="/docker/abc")
    linux.write("/sys/fs/cgroup/cpu.max", "100000 100000")
    linux.files(
        "/sys/fs/cgroup/cpu,cpuacct", {"cpu.cfs_quota_us": quota_us or -1, "cpu.cfs_period_us": 100000}
    )
    assert cpu.usable_cores() == cores


def test_an_ancestor_quota_binds(linux):
    linux.cgroup_v2(own="/user.slice/app")
    linux.files("/sys/fs/cgroup/user.slice", {"cpu.max": "150000 50000", "app/cpu.max": "600000 100000"})
    assert cpu.usable_cores() == 3


def test_intel_efficiency_cores(linux):
    assert cpu.efficiency_cores() == 0
    linux.write("/sys/devices/cpu_atom/cpus", "4-7")
    assert (cpu.efficiency_cores(), cpu.usable_cores()) == (4, 8)


def test_arm_efficiency_cores(linux):
    for index, capacity in enumerate([400, 400, 400, 980, 980, 1024, 1024, 1024]):
        linux.write(f"{CPUS}/cpu{index}/cpu_capacity", capacity)
    assert cpu.efficiency_cores() == 3


@pytest.mark.parametrize(
    ("line", "sets"),
    [
        ("flags\t: sse2 avx", ()),
        ("flags\t: avx2 fma f16c avx_vnni", ("avx2", "avx_vnni")),
        ("flags\t: avx2 fma f16c avx512f avx512bw avx512vl", ("avx2",)),
        ("flags\t: avx2 fma f16c avx512f avx512bw avx512vl avx512_vnni", ("avx2", "avx512_vnni")),
        ("Features\t: fp asimd asimddp", ("neon_dot",)),
        ("Features\t: fp asimd", ()),
    ],
)
def test_instruction_sets(linux, line, sets):
    linux.write("/proc/cpuinfo", f"processor\t: 0\n{line}\n\nprocessor\t: 1\n{line}")
    assert cpu.instruction_sets() == sets


@pytest.mark.skipif(sys.platform != "linux", reason="compares with /proc/cpuinfo")
def test_llvm_agrees_with_the_kernel_about_this_cpu(monkeypatch, tmp_path):
    from_kernel = cpu.instruction_sets()
    monkeypatch.setattr("probes.kernel_files.ROOT", tmp_path)
    assert cpu.instruction_sets() == from_kernel


def test_numa_nodes_and_caches(linux):
    assert (cpu.numa_nodes(), cpu.last_level_cache_bytes()) == (1, 0)
    linux.write("/sys/devices/system/node/has_cpu", "0-1")
    for index in range(8):
        caches = f"{CPUS}/cpu{index}/cache"
        linux.files(f"{caches}/index2", {"level": 2, "size": "1024K", "shared_cpu_list": index})
        size, shared = ("98304K", "0-3") if index < 4 else ("32768K", "4-7")
        linux.files(f"{caches}/index3", {"level": 3, "size": size, "shared_cpu_list": shared})
    assert (cpu.numa_nodes(), cpu.last_level_cache_bytes()) == (2, 128 * 2**20)
