import pytest

from probes.errors import UsageError
from probes.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("text", "size"), [("6GB", 6 * 10**9), ("6GiB", 6 * 2**30), ("5500mb", 55 * 10**8), (" .5 gib ", 2**29)]
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["6", "", "-1GB", "1,5GB", "GB", "6 gigs", "nanGB", "9" * 400 + "GB"])
def test_what_is_no_size(text):
    with pytest.raises(UsageError, match="such as 6GB"):
        parse_bytes(text)


def test_format():
    sizes = [0, 1536 * 2**20, 2**30 - 1, -(2**29)]
    assert [format_bytes(size) for size in sizes] == ["0 B", "1.5 GiB", "1.0 GiB", "-512 MiB"]
