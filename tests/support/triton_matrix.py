"""Marks the Triton cases that only OFFLOAD_FULL_MATRIX=1 runs."""

import os

import pytest

full_matrix = pytest.mark.skipif(
    not os.environ.get("OFFLOAD_FULL_MATRIX"), reason="needs OFFLOAD_FULL_MATRIX=1"
)
