import dataclasses
from pathlib import Path

import numpy as np
import pytest

from offload.options import Options
from probes.errors import UsageError


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("context", "32k", 32768),
        ("context", " 8 K ", 8192),
        ("context", "8,192", 8192),
        ("context", "1m", 1 << 20),
        ("context", np.int64(100), 100),
        ("vram", "6GB", 6 * 10**9),
        ("vram", "6 GiB", 6 << 30),
        ("vram", "0", 0),
        ("ram", "5500mb", 5500 * 10**6),
        ("ram", 1234, 1234),
        ("reserve", "1.5gib", 3 << 29),
        ("reserve", None, 0),
        ("gpu_layers", 0, 0),
        ("kv_type", " Q8_0", "q8"),
        ("quant", "q4_k_m", "Q4_K_M"),
        ("hardware", Path("mine.toml"), "mine.toml"),
    ],
)
def test_values_are_read_as_people_type_them(name, given, meant):
    options = Options(**{name: given})
    assert getattr(options, name) == meant
    assert dataclasses.replace(options) == options


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *(
            ("context", value)
            for value in (0, -1, "", "lots", "8,19", "1.5k", 4096.0, True, "9" * 5000, 1 << 40)
        ),
        *(("vram", value) for value in ("6", "-1GB", "six", 6.5, -1, "9" * 40 + "GB")),
        ("gpu_layers", -1),
        ("gpu_layers", "ten"),
        ("kv_type", "q5"),
        ("parallel", 0),
        ("threads", 0),
        ("threads", 10**6),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_value_gets_one_short_line_that_names_the_option(name, given):
    with pytest.raises(UsageError, match=f"^--{name.replace('_', '-')}") as error:
        Options(**{name: given})
    assert len(str(error.value)) < 200
    assert "\n" not in str(error.value)


def test_an_unknown_option_is_named_beside_the_known_ones():
    with pytest.raises(UsageError, match=r"'n_ctx'.*context, vram"):
        Options(n_ctx=512)
