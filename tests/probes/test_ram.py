import pytest

from probes.ram import Modules, Ram, read_modules, read_ram

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


def v2_group(linux, path, limit, used, high="max", **stat):
    lines = "\n".join(f"{name} {value}" for name, value in stat.items())
    files = {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": lines}
    linux.files(f"/sys/fs/cgroup{path}", files)


def v1_group(linux, path, limit, used, **stat):
    lines = "\n".join(f"{name} {value}" for name, value in stat.items())
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": lines}
    linux.files(f"/sys/fs/cgroup/memory{path}", files)


def test_without_a_limit_the_host_decides(linux):
    host = Ram(64 * GIB, 64 * GIB, 60 * GIB)
    assert read_ram() == host
    linux.cgroup_v2()
    v2_group(linux, "", "max", 10 * GIB)
    assert read_ram() == host
    linux.cgroup_v1()
    v1_group(linux, "", V1_UNLIMITED, 10 * GIB, hierarchical_memory_limit=V1_UNLIMITED)
    assert read_ram() == host


def test_v2_page_cache_is_available_but_tmpfs_is_not(linux):
    linux.cgroup_v2()
    stat = {"anon": GIB, "file": 7 * GIB, "shmem": 2 * GIB, "active_file": 3 * GIB, "inactive_file": 2 * GIB}
    v2_group(linux, "", 8 * GIB, 8 * GIB, **stat)
    assert read_ram() == Ram(64 * GIB, 8 * GIB, 5 * GIB)


def test_v1_page_cache_of_the_whole_subtree_is_available(linux):
    linux.cgroup_v1(own="/docker/abc", root="/docker/abc")
    v1_group(linux, "", 8 * GIB, 7 * GIB, active_file=0, total_active_file=GIB, total_inactive_file=4 * GIB)
    assert read_ram() == Ram(64 * GIB, 8 * GIB, 6 * GIB)


def test_an_ancestor_filled_by_a_sibling_binds(linux):
    linux.cgroup_v2(own="/pod/app")
    v2_group(linux, "/pod/app", 8 * GIB, GIB)
    v2_group(linux, "/pod", 16 * GIB, 13 * GIB)
    assert read_ram() == Ram(64 * GIB, 8 * GIB, 3 * GIB)


def test_v1_limit_of_an_unseen_ancestor_binds(linux):
    linux.cgroup_v1(own="/pod/app", root="/pod/app")
    v1_group(linux, "", V1_UNLIMITED, GIB, hierarchical_memory_limit=4 * GIB)
    assert read_ram() == Ram(64 * GIB, 4 * GIB, 3 * GIB)


def test_the_throttling_limit_binds_and_may_be_exceeded(linux):
    linux.cgroup_v2()
    v2_group(linux, "", "max", 5 * GIB, high=4 * GIB)
    assert read_ram() == Ram(64 * GIB, 4 * GIB, 0)


def test_a_host_with_less_than_the_limit_binds(linux):
    linux.cgroup_v2()
    linux.ram(total=64 * GIB, available=2 * GIB)
    v2_group(linux, "", 32 * GIB, GIB)
    assert read_ram().available_bytes == 2 * GIB


def test_a_mount_point_with_a_space_and_a_group_with_a_colon(linux):
    linux.cgroup_v2(own="/cri:abc", mount=r"/sys/fs/cgroup/my\040groups")
    v2_group(linux, "/my groups/cri:abc", 2 * GIB, 0)
    assert read_ram().total_bytes == 2 * GIB


@pytest.mark.parametrize(
    ("kind", "places", "channels"),
    [
        ("DDR4", [("DIMM 1", "P0 CHANNEL A"), ("DIMM 1", "P0 CHANNEL B")], 2),
        ("DDR4", [("DIMM 0", "P0 CHANNEL A"), ("DIMM 1", "P0 CHANNEL A")], 1),
        ("DDR4", [(f"Channel{'AB'[n // 2]}-DIMM{n % 2}", f"BANK {n}") for n in range(4)], 2),
        ("DDR5", [("Controller0-ChannelA-DIMM0", "BANK 0"), ("Controller1-ChannelA-DIMM0", "BANK 0")], 2),
        ("DDR5", [("DIMM 0", "")], 1),
        ("DDR4", [("DIMM 0", "BANK 0"), ("DIMM 1", "BANK 1")], 0),
        ("LPDDR5", [("Controller0-ChannelA", ""), ("Controller0-ChannelB", "")], 0),
    ],
)
def test_channels_are_counted_only_where_firmware_names_them(linux, kind, places, channels):
    lines = [
        "I:123",
        "E:MEMORY_DEVICE_9_CONFIGURED_SPEED_MTS=3200",
        "E:MEMORY_DEVICE_8_SIZE=0",
    ]  # empty slots
    for slot, (locator, bank) in enumerate(places):
        module = {"SIZE": GIB, "TYPE": kind, "LOCATOR": locator, "BANK_LOCATOR": bank}
        module |= {"SPEED_MTS": 3200, "CONFIGURED_SPEED_MTS": 2133}
        lines += [f"E:MEMORY_DEVICE_{slot}_{name}={value}" for name, value in module.items()]
    linux.write("/run/udev/data/+dmi:id", "\n".join(lines))
    assert read_modules() == Modules(channels, 2133, 3200)
